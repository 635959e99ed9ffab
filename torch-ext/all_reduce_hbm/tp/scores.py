"""Scores labels under the softmax of a sharded head, without ever holding the whole logits.

A *tile* is the logits of a chunk of tokens over this rank's words. From its tile each rank takes,
for every token, the largest logit, the sum of exponentials and the label's logit. One all_gather of
those few numbers gives all ranks the same loss.

The backward computes each tile again. Where only the sum of the losses is wanted, every token has
the same weight in it, so the forward takes the gradients from the tile while it has it, and the
backward only scales them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_compiling

from ..collectives import all_gather, copy_to_group
from ..core.checks import needs_grad
from . import pages
from .layout import Layout
from .linear import Column

IGNORED = -100
TILE_BYTES = 32 << 20
CHUNK_UNIT = 128  # A chunk is a multiple of this many tokens. With fewer, the matmuls slow down.
_WORDS_AT_ONCE = 8192  # The rows of a 16-bit weight's gradient that are widened together.


class Shaping(NamedTuple):
    """What is done to a logit x before the softmax: `inner * x`, or `outer * tanh(inner * x)`."""

    inner: float = 1.0
    outer: float | None = None

    def times(self, factor: float) -> "Shaping":
        if self.outer is None:
            return Shaping(self.inner * factor)
        return Shaping(self.inner, self.outer * factor)

    def capped(self, cap: float | None) -> "Shaping":
        """With `cap * tanh(x / cap)` after it. It must not have a tanh already."""
        return self if cap is None else Shaping(self.inner / cap, cap)


class Scores(NamedTuple):
    """A number for each token, zero where it is ignored. Only the first two are differentiable."""

    loss: Tensor
    entropy: Tensor | None = None
    log_sum_of_squares: Tensor | None = None  # Of the probabilities.
    mean_logit: Tensor | None = None
    is_top: Tensor | None = None  # Whether the label is the first of the most likely words.


class Request(NamedTuple):
    shaping: Shaping = Shaping()
    smoothing: float = 0.0
    summed: bool = False  # The loss is then one number, and nothing else is returned.
    extras: tuple[str, ...] = ()  # The fields of `Scores` that are wanted besides the loss.


class Operands(NamedTuple):
    """The input of a head, and this rank's part of its weights, in the dtype to multiply in."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    layout: Layout
    retile: bool

    @classmethod
    def of(cls, head: Column, hidden: Tensor) -> "Operands":
        operands, device = cls(hidden, *head.operands(), head.layout, head.retile), hidden.device
        if torch.is_autocast_enabled(device.type) and hidden.dtype != torch.float64:
            return operands.to(torch.get_autocast_dtype(device.type))
        return operands

    def to(self, dtype: torch.dtype) -> "Operands":
        bias = None if self.bias is None else self.bias.to(dtype)
        return self._replace(hidden=self.hidden.to(dtype), weight=self.weight.to(dtype), bias=bias)


def score(
    operands: Operands, labels: Tensor, request: Request, ignore_index: int = IGNORED
) -> Scores:
    """Score `labels`, which has one for each row of the hidden states. All ranks call."""
    layout, shape = operands.layout, labels.shape
    hidden = operands.hidden.reshape(-1, operands.hidden.shape[-1])
    labels = labels.flatten().to(hidden.device, torch.int64)
    counted = labels != ignore_index
    outside = counted & ((labels < 0) | (labels >= layout.length))
    labels, kept = labels.masked_fill(~counted, IGNORED), None
    if not hidden.is_cpu or is_compiling():
        # Looking at the labels would wait for the device, and each new shape would compile.
        hidden = hidden * torch.where(outside, torch.nan, 1.0).to(hidden.dtype)[:, None]
    elif outside.any():
        raise IndexError(
            f"a label is outside the vocabulary of {layout.length} words, and is not "
            f"{ignore_index}, which marks the tokens to ignore"
        )
    else:
        kept = counted.nonzero().flatten()
        hidden, labels = hidden.index_select(0, kept), labels[kept]

    hidden = copy_to_group(hidden, layout.ranks, retile=operands.retile)
    tensors = hidden, operands.weight, operands.bias
    # Small fp16 gradients survive only with the loss scale, which the forward does not know.
    early = request.summed and needs_grad(*tensors) and hidden.dtype != torch.float16
    job = _Job(request, layout, operands.retile, early and not is_compiling())
    with torch.autocast(hidden.device.type, enabled=False):
        found = _Score.apply(*tensors, labels, job)
    if request.summed:
        return Scores(found[0])
    if kept is not None:
        found = [x.new_zeros(len(counted)).index_copy(0, kept, x) for x in found]
    names = "loss", *request.extras
    return Scores(**{name: x.view(shape) for name, x in zip(names, found, strict=True)})


