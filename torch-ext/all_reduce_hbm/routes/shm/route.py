"""Hands tensors to the engine of one segment."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from ...calls import Call, result_shape
from ...errors import FirstFailure
from .. import Piece
from . import plans
from .faults import explain_failure
from .segment import Segment

if TYPE_CHECKING:
    from ..._core import Engine


class ShmRoute:
    def __init__(
        self,
        engine: "Engine",
        segment: Segment,
        ranks: list[int],
        rank: int,
        area_bytes: int,
        timeout: float,
    ) -> None:
        """A rank's *area* is its two slots, which the streaming calls use as one buffer. They
        must be announced first: only then have the peers finished with the last call's slots.
        """
        self.engine, self.segment, self.area_bytes = engine, segment, area_bytes
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.piece_bytes = area_bytes // 3 // 64 * 64
        self._timeout = timeout
        self.failure = FirstFailure()
        self._announced = b""

    def plan(
        self, call: Call, x: Tensor, fresh: bool, weight: Tensor | None = None, eps: float = 0
    ) -> bytes:
        weight_dtype = torch.float32 if weight is None else weight.dtype
        return plans.plan(call, x.shape, x.dtype, self.size, fresh, weight_dtype, eps)

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        plan = self.plan(call, x, out is None)
        if out is None:
            out = x.new_empty(result_shape(call, x.shape, self.size))
        if not self.engine.run(plan, x.data_ptr(), out.data_ptr()):
            self.fail(plan)
        return out

    def announce(self, call: Call, shape: Sequence[int], dtype: torch.dtype, route: str) -> None:
        """Wait until every rank has come to the same call."""
        self._announced = plans.announcement(call, shape, dtype, route)
        if not self.engine.run(self._announced):
            self.fail(self._announced)

    def fail(self, plan: bytes) -> NoReturn:
        """Raise the error for a call that the engine has failed."""
        self.failure.repeat()
        error = explain_failure(self.engine.failure(), plan, self.ranks, self.rank, self._timeout)
        self.failure.keep(error, self.ranks[self.rank])
        raise error

    def rmsnorm(
        self, call: Call, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        plan = self.plan(call, x, True, weight, eps)
        normed, hidden = x.new_empty(x.shape), x.new_empty(x.shape)
        added = 0 if residual is None else residual.data_ptr()
        pointers = x.data_ptr(), hidden.data_ptr(), added, weight.data_ptr(), normed.data_ptr()
        if not self.engine.run(plan, *pointers):
            self.fail(plan)
        return normed, hidden

    def exchange(self, x: Tensor, out: Tensor, sends: list[int], receives: list[int]) -> None:
        plan = plans.announcement(Call("all_to_all with splits"), (), x.dtype, "shm")
        width = x.element_size()
        spans = b"".join(
            struct.pack("=QQ", (end - count) * width, count * width)
            for side in (sends, receives)
            for count, end in zip(side, itertools.accumulate(side), strict=True)
        )
        if not self.engine.run_uneven(plan, x.data_ptr(), out.data_ptr(), spans):
            self.fail(plan)

    def shards(self, x: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
        """The peers' rows are yielded where they lie, in the segment. A row must fit an area."""
        step = self.area_bytes // (x.shape[1] * x.element_size())
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            own = x[rows]
            self._view(self.rank, 0, own.numel(), x.dtype).copy_(own.view(-1))
            self.engine.post()
            yield self.rank, rows, own
            self._wait()
            for peer in range(self.size):
                if peer != self.rank:
                    yield peer, rows, self._view(peer, 0, own.numel(), x.dtype).view(own.shape)
            self.engine.post()  # Nobody may overwrite an area until all have read it.
            self._wait()

    def reduce_pieces(self, pieces: Sequence[Piece], op: str) -> None:
        """Pieces of up to `piece_bytes` are computed straight into the thirds of our area.

        Piece i is posted after piece i - 1 is reduced. So once all have posted i, the third that
        held i - 1 is free for i + 2.
        """
        for index in range(len(pieces) + 1):
            if index < len(pieces):
                fill, out = pieces[index]
                offset = index % 3 * self.piece_bytes
                fill(self._view(self.rank, offset, self.size * out.numel(), out.dtype))
            if index > 0:
                self._wait()
                self._reduce_piece((index - 1) % 3, pieces[index - 1].out, op)
            self.engine.post()
        self._wait()

    def _reduce_piece(self, third: int, out: Tensor, op: str) -> None:
        outer, rows, columns = out.shape
        whole = self._view(0, third * self.piece_bytes, self.size * out.numel(), out.dtype)
        ours = whole.view(outer, self.size, rows, columns)[:, self.rank]
        if outer > rows:
            ours, out = ours.transpose(0, 1), out.transpose(0, 1)
        width, arithmetic = out.element_size(), plans.arithmetic_of(out.dtype, op)
        for source, target in zip(ours, out, strict=True):
            self.engine.reduce_rows(
                *(source.data_ptr(), self.area_bytes, source.stride(0) * width),
                *(target.data_ptr(), target.stride(0) * width, len(target), columns * width),
                *arithmetic,
            )

    def _view(self, rank: int, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        offset += len(self.segment.memory) - (self.size - rank) * self.area_bytes
        return torch.frombuffer(self.segment.memory, dtype=dtype, count=count, offset=offset)

    def _wait(self) -> None:
        if not self.engine.wait():
            self.fail(self._announced)
