"""How a dimension of a tensor is divided over a group."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Placement, Replicate, Shard

from .._torch.sharding import packed_shard
from ..collectives import gather_from_group
from ..core.group import Ranks, members_of
from .exchange import sendable

Spans = tuple[tuple[int, int], ...]  # Each rank's (start, stop). Ranks that share one are adjacent.


def even_spans(length: int, parts: int, unit: int = 1) -> Spans:
    """The earlier parts get one more unit where `parts` does not divide their number."""
    base, extra = divmod(length // unit, parts)
    edges = (unit * (part * base + min(part, extra)) for part in range(parts + 1))
    return tuple(itertools.pairwise(edges))


def chunk_spans(length: int, parts: int) -> Spans:
    """As `torch.chunk` and DTensor cut. The last parts may be short, or empty."""
    step = -(-length // parts)
    return tuple(itertools.pairwise(min(part * step, length) for part in range(parts + 1)))


def feature_spans(length: int, parts: int) -> Spans:
    """Spans that a DTensor can hold, unless that leaves a rank with nothing."""
    spans = chunk_spans(length, parts)
    return spans if spans[-1][0] < length else even_spans(length, parts)


def scaled(spans: Spans, factor: int) -> Spans:
    return tuple((start * factor, stop * factor) for start, stop in spans)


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


def picklable(ranks: Ranks) -> Ranks:
    """A process group cannot be pickled, but the list of its ranks names the same group."""
    return list(members_of(ranks).ranks) if isinstance(ranks, ProcessGroup) else ranks


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which rank works on which span of one dimension of a tensor."""

    members: tuple[int, ...]  # Global ranks.
    rank: int  # The holder's place among them.
    spans: Spans
    dim: int
    packed: int  # The dimension is this many equal pieces, such as gate and up, each divided alike.
    ranks: Ranks = dataclasses.field(default=None, compare=False)

    @classmethod
    def over(cls, ranks: Ranks, spans: Spans, dim: int, packed: int = 1) -> "Layout":
        members = members_of(ranks)
        return cls(members.ranks, members.rank, spans, dim, packed, ranks)

    def __deepcopy__(self, memo: object) -> "Layout":
        return self  # A copy of a model stays in the same group.

    def __reduce__(self) -> tuple[type["Layout"], tuple[object, ...]]:
        return Layout, (*self.stored, picklable(self.ranks))

    def of(self, rank: int) -> "Layout":
        """The layout as the rank at this place in the group holds it."""
        return Layout(self.members, rank, self.spans, self.dim, self.packed, self.ranks)

    def along(self, dim: int) -> "Layout":
        return dataclasses.replace(self, dim=dim)

    @property
    def stored(self) -> tuple[tuple[int, ...], int, Spans, int, int]:
        """The constructor's arguments. Users' files hold them, so they must keep their order."""
        return self.members, self.rank, self.spans, self.dim, self.packed

    @property
    def length(self) -> int:
        return self.spans[-1][1] * self.packed

    @property
    def own_length(self) -> int:
        start, stop = self.spans[self.rank]
        return (stop - start) * self.packed

    @property
    def owners(self) -> list[int]:
        """The first rank of each span."""
        spans = self.spans
        return [rank for rank in range(len(spans)) if rank == 0 or spans[rank] != spans[rank - 1]]

    @functools.cached_property
    def placement(self) -> Placement:
        """How a weight is kept. DTensor cuts only as `torch.chunk` does; others stay whole."""
        if self.spans != chunk_spans(self.spans[-1][1], len(self.spans)):
            return Replicate()
        return Shard(self.dim) if self.packed == 1 else packed_shard(self.dim, self.packed)

    def take(self, whole: Tensor, dim: int | None = None) -> Tensor:
        """This rank's shard of `whole`."""
        (start, stop), dim = self.spans[self.rank], (self.dim if dim is None else dim) % whole.ndim
        if self.packed == 1:
            return whole.narrow(dim, start, stop - start)
        pieces = whole.unflatten(dim, (self.packed, -1))
        return pieces.narrow(dim + 1, start, stop - start).flatten(dim, dim + 1)

    def gather(self, shard: Tensor, dim: int, retile: bool = False) -> Tensor:
        """The whole tensor, from shards that may be unequal or shared."""
        if self.packed > 1:
            piece = Layout(self.members, self.rank, self.spans, self.dim, 1, self.ranks)
            parts = shard.tensor_split(self.packed, dim)
            return torch.cat([piece.gather(x, dim, retile) for x in parts], dim)
        lengths = [stop - start for start, stop in self.spans]
        longest = max(lengths)
        if missing := longest - shard.shape[dim]:
            shard = F.pad(shard, (0, 0) * (shard.ndim - 1 - dim % shard.ndim) + (0, missing))
        padded = gather_from_group(shard, self.ranks, dim=dim, retile=retile)
        if longest * len(lengths) == self.length:
            return padded
        return torch.cat([padded.narrow(dim, i * longest, lengths[i]) for i in self.owners], dim)

    def whole(self, shard: Tensor) -> Tensor:
        """`gather` for a weight, which may lie on a device that its group does not serve."""
        return self.gather(sendable(shard, self.ranks), self.dim).to(shard.device)

    def runs(self, first: int, count: int) -> Iterator[tuple[int, int]]:
        """The (start, length) in the whole tensor of these indices of this rank's shard."""
        start, stop = self.spans[self.rank]
        for piece in range(self.packed):
            held = piece * (stop - start)
            low, high = max(first, held), min(first + count, held + stop - start)
            if low < high:
                yield piece * self.spans[-1][1] + start + low - held, high - low

    def describe(self) -> str:
        start, stop = self.spans[self.rank]
        return f"rank {self.members[self.rank]} of {list(self.members)} ({start}:{stop})"