class _Job(NamedTuple):
    request: Request
    layout: Layout
    retile: bool
    early: bool  # Whether the forward takes the gradients.


class _Tile(NamedTuple):
    rows: slice
    logits: Tensor  # In at least fp32. Whoever is given the tile may overwrite them.
    slope: Tensor | float  # Their derivative by the head's output.
    column: Tensor  # Each label's column, or any column where another rank has the label.
    owned: Tensor  # Whether this rank has the label.


def _tiles(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, job: _Job
) -> Iterator[_Tile]:
    """Each tile reuses the memory of the one before."""
    spans, (inner, outer) = job.layout.spans, job.request.shaping
    start, stop = spans[job.layout.rank]
    widest = max(last - first for first, last in spans)  # All ranks must cut the same chunks.
    step = max(1, TILE_BYTES // (4 * widest * CHUNK_UNIT)) * CHUNK_UNIT
    memory = pages.empty(hidden, min(step, len(hidden)), stop - start)
    for first in range(0, max(1, len(hidden)), step):
        rows = slice(first, first + step)
        chunk, column = hidden[rows], labels[rows] - start
        logits = torch.mm(chunk, weight.t(), out=memory[: len(chunk)]).to(_wide(hidden))
        slope: Tensor | float = inner
        if bias is not None:
            logits.add_(bias)
        if inner != 1:
            logits.mul_(inner)
        if outer is not None:
            slope = logits.tanh_().square().neg_().add_(1).mul_(inner * outer)
            logits.mul_(outer)
        owned = (column >= 0) & (column < stop - start)
        yield _Tile(rows, logits, slope, column.masked_fill(~owned, 0)[:, None], owned)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _own_sums(tile: _Tile, request: Request) -> dict[str, Tensor]:
    """What this rank's words add for each token. It leaves exp(logit - "top") in the tile."""
    logits, extras = tile.logits, request.extras
    top = logits.amax(1).clamp(min=torch.finfo(logits.dtype).min)  # A bias may rule out all words.
    sums = {"top": top, "label": logits.gather(1, tile.column)[:, 0].masked_fill(~tile.owned, 0)}
    if request.smoothing or "mean_logit" in extras:
        sums["logits"] = logits.sum(1)
    if "is_top" in extras:
        sums["hit"] = (tile.owned & (logits.argmax(1) == tile.column[:, 0])).to(top.dtype)
    logits.sub_(top[:, None])
    if "entropy" in extras:
        # In pieces, so that it needs no second tile. nansum counts 0 * -inf as 0.
        sums["exp * logit"] = torch.cat([x.exp().mul_(x).nansum(1) for x in logits.chunk(8)])
    sums["exp"] = logits.exp_().sum(1)
    if "log_sum_of_squares" in extras:
        sums["exp ** 2"] = torch.linalg.vector_norm(logits, dim=1).square()
    return sums


def _joined(own: dict[str, Tensor], job: _Job) -> dict[str, Tensor]:
    """The scores from all ranks' sums, and "log_total", the logarithm of the softmax's divisor."""
    layout, smoothing = job.layout, job.request.smoothing
    table = all_gather(torch.stack(list(own.values()), 1), layout.ranks, retile=job.retile)
    table = table.view(len(layout.spans), len(own["top"]), len(own))
    sums = dict(zip(own, table.unbind(2), strict=True))  # Each has a row for every rank.
    top = sums["top"].amax(0)
    below = sums["top"] - top
    factor = below.exp()
    total = (sums["exp"] * factor).sum(0)
    log = total.log()
    found = {"log_total": top + log, "loss": (top - sums["label"].sum(0)) + log}
    if "logits" in sums:
        found["mean_logit"] = sums["logits"].sum(0) / layout.length
    if smoothing:
        found["loss"] = found["loss"].lerp(found["log_total"] - found["mean_logit"], smoothing)
    if "exp * logit" in sums:
        weighted = (sums["exp * logit"] + sums["exp"] * below) * factor
        found["entropy"] = log - weighted.sum(0) / total
    if "exp ** 2" in sums:
        found["log_sum_of_squares"] = (sums["exp ** 2"] * factor.square()).sum(0).log() - 2 * log
    if "hit" in sums:
        found["is_top"] = sums["hit"].gather(0, below.argmax(0, keepdim=True))[0] > 0
    return found


class _Gradients:
    """Those of the hidden states, the weight and the bias, which are added up tile by tile."""

    def __init__(self, hidden: Tensor, weight: Tensor, needed: tuple[bool, ...], job: _Job) -> None:
        self.hidden, self.weight, self.job = hidden, weight, job
        wide = _wide(weight)
        self.of_hidden = hidden.new_empty(hidden.shape) if needed[0] else None
        self.of_weight = pages.empty(weight, *weight.shape, dtype=wide) if needed[1] else None
        self.of_bias = weight.new_zeros(len(weight), dtype=wide) if needed[2] else None

    def add(self, tile: _Tile, of_loss: Tensor) -> None:
        """The tile holds the part of its gradient that comes through the probabilities."""
        grad, smoothing = tile.logits, self.job.request.smoothing
        grad.scatter_add_(1, tile.column, (of_loss * tile.owned * (smoothing - 1))[:, None])
        if smoothing:
            grad.sub_(of_loss[:, None] * (smoothing / self.job.layout.length))
        if isinstance(tile.slope, Tensor) or tile.slope != 1:
            grad.mul_(tile.slope)
        if self.of_bias is not None:
            self.of_bias += grad.sum(0)
        grad = grad.to(self.weight.dtype)
        if self.of_hidden is not None:
            self.of_hidden[tile.rows] = grad @ self.weight
        if self.of_weight is not None:
            _add_product(self.of_weight, grad.t(), self.hidden[tile.rows], tile.rows.start == 0)

    def scaled(self, factor: Tensor | None = None) -> list[Tensor | None]:
        found = [self.of_hidden, self.of_weight, self.of_bias]
        if factor is not None:
            found = [None if x is None else x.mul_(factor) for x in found]
        return [None if x is None else x.to(self.weight.dtype) for x in found]


def _add_product(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """total += a @ b, where `total` holds nothing yet if this is the first product."""
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=0 if is_first else 1)
        return
    for first in range(0, len(total), _WORDS_AT_ONCE):
        words = slice(first, first + _WORDS_AT_ONCE)
        (total[words].copy_ if is_first else total[words].add_)(a[words] @ b)


class _Score(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, job: _Job
    ) -> tuple[Tensor, ...]:
        request, counted = job.request, labels != IGNORED
        early = _Gradients(hidden, weight, ctx.needs_input_grad, job) if job.early else None
        chunks = []
        for tile in _tiles(hidden, weight, bias, labels, job):
            own = _own_sums(tile, request)
            chunks.append(_joined(own, job))
            if early:
                of_loss = counted[tile.rows].to(tile.logits.dtype)
                tile.logits.mul_((of_loss * (own["top"] - chunks[-1]["log_total"]).exp())[:, None])
                early.add(tile, of_loss)
        found = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        ctx.save_for_backward(
            hidden, weight, bias, labels, found["log_total"], found.get("entropy")
        )
        ctx.job, ctx.early = job, early
        results = {name: found[name].masked_fill(~counted, 0) for name in ("loss", *request.extras)}
        if request.summed:
            return (results["loss"].sum(),)
        if request.extras:
            ctx.set_materialize_grads(False)  # The entropy is mostly wanted only for a log.
            ctx.mark_non_differentiable(*(results[x] for x in request.extras if x != "entropy"))
        return tuple(results.values())

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, *of_extras: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "the sharded loss has no second derivative; for create_graph=True, compute the "
                "loss from the whole logits"
            )
        hidden, weight, bias, labels, log_total, entropy = ctx.saved_tensors
        job, ignored = ctx.job, labels == IGNORED
        of_loss = torch.zeros_like(log_total) if of_loss is None else of_loss
        if early := ctx.early:
            ctx.early = None  # They are scaled in place, so a second backward computes its own.
            # The mean over no tokens sends an infinite gradient, which must not turn zeros to NaN.
            return *early.scaled(of_loss.masked_fill(ignored.all(), 0)), None, None

        of_loss = of_loss.expand_as(labels).masked_fill(ignored, 0)
        of_entropy = dict(zip(job.request.extras, of_extras, strict=True)).get("entropy")
        gradients = _Gradients(hidden, weight, ctx.needs_input_grad, job)
        with torch.autocast(hidden.device.type, enabled=False):
            for tile in _tiles(hidden, weight, bias, labels, job):
                rows = tile.rows
                log_probs, factor = tile.logits.sub_(log_total[rows, None]), of_loss[rows, None]
                if of_entropy is not None:  # The entropy's derivative is -p * (log p + entropy).
                    share = -of_entropy[rows].masked_fill(ignored[rows], 0)[:, None]
                    factor = (log_probs + entropy[rows, None]).mul_(share).add_(factor)
                log_probs.exp_().mul_(factor)
                gradients.add(tile, of_loss[rows])
        return *gradients.scaled(), None, None
