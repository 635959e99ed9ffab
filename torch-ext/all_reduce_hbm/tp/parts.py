"""The modules that `parallelize` puts into a model, besides the public linear layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..collectives import all_reduce, copy_to_group
from ..core.checks import needs_grad
from ..core.group import Ranks
from . import matvec
from .shards import ShardedModule, Spans


class Projection(ShardedModule):
    """A column-parallel linear layer in a block that sums its input's gradient once for all."""

    bias: nn.Parameter | None

    def __init__(self, linear: nn.Linear, ranks: Ranks, spans: Spans) -> None:
        super().__init__(ranks, linear.out_features, spans)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.sharded = {"weight": 0, "bias": 0}
        self.shared = len(set(spans)) < len(spans)
        self.adopt("weight", linear.weight)
        self.adopt("bias", linear.bias)

    def forward(self, input: Tensor) -> Tensor:
        if not self.shared:
            return matvec.linear(input, self.weight, self.bias)
        return matvec.linear(input, self._shared(self.weight), self._shared(self.bias))

    def _shared(self, rows: Any) -> Any:
        if not needs_grad(rows):
            return rows
        return _SharedRows.apply(rows, self.ranks, self.start, self.length - self.stop)


class _SharedRows(torch.autograd.Function):
    """The identity, for rows that several ranks hold. The backward sums their gradients.

    It does so over the whole group, padded with zeros, which needs no subgroup on any device.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, before: int, after: int) -> Tensor:
        ctx.ranks, ctx.before, ctx.after = ranks, before, after
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        whole = F.pad(grad, (0, 0) * (grad.ndim - 1) + (ctx.before, ctx.after))
        return (
            all_reduce(whole, ctx.ranks).narrow(0, ctx.before, len(grad)).clone(),
            None,
            None,
            None,
        )


class HeadNorm(nn.Module):
    """Qwen3's RMSNorm over each head. All ranks hold its weight, but each has other heads."""

    def __init__(self, norm: Any, ranks: Ranks) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self.ranks = norm.weight, norm.variance_epsilon, ranks

    def forward(self, input: Tensor) -> Tensor:
        unit = F.rms_norm(input.float(), input.shape[-1:], eps=self.variance_epsilon)
        return copy_to_group(self.weight, self.ranks) * unit.to(input.dtype)


class Embedding(ShardedModule):
    """Each rank looks up the tokens in its span of the vocabulary, and gives zeros for the rest."""

    def __init__(self, embedding: nn.Embedding, ranks: Ranks, retile: bool) -> None:
        super().__init__(ranks, embedding.num_embeddings)
        self.num_embeddings, self.embedding_dim = embedding.num_embeddings, embedding.embedding_dim
        self.sharded, self.retile = {"weight": 0}, retile
        padding = embedding.padding_idx
        ours = padding is not None and self.start <= padding < self.stop
        self.padding_row = padding - self.start if padding is not None and ours else None
        self.adopt("weight", embedding.weight)

    def forward(self, input: Tensor) -> Tensor:
        # A token outside the vocabulary is nobody else's, so its look-up raises on every rank.
        theirs = ((input >= 0) & (input < self.start)) | (
            (input >= self.stop) & (input < self.length)
        )
        found = F.embedding(
            (input - self.start).masked_fill(theirs, 0), self.weight, self.padding_row
        )
        return all_reduce(found.masked_fill(theirs[..., None], 0), self.ranks, retile=self.retile)
