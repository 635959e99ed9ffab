"""The interface that every route has. Routes import nothing from each other."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..calls import Call


class Route(Protocol):
    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the result, contiguous: in `out` if that suits the route, else in a new tensor.

        `x` and `out` are contiguous and outside autograd, and all arguments have been checked.
        """


class Piece(NamedTuple):
    """A part of a reduce-scatter's input that is computed just before it is sent."""

    fill: Callable[[Tensor], object]  # Writes it to a flat buffer as [outer, ranks, rows, columns].
    out: Tensor  # [outer, rows, columns], with unit stride along the columns.


class StreamingRoute(Route, Protocol):
    """A route that can interleave a collective with the caller's own work."""

    def shards(self, x: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
        """Gather the 2-D `x`: yield (rank, rows, those rows of its `x`), our own rows first.

        A yielded tensor is valid until the next one is asked for.
        """

    def reduce_pieces(self, pieces: Sequence[Piece], op: str) -> None:
        """Reduce-scatter each piece into its `out`, after starting on the next one."""

    def exchange(self, x: Tensor, out: Tensor, sends: list[int], receives: list[int]) -> None:
        """All-to-all between flat tensors, with these numbers of elements for each rank."""


class StackedRoute:
    """A base for routes whose collectives work along a leading dimension of ranks."""

    size: int

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        if call.collective == "all_reduce":
            return self.all_reduce(call, x, out)
        if call.collective == "broadcast":
            return self.broadcast(call, x)
        if call.collective == "all_gather":
            stacked = self.all_gather(call, x)
            return stacked.movedim(0, call.dim).flatten(call.dim, call.dim + 1).contiguous()
        blocks = x.unflatten(call.dim, (self.size, x.shape[call.dim] // self.size))
        stacked = blocks.movedim(call.dim, 0).contiguous()
        if call.collective == "reduce_scatter":
            return self.reduce_scatter(call, stacked)
        return self.all_to_all(call, stacked).view(x.shape)

    def all_reduce(self, call: Call, x: Tensor, out: Tensor | None) -> Tensor:
        raise NotImplementedError

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        """[...] -> [size, ...]"""
        raise NotImplementedError

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        """[size, ...] -> [...]"""
        raise NotImplementedError

    def all_to_all(self, call: Call, stacked: Tensor) -> Tensor:
        """[size, ...] -> [size, ...]"""
        raise NotImplementedError

    def broadcast(self, call: Call, x: Tensor) -> Tensor:
        raise NotImplementedError


def averaged(x: Tensor, size: int, total: Callable[[Tensor], Tensor]) -> Tensor:
    """Return total(x) / size. 16-bit floats are summed in fp32, where the sum cannot overflow."""
    if x.is_complex():
        return torch.view_as_complex(averaged(torch.view_as_real(x), size, total))
    return (total(x.float() if x.element_size() == 2 else x) / size).to(x.dtype)
