"""Hands tensors to the engine of one segment."""

import functools
import itertools
import math
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor

from ...errors import FirstFailure
from ..base import FUSED, UNEVEN, Call, Run, Shape, result_shape
from ..overlap import OverlappingRoute, Piece
from . import native, plans
from .faults import explain_failure
from .heap import Heap
from .segment import Segment

if TYPE_CHECKING:
    from ..._core import Engine

_NORMED = (torch.bfloat16, torch.float16, torch.float32)


class ShmRoute(OverlappingRoute):
    name, reason, lockstep = "shm", "CPU tensors, and all ranks share memory", True
    piece_bytes: int

    def __init__(
        self,
        engine: "Engine",
        segment: Segment,
        ranks: list[int],
        rank: int,
        area_bytes: int,
        heap_bytes: int,
        timeout: float,
        failure: FirstFailure,
    ) -> None:
        """A rank's *area* is its two slots, which the fused matmuls use as one buffer. They
        compare their calls first: only then have the peers finished with the last call's slots.
        """
        self.engine, self.segment, self.area_bytes = engine, segment, area_bytes
        self.ranks, self.rank, self.size = ranks, rank, len(ranks)
        self.piece_bytes = area_bytes // 3 // 64 * 64
        self.timeout, self.failure, self._compared = timeout, failure, b""
        self._heap_bytes, self._opening = heap_bytes, threading.Lock()

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        if call.collective in plans.KINDS[:-1]:
            return None
        if call.collective == "all_reduce_rmsnorm" and dtype in _NORMED:
            return None
        if call.collective in FUSED:
            return self.refuse_fused(call, shape, dtype)
        return f"the engine has no {call.collective}"

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        if call.collective == UNEVEN:
            return functools.partial(self._exchange, plans.comparison(call, (), dtype, self.name))
        if call.collective not in plans.KINDS:
            compare = self.comparison(call, shape, dtype, self.name)
            fused = self.bind_fused(call, shape, dtype)
            return lambda *tensors: compare() or fused(*tensors)
        plan = plans.plan(call, shape, dtype, self.size)
        if call.collective == "all_reduce_rmsnorm":
            return functools.partial(self._rmsnorm, plan)
        result, one_row = result_shape(call, shape, self.size), math.prod(shape[: call.dim]) == 1

        def run(x: Tensor, out: Tensor | None) -> Tensor:
            y = out if out is not None and self._may_write(x, out, one_row) else x.new_empty(result)
            if not self.engine.run(plan, x.data_ptr(), y.data_ptr(), y is not out):
                self.fail(plan)
            return y

        return run

    def comparison(
        self, call: Call, shape: Shape, dtype: torch.dtype, route: str
    ) -> Callable[[], None]:
        """Bind a wait until every rank has come to the same call, whose data moves otherwise."""
        plan = plans.comparison(call, shape, dtype, route)

        def compare() -> None:
            self._compared = plan
            if not self.engine.run(plan):
                self.fail(plan)

        return compare

    def empty(self, like: Tensor) -> Tensor:
        """Return a tensor like this one in the rank's heap."""
        try:
            with self._opening:
                if self.segment.heap is None:
                    position = self.rank, self.size, self._heap_bytes
                    self.segment.heap = Heap(self.engine, len(self.segment.memory), *position)
            return self.segment.heap.empty(self.segment.descriptor, like)
        except OSError as error:
            raise torch.OutOfMemoryError(
                f"rank {self.ranks[self.rank]} cannot get {like.nbytes} bytes of shared memory "
                f"({error.strerror}); free other shared tensors, or use torch.empty"
            ) from error

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        self.engine.set_timeout(seconds)

    def fail(self, plan: bytes) -> NoReturn:
        """Raise the error for a call that the engine has failed."""
        self.failure.repeat()
        error = explain_failure(plan, self.ranks, self.rank, self.timeout, **self.engine.failure())
        self.failure.keep(error)
        self.engine.abandon()  # A mismatch raises no alarm, but open messages must fail too.
        raise error

    def _may_write(self, x: Tensor, out: Tensor, one_row: bool) -> bool:
        """Whether the two lie apart or alike, or the smaller is our own block of the larger."""
        small, large = (x, out) if x.nbytes < out.nbytes else (out, x)
        offset = small.data_ptr() - large.data_ptr()
        if not -small.nbytes < offset < large.nbytes:
            return True
        if small.nbytes == large.nbytes:
            return offset == 0
        return one_row and offset == self.rank * small.nbytes

    def _rmsnorm(
        self, plan: bytes, x: Tensor, out: None, residual: Tensor | None, weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        normed, hidden = x.new_empty(x.shape), x.new_empty(x.shape)
        norm = 0 if residual is None else residual.data_ptr(), weight.data_ptr(), normed.data_ptr()
        if not self.engine.run(plan, x.data_ptr(), hidden.data_ptr(), True, *norm):
            self.fail(plan)
        return normed, hidden

    def _exchange(
        self, plan: bytes, x: Tensor, out: Tensor, sends: list[int], receives: list[int]
    ) -> Tensor:
        width = x.element_size()
        spans = b"".join(
            struct.pack("=QQ", (end - count) * width, count * width)
            for side in (sends, receives)
            for count, end in zip(side, itertools.accumulate(side), strict=True)
        )
        if not self.engine.run_uneven(plan, x.data_ptr(), out.data_ptr(), spans):
            self.fail(plan)
        return out

    def shards(self, x: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        """The peers' rows are yielded where they lie, in the segment. A row must fit an area."""
        step = self.area_bytes // (x.shape[1] * x.element_size())
        for start in range(0, len(x), step):
            own = x[start : start + step]
            self._view(self.rank, 0, own.numel(), x.dtype).copy_(own.view(-1))
            self.engine.post()
            yield self.rank, start, own
            self._wait()
            for peer in range(self.size):
                if peer != self.rank:
                    yield peer, start, self._view(peer, 0, own.numel(), x.dtype).view(own.shape)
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
        width, (kind, code) = out.element_size(), plans.arithmetic_of(out.dtype, op)
        for source, target in zip(ours, out, strict=True):
            self.engine.reduce_rows(
                first=source.data_ptr(),
                rank_stride=self.area_bytes,
                in_stride=source.stride(0) * width,
                out=target.data_ptr(),
                out_stride=target.stride(0) * width,
                rows=len(target),
                row_bytes=columns * width,
                type=kind,
                op=code,
            )

    def _view(self, rank: int, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        offset += native.core.header_bytes(self.size) + rank * self.area_bytes
        return torch.frombuffer(self.segment.memory, dtype=dtype, count=count, offset=offset)

    def _wait(self) -> None:
        if not self.engine.wait():
            self.fail(self._compared)
