"""Chooses a forward that a rank's span of the experts can take."""

import copy

from torch import nn

from ...tp.experts import Experts

_ALIGNMENT = 8  # A grouped matmul needs rows of a multiple of 16 bytes.


def join(model: nn.Module) -> None:
    """Where a span is not aligned, the experts run one by one, by a config of their own."""
    for module in model.modules():
        if not isinstance(module, Experts) or not (config := getattr(module, "config", None)):
            continue
        if config._experts_implementation not in ("eager", "batched_mm"):
            spans = module.layouts["down_proj"].spans
            if any(stop % _ALIGNMENT for _, stop in spans):
                vars(module)["config"] = config = copy.deepcopy(config)
                config._experts_implementation = "eager"
