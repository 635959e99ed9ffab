"""How a dimension of a tensor is divided over a group."""

import dataclasses
import itertools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..collectives import copy_to_group, gather_from_group
from ..core.group import Ranks, members_of

Spans = tuple[tuple[int, int], ...]  # Each rank's (start, stop). Ranks that share one are adjacent.


def even_spans(length: int, parts: int, unit: int = 1) -> Spans:
    """The earlier parts get one more unit where `parts` does not divide their number."""
    base, extra = divmod(length // unit, parts)
    edges = (unit * (part * base + min(part, extra)) for part in range(parts + 1))
    return tuple(itertools.pairwise(edges))


def split_heads(heads: int, kv_heads: int, size: int) -> tuple[Spans, Spans]:
    """Each rank's query heads and KV heads: whole KV heads, or a part of the queries of one."""
    group = heads // kv_heads
    if size <= kv_heads:
        return even_spans(heads, size, group), even_spans(kv_heads, size)
    shares = [
        ((head * group + start, head * group + stop), (head, head + 1))
        for head, (first, last) in enumerate(even_spans(size, kv_heads))
        for start, stop in even_spans(group, last - first)
    ]
    return tuple(queries for queries, _ in shares), tuple(kv for _, kv in shares)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which rank holds what."""

    members: tuple[int, ...]  # Global ranks.
    rank: int  # The holder's place among them.
    spans: Spans
    dim: int
    packed: int  # The dimension is this many equal pieces, such as gate and up, each divided alike.
    ranks: Ranks = None

    @classmethod
    def over(cls, ranks: Ranks, spans: Spans, dim: int, packed: int = 1) -> "Layout":
        members = members_of(ranks)
        return cls(members.ranks, members.rank, spans, dim, packed, ranks)

    def __deepcopy__(self, memo: Any) -> "Layout":
        return self  # A copy of a model stays in the same group.

    def along(self, dim: int) -> "Layout":
        return dataclasses.replace(self, dim=dim)

    @property
    def stored(self) -> tuple[Any, ...]:
        """What users' files hold, so it must go on making a Layout."""
        return self.members, self.rank, self.spans, self.dim, self.packed

    @property
    def length(self) -> int:
        return self.spans[-1][1] * self.packed

    @property
    def own_length(self) -> int:
        start, stop = self.spans[self.rank]
        return (stop - start) * self.packed

    @property
    def shared(self) -> bool:
        return len(self.owners) < len(self.spans)

    @property
    def owners(self) -> list[int]:
        """The first rank of each span."""
        spans = self.spans
        return [rank for rank in range(len(spans)) if rank == 0 or spans[rank] != spans[rank - 1]]

    def whole_shape(self, shard: Tensor) -> torch.Size:
        return torch.Size((*shard.shape[: self.dim], self.length, *shard.shape[self.dim + 1 :]))

    def take(self, whole: Tensor, dim: int | None = None) -> Tensor:
        """This rank's shard of `whole`."""
        (start, stop), dim = self.spans[self.rank], (self.dim if dim is None else dim) % whole.ndim
        pieces = whole.unflatten(dim, (self.packed, -1))
        return pieces.narrow(dim + 1, start, stop - start).flatten(dim, dim + 1)

    def gather(self, shard: Tensor, dim: int) -> Tensor:
        """The whole tensor, from shards that may be unequal or shared."""
        if self.packed > 1:
            piece = dataclasses.replace(self, packed=1)
            return torch.cat([piece.gather(x, dim) for x in shard.chunk(self.packed, dim)], dim)
        lengths = [stop - start for start, stop in self.spans]
        longest = max(lengths)
        padded = _padded(shard, dim, 0, longest - shard.shape[dim])
        padded = gather_from_group(padded, self.ranks, dim=dim)
        if longest * len(lengths) == self.length:
            return padded
        return torch.cat([padded.narrow(dim, i * longest, lengths[i]) for i in self.owners], dim)

    def summing_gradients(self, shard: Tensor) -> Tensor:
        """`shard`, whose gradient is summed over the ranks that share its span.

        The sum is over the whole group, padded with zeros, which needs no subgroup on any device.
        """
        start, stop = self.spans[self.rank]
        whole = _padded(shard, self.dim, start, self.length - stop)
        return self.take(copy_to_group(whole, self.ranks))

    def fit(self, given: Tensor, name: str = "this tensor") -> Tensor:
        """This rank's shard, given that or the whole tensor. Another rank's is refused."""
        theirs = layout_of(given)
        if theirs is None:
            whole = given.shape[self.dim : self.dim + 1] == (self.length,)
            return self.take(given) if whole and self.length != self.own_length else given
        same_place = (theirs.rank, len(theirs.spans)) == (self.rank, len(self.spans))
        if not same_place and theirs.spans[theirs.rank] != self.spans[self.rank]:
            raise RuntimeError(
                f"{name} is the shard of {theirs.describe()}, but rank {dist.get_rank()} needs "
                f"that of {self.describe()}. Give each rank its own file, or save with "
                "torch.distributed.checkpoint, which any number of ranks can load."
            )
        return given

    def describe(self) -> str:
        start, stop = self.spans[self.rank]
        return f"rank {self.members[self.rank]} of {list(self.members)} ({start}:{stop})"


def layout_of(x: object) -> Layout | None:
    """The layout of a shard. One that was loaded from a file has it as a plain tuple."""
    found = getattr(x, "shard_layout", None)
    return found if found is None or isinstance(found, Layout) else Layout(*found)


def _padded(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    if not before and not after:
        return x
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim % x.ndim) + (before, after))
