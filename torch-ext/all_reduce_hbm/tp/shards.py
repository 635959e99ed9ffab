"""How a dimension is divided over a group, and the base of modules that hold such shards."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..collectives import gather_from_group
from ..core.group import Ranks, members_of

Spans = tuple[tuple[int, int], ...]  # Each rank's (start, stop). Ranks that share one are adjacent.


def even_spans(length: int, parts: int) -> Spans:
    """The earlier parts get one more where `parts` does not divide `length`."""
    base, extra = divmod(length, parts)
    return tuple(itertools.pairwise(part * base + min(part, extra) for part in range(parts + 1)))


def gather_spans(shard: Tensor, spans: Spans, ranks: Ranks, dim: int) -> Tensor:
    """The whole tensor, from shards that may be unequal or shared."""
    lengths = [stop - start for start, stop in spans]
    longest, shape = max(lengths), list(shard.shape)
    shape[dim] = longest - shard.shape[dim]
    if shape[dim]:
        shard = torch.cat([shard, shard.new_zeros(shape)], dim)
    padded = gather_from_group(shard, ranks, dim=dim)
    if longest * len(spans) == spans[-1][1]:
        return padded
    firsts = [rank for rank in range(len(spans)) if rank == 0 or spans[rank] != spans[rank - 1]]
    return torch.cat([padded.narrow(dim, rank * longest, lengths[rank]) for rank in firsts], dim)


class ShardedModule(nn.Module):
    """Holds this rank's span of each parameter in `sharded`, along the dimension given there."""

    sharded: dict[str, int]
    weight: nn.Parameter

    def __init__(self, ranks: Ranks, length: int, spans: Spans | None = None) -> None:
        super().__init__()
        members = members_of(ranks)
        self.ranks, self.rank, self.length = ranks, members.rank, length
        self.spans = spans or even_spans(length, members.size)
        self.start, self.stop = self.spans[self.rank]

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        """A copy, so that the whole can be freed."""
        if name in self.sharded:
            whole = whole.narrow(self.sharded[name], self.start, self.stop - self.start)
        return whole.detach().clone(memory_format=torch.contiguous_format)

    def adopt(self, name: str, whole: Tensor | None) -> None:
        own = (
            None if whole is None else nn.Parameter(self.own_part(name, whole), whole.requires_grad)
        )
        self.register_parameter(name, own)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take a whole weight as well as a shard."""
        for name, dim in self.sharded.items():
            given = state.get(prefix + name)
            if isinstance(given, Tensor) and given.shape[dim : dim + 1] == (self.length,):
                state[prefix + name] = self.own_part(name, given)
        super()._load_from_state_dict(state, prefix, *rest)
