"""The cross-entropy of a sharded head, as a function that users call."""

from typing import Literal

from torch import Tensor, nn
from torch.compiler import is_compiling

from .._torch.sharding import has_hooks
from ..core.checks import check_tensor
from ..core.group import Ranks
from . import checks, gradients
from .linear import Column
from .scores import IGNORED, Operands, Request, Shaping, score

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = "mean", "sum", "none"


def linear_cross_entropy(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    *,
    ignore_index: int = IGNORED,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Return the cross-entropy of the logits `head(hidden)`, without building them.

    Each rank scores its own words, for a chunk of tokens at a time. All ranks call with the same
    arguments, and get the same loss, in at least fp32.

    Args:
        hidden: The head's input, of shape [..., features].
        head: A `ColumnParallelLinear`, such as the `lm_head` of a sharded model.
        labels: The index of the right word for each token, of shape [...]. They are not shifted.
        ignore_index: The label of the tokens that do not count.
        reduction: "mean" or "sum" over the tokens that count, or "none" for each token's loss.
        label_smoothing: The share of each label that is spread evenly over all words.
        scale: What the logits are multiplied by, such as one over a temperature.
        softcap: If given, the scaled logits x become `softcap * tanh(x / softcap)`.
    """
    check_tensor("hidden", hidden)
    check_tensor("labels", labels)
    if not isinstance(head, Column) or head.sequence_parallel:
        raise TypeError(
            "head must be a ColumnParallelLinear that takes whole inputs, such as the lm_head of "
            f"a sharded model, not this {type(head).__name__}; use F.cross_entropy on its output"
        )
    if has_hooks(head):
        raise ValueError(
            "head has hooks, which would not run, since its output is never built; remove them, "
            "or use F.cross_entropy on its output"
        )
    if labels.shape != hidden.shape[:-1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be integers of shape {list(hidden.shape[:-1])}, one for each token, "
            f"not {labels.dtype} of shape {list(labels.shape)}"
        )
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None, not {softcap}")
    _require_same([hidden], head.ranks)
    operands, shaping = Operands.of(head, hidden), Shaping(scale).capped(softcap)
    return cross_entropy(operands, shaping, labels, ignore_index, reduction, label_smoothing)


def cross_entropy(
    operands: Operands,
    shaping: Shaping,
    labels: Tensor,
    ignore_index: int,
    reduction: Reduction,
    smoothing: float,
) -> Tensor:
    ranks = operands.layout.ranks
    _require_same([labels, ignore_index, reduction, smoothing, shaping], ranks)
    request = Request(shaping, smoothing, summed=reduction != "none")
    loss = score(operands, labels, request, ignore_index).loss
    if reduction == "mean":
        loss = loss / (labels != ignore_index).sum().to(loss.device)
    return gradients.watch(loss, ranks)


def _require_same(arguments: list[object], ranks: Ranks) -> None:
    """Each rank scores only its own words, so no later step would notice a difference."""
    if not is_compiling():
        message = (
            "{odd} gave the loss other inputs than {first}. All ranks of a tensor-parallel group "
            "must pass the same hidden states, labels and options."
        )
        checks.require_same([*checks.leaves(arguments, ())], ranks, "compute a loss", message)
