"""The route through torch.distributed, with the same meaning as the others.

Backends differ in the dtypes they take and mishandle empty, 0-dim and strided tensors. So they
only ever see a flat, non-empty tensor, of a dtype that they all have.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.distributed_c10d import AllgatherOptions

from .._torch.groups import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER, around_gloo
from .base import (
    BARRIER,
    FLOATS,
    FUSED,
    REDUCING,
    UNEVEN,
    Call,
    Run,
    Shape,
    averaged,
    result_shape,
    stacked,
)
from .overlap import OverlappingRoute, Piece
from .waits import Wait, Waiter

Reduce = Callable[[Tensor, str], Tensor]  # From [blocks, n, ...] to [n, ...], with an op.

_OPS: dict[str, Any] = {"sum": ReduceOp.SUM, "max": ReduceOp.MAX, "min": ReduceOp.MIN}
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
_MOVABLE = (*FLOATS, torch.int32, torch.int64)


def private_gloo(store: dist.Store, rank: int, size: int, timeout: float) -> ProcessGroup:
    """A gloo group that only its members make, unknown to torch's registry."""
    return around_gloo(dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout)), store)


@dataclass
class DistRoute(OverlappingRoute):
    name, reason = "dist", "torch.distributed serves every call"

    find: Callable[[], Any]  # The process group. Holding that would keep a destroyed one open.
    rank: int
    size: int
    waiter: Waiter

    def refusal(self, call: Call, shape: Shape, dtype: torch.dtype) -> str | None:
        return self.refuse_fused(call, shape, dtype) if call.collective in FUSED else None

    def naming(self, call: Call, shape: Shape, dtype: torch.dtype) -> "DistRoute":
        """This route, saying of a long wait that it is in that call."""
        named = copy.copy(self)
        named.waiter = self.waiter._replace(call=f"{call.collective}({list(shape)}, {dtype})")
        return named

    def bind(self, call: Call, shape: Shape, dtype: torch.dtype) -> Run:
        route, collective, size = self.naming(call, shape, dtype), call.collective, self.size
        if collective in FUSED:
            return route.bind_fused(call, shape, dtype)
        if collective == BARRIER:
            return lambda x, out: route._call("barrier", dist.BarrierOptions)
        if collective == UNEVEN:
            return route.exchange
        if 0 in shape:
            return lambda x, out: x.new_empty(result_shape(call, shape, size))
        if collective == "all_reduce" and call.op == "sum" and route.sums(dtype):
            return route.sum_into
        if collective in REDUCING:
            blocks = 1 if collective == "all_reduce" else size
            return stacked(call, shape, size, lambda x: route.reduce(call, x.view(blocks, -1)))
        return stacked(call, shape, size, lambda x: route.move(call, x))

    def sums(self, dtype: torch.dtype) -> bool:
        """Whether the backend may sum such a tensor just as it is."""
        return dtype in FLOATS

    def reduce(self, call: Call, rows: Tensor) -> Tensor:
        whole = call.collective == "all_reduce"
        return reduced(rows, call.op, self.size, self.all_reduce if whole else self.reduce_scatter)

    def move(self, call: Call, x: Tensor) -> Tensor:
        if call.collective == "broadcast":
            return self.broadcast(_movable(x), call.root).view(x.dtype)
        send = self.all_gather if call.collective == "all_gather" else self.all_to_all
        return send(_movable(x)).view(x.dtype)

    def sum_into(self, x: Tensor, out: Tensor | None, op: str = "sum") -> Tensor:
        y = x.clone() if out is None else x if out is x else out.copy_(x)
        self._call("allreduce", dist.AllreduceOptions, [y.view(-1)], reduceOp=_OPS[op])
        return y

    def all_reduce(self, rows: Tensor, op: str) -> Tensor:
        return self.sum_into(rows[0], None, op)

    def reduce_scatter(self, rows: Tensor, op: str) -> Tensor:
        y = rows.new_empty(rows.shape[1:])
        self._reduce_scatter(y, rows, reduceOp=_OPS[op])
        return y

    def all_gather(self, x: Tensor) -> Tensor:
        y = x.new_empty(self.size * len(x))
        self._call(ALL_GATHER, AllgatherOptions, y, x)
        return y

    def all_to_all(self, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        self._call(ALL_TO_ALL, dist.AllToAllOptions, y, x, [], [])
        return y

    def broadcast(self, x: Tensor, root: int) -> Tensor:
        y = x.clone() if self.rank == root else torch.empty_like(x)
        self._call("broadcast", dist.BroadcastOptions, [y], rootRank=root)
        return y

    def exchange(self, x: Tensor, out: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        """All-to-all between flat tensors, with these numbers of elements for each rank."""
        splits = ([count * x.element_size() for count in side] for side in (receives, sends))
        self._call(ALL_TO_ALL, dist.AllToAllOptions, flat(out), flat(x), *splits)
        return out

    def shards(self, x: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        """One broadcast per rank, in rank order, each started a shard ahead of its use."""
        incoming: deque[tuple[int, Any, Tensor]] = deque([(self.rank, None, x)])
        start = functools.partial(self._call, "broadcast", dist.BroadcastOptions, asyncOp=True)

        def arrived() -> tuple[int, int, Tensor]:
            rank, work, shard = incoming.popleft()
            if work is not None:
                self.wait(work)
            return rank, 0, shard

        for root in range(self.size):
            if root == self.rank:
                sending = start([_movable(x)], rootRank=root)
                continue
            if len(incoming) == 2:
                yield arrived()
            buffer = torch.empty_like(x)
            incoming.append((root, start([_movable(buffer)], rootRank=root), buffer))
        while incoming:
            yield arrived()
        self.wait(sending)

    def reduce_pieces(self, pieces: Sequence[Piece], op: str) -> None:
        started = []
        for fill, out in pieces:
            whole = out.new_empty((out.shape[0], self.size, *out.shape[1:]))
            fill(whole.view(-1))
            rows = whole.movedim(1, 0).contiguous()
            rows = rows.float() if op == "avg" and out.element_size() == 2 else rows
            total = rows.new_empty(out.shape)
            started.append((self._reduce_scatter(total, rows, asyncOp=True), total, out))
        for work, total, out in started:
            self.wait(work)
            out.copy_(total / self.size if op == "avg" else total)

    def wait(self, work: Any) -> None:
        with Wait(self.waiter) as wait:
            wait.group = self.find()
            work.wait()

    def _reduce_scatter(self, out: Tensor, x: Tensor, **settings: Any) -> Any:
        tensors = out.view(-1), x.view(-1)
        return self._call(REDUCE_SCATTER, dist.ReduceScatterOptions, *tensors, **settings)

    def _call(self, method: str, kind: Any, *arguments: Any, **settings: Any) -> Any:
        """Call the group's method, and wait unless `asyncOp` is set.

        torch.distributed's own functions, when a call fails on a group that is not in their
        registry, raise an error about the registry in its place.
        """
        options = kind()
        for name, value in {"asyncOp": False, **settings}.items():
            setattr(options, name, value)
        with Wait(self.waiter) as wait:
            wait.group = self.find()
            work = getattr(wait.group, method)(*arguments, options)
            return work if work is None or options.asyncOp else work.wait()


def flat(x: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """A contiguous tensor's bits. `view` alone minds the stride of a dimension of length 1."""
    return x.as_strided((x.numel(),), (1,)).view(dtype)


def _movable(x: Tensor) -> Tensor:
    return x.view(-1) if x.dtype in _MOVABLE else flat(x)


def reduced(rows: Tensor, op: str, size: int, reduce: Reduce) -> Tensor:
    """Apply `reduce` in a form that all backends get right."""
    dtype = rows.dtype
    if op == "avg":
        return averaged(rows, size, lambda wide: reduce(wide, "sum"))
    if dtype.is_complex:
        return torch.view_as_complex(reduce(torch.view_as_real(rows), op))
    if dtype == torch.bool:
        return reduce(rows.to(torch.uint8), "min" if op == "min" else "max").to(dtype)
    if dtype in _WIDER:
        return reduce(rows.to(_WIDER[dtype]), op).to(dtype)
    if dtype == torch.uint64:
        flip = 0 if op == "sum" else -(2**63)  # Flipping the top bit keeps the order.
        return (reduce(rows.view(torch.int64) ^ flip, op) ^ flip).view(dtype)
    if dtype.is_floating_point and op != "sum":  # gloo drops NaN, so a marker travels beside it.
        marker = rows.isnan().to(dtype) * (1 if op == "max" else -1)
        values, marker = reduce(torch.stack([rows, marker], -1), op).unbind(-1)
        return values.masked_fill(marker != 0, torch.nan)
    return reduce(rows, op)
