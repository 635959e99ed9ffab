"""trl's log-probabilities, from each rank's own words.

trl gives a model a forward that runs the backbone, gathers the head's weight if it is a DTensor,
and passes that to its kernel. It has no hook between the two. So for the length of that forward the
model hands out an `_OwnWords` as its head, which is no tensor and so cannot be taken for a whole
weight. trl's name for its kernel is patched, to send those here and all else to the kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from ...tp.linear import Column
from ...tp.lockstep import lockstep_of, stand_before
from ...tp.logits import replaced
from ...tp.scores import Operands, Request, Shaping, score
from ..accelerate import require_names

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

# trl's names for what it may want besides the log-probabilities, in its order, and ours.
_EXTRAS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_of_squares",
    "mean_logits": "mean_logit",
    "is_top1": "is_top",
}


def join(model: PreTrainedModel) -> None:
    """Call this once trl has given the sharded `model` its forward."""
    _patch_kernel()
    stand_before(model, "forward", _forward)
    if hasattr(model, "lockstep"):  # trl's forward does not go through the model's own.
        lockstep_of(model).join(model)


def _forward(
    model: PreTrainedModel, forward: Callable[..., ModelOutput], /, *args: object, **kwargs: object
) -> ModelOutput:
    head = model.get_output_embeddings()
    is_plain = kwargs.get("support_ids") is None and kwargs.get("score_ids") is None
    if not (kwargs.get("fused_lm_head") and is_plain and isinstance(head, Column)):
        return forward(*args, **kwargs)
    with replaced(model, "get_output_embeddings", lambda: _OwnWords(head)):
        return forward(*args, **kwargs)


class _Weight(NamedTuple):
    head: Column
    device: torch.device


class _OwnWords(nn.Module):
    def __init__(self, head: Column) -> None:
        super().__init__()
        self.weight, self.bias = _Weight(head, head.weight.device), None


@functools.cache
def _patch_kernel() -> None:
    from trl.trainer import utils

    require_names("trl", utils, ["_ChunkedLogProbFunction"])
    vars(utils)["_ChunkedLogProbFunction"] = _Kernel(utils._ChunkedLogProbFunction.apply)


class _Kernel(NamedTuple):
    stock: Callable[..., tuple[Tensor | None, ...]]

    def apply(self, hidden: Tensor, weight: Tensor | _Weight, *rest: object) -> object:
        kernel: Callable[..., object] = _log_probs if isinstance(weight, _Weight) else self.stock
        return kernel(hidden, weight, *rest)


def _log_probs(
    hidden: Tensor,
    weight: _Weight,
    bias: None,
    labels: Tensor,
    temperature: float,
    chunk_size: int,
    softcap: float | None,
    scale: float,
    outputs: tuple[str, ...],
    support_ids: None,
    score_ids: None,
) -> tuple[Tensor | None, ...]:
    """Its arguments and results are those of trl's `ChunkedLogProbFunction`."""
    extras = tuple(ours for theirs, ours in _EXTRAS.items() if theirs in outputs)
    request = Request(Shaping(scale).capped(softcap).times(1 / temperature), extras=extras)
    operands = Operands.of(weight.head, hidden)
    operands = operands.to(operands.hidden.dtype)  # trl multiplies in the hidden states' dtype.
    found = score(operands, labels, request)
    return -found.loss, *(getattr(found, name) for name in _EXTRAS.values()), None
