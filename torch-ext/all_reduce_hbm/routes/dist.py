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

from ..calls import FLOATS, Call, result_shape
from ..errors import warn_once
from . import Piece, StackedRoute, averaged

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_WIDER = {torch.int16: torch.int32, torch.uint16: torch.int32, torch.uint32: torch.int64}
_MOVABLE = (*FLOATS, torch.int32, torch.int64)
_SIGN = -(2**63)

# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def private_gloo(store: dist.Store, rank: int, size: int, timeout: float) -> ProcessGroup:
    """A gloo group that only its members make, unknown to torch's registry."""
    group = ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
    group._set_default_backend(ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, gloo)
    return group


class DistRoute(StackedRoute):
    name = "dist"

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
            dist.all_reduce(result.view(-1), _OPS[op], self.group)
            return result[0]

        if out is not None and call.op == "sum" and x.dtype in FLOATS:
            dist.all_reduce(out.copy_(x).view(-1), group=self.group)
            return out
        return _reduced(x.view(1, -1), call.op, self.size, reduce).view(x.shape)

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        def reduce(rows: Tensor, op: str) -> Tensor:
            result = rows.new_empty(rows.shape[1:])
            reduce_scatter_single(result.view(-1), rows.view(-1), _OPS[op], self.group)
            return result

        rows = stacked.view(self.size, -1)
        return _reduced(rows, call.op, self.size, reduce).view(stacked.shape[1:])

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        stacked = x.new_empty((self.size, *x.shape))
        all_gather_single(_movable(stacked), _movable(x), self.group)
        return stacked

    def all_to_all(self, call: Call, stacked: Tensor) -> Tensor:
        result = torch.empty_like(stacked)
        dist.all_to_all_single(_movable(result), _movable(stacked), group=self.group)
        return result

    def broadcast(self, call: Call, x: Tensor) -> Tensor:
        result = x.clone() if self.rank == call.root else torch.empty_like(x)
        self._start_broadcast(result, call.root).wait()
        return result

    def exchange(self, x: Tensor, out: Tensor, sends: list[int], receives: list[int]) -> None:
        width = x.element_size()
        sent, received = ([count * width for count in counts] for counts in (sends, receives))
        dist.all_to_all_single(_bytes(out), _bytes(x), received, sent, self.group)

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
            work = reduce_scatter_single(total.view(-1), stacked, group=self.group, async_op=True)
            started.append((work, total, out))
        for work, total, out in started:
            work.wait()
            out.copy_(total / self.size if op == "avg" else total)

    def _start_broadcast(self, buffer: Tensor, root: int) -> Any:
        return dist.broadcast(_movable(buffer), group=self.group, group_src=root, async_op=True)


def _bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _movable(x: Tensor) -> Tensor:
    return x.view(-1) if x.dtype in _MOVABLE else _bytes(x)


def _reduced(rows: Tensor, op: str, size: int, reduce: Callable[[Tensor, str], Tensor]) -> Tensor:
    """Apply `reduce`, which maps [blocks, n, ...] to [n, ...], in a form every backend gets right."""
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
