"""The route through torch.distributed, with the same meaning as the others.

Backends differ in the dtypes they take and mishandle empty, 0-dim and strided tensors. So they
only ever see a flat, non-empty tensor, of a dtype that they all have.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import AllgatherOptions

from ..calls import FLOATS, Call, result_shape
from ..errors import warn_once
from . import Piece, StackedRoute, averaged

_OPS: dict[str, Any] = {
    "sum": dist.ReduceOp.SUM,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
_MOVABLE = (*FLOATS, torch.int32, torch.int64)
_SIGN = -(2**63)


def private_gloo(store: dist.Store, rank: int, size: int, timeout: float) -> ProcessGroup:
    """A gloo group that only its members make, unknown to torch's registry."""
    group = ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, gloo)
    return group


class DistRoute(StackedRoute):
    def __init__(self, group: ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(result_shape(call, x.shape, self.size))
        if x.device.type == "neuron" and x.element_size() >= 8 and x.dtype != torch.complex64:
            warn_once(f"the Neuron backend may narrow {x.dtype} to 32 bits and lose precision")
        return super().run(call, x, out)

    def all_reduce(self, call: Call, x: Tensor, out: Tensor | None) -> Tensor:
        def reduce(rows: Tensor, op: str) -> Tensor:
            result = rows.clone()
            self._all_reduce(result, op)
            return result[0]

        if out is not None and call.op == "sum" and x.dtype in FLOATS:
            self._all_reduce(out.copy_(x), "sum")
            return out
        return _reduced(x.view(1, -1), call.op, self.size, reduce).view(x.shape)

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        def reduce(rows: Tensor, op: str) -> Tensor:
            result = rows.new_empty(rows.shape[1:])
            self._start_reduce_scatter(result, rows, op).wait()
            return result

        rows = stacked.view(self.size, -1)
        return _reduced(rows, call.op, self.size, reduce).view(stacked.shape[1:])

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        stacked = x.new_empty((self.size, *x.shape))
        gather = self._method("all_gather_single", "_allgather_base")
        gather(_movable(stacked), _movable(x), AllgatherOptions()).wait()
        return stacked

    def all_to_all(self, call: Call, stacked: Tensor) -> Tensor:
        result = torch.empty_like(stacked)
        self._all_to_all(_movable(result), _movable(stacked), [], [])
        return result

    def broadcast(self, call: Call, x: Tensor) -> Tensor:
        result = x.clone() if self.rank == call.root else torch.empty_like(x)
        self._start_broadcast(result, call.root).wait()
        return result

    def exchange(self, x: Tensor, out: Tensor, sends: list[int], receives: list[int]) -> None:
        width = x.element_size()
        sent, received = ([count * width for count in counts] for counts in (sends, receives))
        self._all_to_all(_bytes(out), _bytes(x), received, sent)

    def shards(self, x: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
        """One broadcast per rank, in rank order, each started a shard ahead of its use."""
        incoming: deque[tuple[int, Any, Tensor]] = deque([(self.rank, None, x)])

        def arrived() -> tuple[int, slice, Tensor]:
            rank, work, shard = incoming.popleft()
            if work is not None:
                work.wait()
            return rank, slice(None), shard

        for root in range(self.size):
            if root == self.rank:
                sending = self._start_broadcast(x, root)
                continue
            if len(incoming) == 2:
                yield arrived()
            buffer = torch.empty_like(x)
            incoming.append((root, self._start_broadcast(buffer, root), buffer))
        while incoming:
            yield arrived()
        sending.wait()

    def reduce_pieces(self, pieces: Sequence[Piece], op: str) -> None:
        started = []
        for fill, out in pieces:
            whole = out.new_empty((out.shape[0], self.size, *out.shape[1:]))
            fill(whole.view(-1))
            stacked = whole.movedim(1, 0).contiguous().view(-1)
            stacked = stacked.float() if op == "avg" and out.element_size() == 2 else stacked
            total = stacked.new_empty(out.shape)
            work = self._start_reduce_scatter(total, stacked, "sum")
            started.append((work, total, out))
        for work, total, out in started:
            work.wait()
            out.copy_(total / self.size if op == "avg" else total)

    # These call the group's methods: torch.distributed's functions, when a call fails on a group
    # that is not in their registry, raise an error about the registry in its place.

    def _all_reduce(self, buffer: Tensor, op: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = _OPS[op]
        self.group.allreduce([buffer.view(-1)], options).wait()

    def _start_reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> Any:
        options = dist.ReduceScatterOptions()
        options.reduceOp = _OPS[op]
        start = self._method("reduce_scatter_single", "_reduce_scatter_base")
        return start(out.view(-1), x.view(-1), options)

    def _all_to_all(self, out: Tensor, x: Tensor, receives: list[int], sends: list[int]) -> None:
        start = self._method("all_to_all_single", "alltoall_base")
        start(out, x, receives, sends, dist.AllToAllOptions()).wait()

    def _start_broadcast(self, buffer: Tensor, root: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank = root
        return self.group.broadcast([_movable(buffer)], options)

    def _method(self, name: str, before_torch_2_13: str) -> Any:
        return getattr(self.group, name, None) or getattr(self.group, before_torch_2_13)


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _movable(x: Tensor) -> Tensor:
    return x.view(-1) if x.dtype in _MOVABLE else _bytes(x)


def _reduced(rows: Tensor, op: str, size: int, reduce: Callable[[Tensor, str], Tensor]) -> Tensor:
    """Apply `reduce`, from [blocks, n, ...] to [n, ...], in a form all backends get right."""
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
        flip = 0 if op == "sum" else _SIGN  # Flipping the top bit keeps the order.
        return (reduce(rows.view(torch.int64) ^ flip, op) ^ flip).view(dtype)
    if dtype.is_floating_point and op != "sum":  # gloo drops NaN, so a marker travels beside it.
        marker = rows.isnan().to(dtype) * (1 if op == "max" else -1)
        values, marker = reduce(torch.stack([rows, marker], -1), op).unbind(-1)
        return values.masked_fill(marker != 0, torch.nan).contiguous()
    return reduce(rows, op)
