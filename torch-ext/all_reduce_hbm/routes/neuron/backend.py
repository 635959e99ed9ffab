"""The `dist` route for Neuron tensors, exact in every dtype.

The Neuron backend casts most dtypes to int32 or fp32 by value, reduces integers in fp32, and
broadcasts by summing with zeros. So it is given only what it keeps: words to move, and floats of
32 bits or fewer to reduce.

The device's own integer arithmetic saturates instead of wrapping, and a cast from int32 to a
narrower integer may not compile. So nothing here overflows, and integers are narrowed as bits.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import warn_once
from ..base import FUSED, REDUCING, Call, Run, Shape
from ..dist import DistRoute, Reduce, flat, reduced
from .route import DTYPES

WIDE = (torch.float64, torch.complex128, torch.int64, torch.uint64)
LIMB_RANKS = 256  # A sum of as many 16-bit numbers is exact in fp32.
GATHERED_BYTES = 8 << 20  # Up to here a broadcast is one gather, of which all but a share is waste.


def reduces_on_host(dtype: torch.dtype, size: int) -> bool:
    exact = dtype.is_floating_point or dtype.is_complex or size <= LIMB_RANKS
    return dtype in WIDE or dtype == torch.uint32 or not exact


def compiles(call: Call, dtype: torch.dtype, size: int) -> bool:
    """A graph cannot visit the host, and its compiler narrows 64 bits to 32."""
    leaves = reduces_on_host(dtype, size) if call.collective in REDUCING else dtype in WIDE
    return size == 1 or not leaves


@dataclass
class BackendRoute(DistRoute):
    has_all_to_all: bool = True

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        return "the Neuron backend would compile each piece" if call.collective in FUSED else None

    def sums(self, dtype: torch.dtype) -> bool:
        return dtype in DTYPES

    def move(self, call: Call, x: Tensor) -> Tensor:
        if call.collective == "all_gather":
            return _values(self.all_gather(_words(x, 1)), self.size, x.numel(), x.dtype)
        if call.collective == "all_to_all":
            words = self.trade(_words(x, self.size))
            return _values(words, self.size, x.numel() // self.size, x.dtype)
        return _values(self.from_root(_words(x, 1), call.root), 1, x.numel(), x.dtype)

    def trade(self, words: Tensor) -> Tensor:
        if self.has_all_to_all:
            return self.all_to_all(words)
        shares = self.all_gather(words).view(self.size, self.size, -1)
        return shares[:, self.rank].contiguous().view(-1)

    def from_root(self, words: Tensor, root: int) -> Tensor:
        count, size = len(words), self.size
        if not self.has_all_to_all or count * words.element_size() * size <= GATHERED_BYTES:
            return self.all_gather(words).view(size, -1)[root].clone()
        shares = self.all_to_all(torch.nn.functional.pad(words, (0, -count % size)))
        return self.all_gather(shares.view(size, -1)[root])[:count]

    def reduce(self, call: Call, rows: Tensor) -> Tensor:
        dtype, whole = rows.dtype, call.collective == "all_reduce"
        if reduces_on_host(dtype, self.size):
            parts = self.move(Call("all_gather" if whole else "all_to_all"), rows)
            total = reduced(parts.view(self.size, -1).cpu(), call.op, self.size, _in_rank_order)
            return total.to(rows.device)
        if dtype.is_floating_point or dtype.is_complex:
            return super().reduce(call, rows)
        reduce = self.all_reduce if whole else self.reduce_scatter
        if dtype != torch.int32:
            return _narrowed(reduce(rows.float(), call.op), dtype)
        if call.op == "sum":
            return _sum_of_limbs(rows, reduce)
        return _extreme_of_limbs(rows, call.op, self.all_reduce)[0 if whole else self.rank].clone()


class HostRoute(DistRoute):
    """For a group that the backend cannot serve: through the CPU, where `find` is."""

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        return "each piece would go through the host" if call.collective in FUSED else None

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        warn_once(
            f"the Neuron backend takes no group of {self.size} ranks in this world, so its calls "
            "go through the host's memory, which is slow; use a size that divides the world's"
        )
        run = super().bind(call, shape, dtype)
        return lambda x, out: run(x.cpu(), None).to(x.device)


def _words(x: Tensor, blocks: int) -> Tensor:
    """`x`'s bits, flat, in a dtype that the backend keeps. Each block fills whole words."""
    if x.dtype in DTYPES:
        return x.view(-1)
    if x.element_size() >= 4:
        return flat(x, torch.int32)
    raw = flat(x, torch.uint8).view(blocks, -1)
    padded = raw.new_empty(blocks, (raw.shape[1] + 3) // 4 * 4)  # A copy is also aligned.
    padded[:, : raw.shape[1]] = raw
    return flat(padded, torch.int32)


def _values(words: Tensor, blocks: int, count: int, dtype: torch.dtype) -> Tensor:
    """The inverse of `_words`, for blocks of `count` elements."""
    if dtype in DTYPES:
        return words
    return flat(words, dtype).view(blocks, -1)[:, :count].flatten()


def _narrowed(totals: Tensor, dtype: torch.dtype) -> Tensor:
    """Whole numbers in fp32 as a dtype of one or two bytes, wrapped as the CPU would."""
    if dtype == torch.bool:
        return totals != 0
    return flat(totals.int(), dtype)[:: 4 // dtype.itemsize].clone()


def _sum_of_limbs(rows: Tensor, reduce: Reduce) -> Tensor:
    """Sums int32 as two 16-bit limbs, and wraps as the CPU does."""
    high, low = reduce(torch.stack([rows >> 16, rows & 0xFFFF], -1).float(), "sum").int().unbind(-1)
    high = ((high + (low >> 16) + 0x8000) & 0xFFFF) - 0x8000  # Wrapped to a signed 16 bits.
    return high << 16 | low & 0xFFFF


def _extreme_of_limbs(rows: Tensor, op: str, all_reduce: Reduce) -> Tensor:
    """The best high limb, and then the best low limb among the ranks that hold that."""
    high, low = (rows >> 16).float(), (rows & 0xFFFF).float()
    best = all_reduce(high[None], op)
    low = all_reduce(low.masked_fill(high != best, 0 if op == "max" else 0xFFFF)[None], op)
    return best.int() << 16 | low.int()


def _in_rank_order(parts: Tensor, op: str) -> Tensor:
    combine = torch.add if op == "sum" else getattr(torch, f"{op}imum")
    return functools.reduce(combine, parts.unbind())
