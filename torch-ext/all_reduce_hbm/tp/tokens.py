"""How a sequence's tokens are divided over a group, and the matmuls that gather and scatter them.

Tokens lie along dimension -2. Each rank holds the same number, so the last ones may hold padding.
No padding reaches a block, and the gradient of padding is zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..autograd import through
from ..collectives import gather_from_group
from ..core.group import Ranks, members_of
from ..fused.matmul import all_gather_matmul
from ..routes.base import Call


class Tokens:
    """A sequence of `length` tokens."""

    def __init__(self, length: int, ranks: Ranks, retile: bool) -> None:
        self.length, self.ranks, self.retile = length, ranks, retile
        self.padding = -length % len(members_of(ranks).ranks)

    def padded(self, whole: Tensor) -> Tensor:
        return F.pad(whole, (0, 0, 0, self.padding)) if self.padding else whole

    def unpadded(self, x: Tensor) -> Tensor:
        return x.narrow(-2, 0, self.length).contiguous() if self.padding else x

    def take(self, whole: Tensor) -> Tensor:
        """A copy of this rank's tokens, from a tensor that all ranks hold alike."""
        members = members_of(self.ranks)
        call = Call("all_gather", "sum", whole.ndim - 2, 0, self.retile, None, members.partition)
        return through("OwnSlice", self.padded(whole), members, call)

    def gather(self, own: Tensor) -> Tensor:
        """All tokens, for code that all ranks run alike."""
        return self.unpadded(gather_from_group(own, self.ranks, dim=-2, retile=self.retile))

    def products(self, own: Tensor, weights: list[Tensor]) -> list[Tensor]:
        """All tokens times each [out, in] weight. The backward keeps only this rank's tokens."""
        factors = [weight.t() for weight in weights]
        found = all_gather_matmul(own, factors, self.ranks, gather_dim=-2, return_a=False)[1]
        return [self.unpadded(y) for y in found]


class OwnTokens:
    """This rank's part of the input of one block.

    The block's code takes its sizes from its input, so it is given `stand_in`, which has the whole
    shape and no memory. The column layers, with these `weights`, multiply the real tokens instead,
    in one gather.
    """

    def __init__(self, tokens: Tokens, own: Tensor, weights: dict[nn.Module, Tensor]) -> None:
        self.tokens, self.own = tokens, own
        shape = (*own.shape[:-2], tokens.length, own.shape[-1])
        self.stand_in = own.new_full((), torch.nan).expand(shape)
        self.ready = dict(zip(weights, tokens.products(own, [*weights.values()]), strict=True))

    def real(self, x: Tensor) -> Tensor:
        return self.own if x is self.stand_in else x

    def product(self, layer: nn.Module, x: Tensor, weight: Tensor) -> Tensor:
        if (x := self.real(x)) is self.own and layer in self.ready:
            return self.ready.pop(layer)
        if x.shape[:-1] != self.own.shape[:-1]:
            raise RuntimeError(
                "this block changes its input before its column-parallel layers, so it cannot "
                "keep to a rank's own tokens; shard the model without sequence_parallel"
            )
        return self.tokens.products(x, [weight])[0]
