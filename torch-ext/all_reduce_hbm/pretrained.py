"""Loads a transformers model sharded."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from .core.group import Ranks
from .integrations.transformers import loading
from .models import parallelize
from .tp.exchange import device_of, equalise
from .tp.lockstep import replicated


def from_pretrained(
    name: str | PathLike[str] | None,
    ranks: Ranks = None,
    *,
    auto_class: type | None = None,
    retile: bool = True,
    plan: Mapping[str, str] | None = None,
    **options: object,
) -> Any:
    """Load a transformers model sharded, each rank reading only its own slices. All ranks call.

    Args:
        name: A model's or an adapter's name on the Hub, or its folder.
        ranks: The group that shares the model. The default is the world.
        auto_class: The class that loads it: `AutoModelForCausalLM`, unless given.
        retile: As in `parallelize`.
        plan: As in `parallelize`.
        options: They go to transformers' `from_pretrained`. `device_map` may name one device.

    Returns:
        What transformers returns: the model, or with `output_loading_info` also its report.
    """
    device = loading.check(options)
    model, report = loading.load(
        auto_class, name, options, lambda built: parallelize(built, ranks, retile=retile, plan=plan)
    )
    if len({parameter.device for parameter in model.parameters()}) > 1:
        # transformers puts the slices on the group's device, wherever it puts the other weights.
        model.to(device or device_of(ranks))
    equalise(replicated(list(model.parameters())), ranks)  # A new head is drawn by each rank.
    return model if report is None else (model, report)
