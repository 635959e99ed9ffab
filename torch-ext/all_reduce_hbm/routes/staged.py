"""The route for CPU ranks on several hosts: shared memory inside each, gloo between them.

Each host's first rank is its *leader*. Only leaders use the network, so a host's data crosses it
once, however many ranks the host has.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..calls import Call
from ..errors import MismatchError, name_ranks
from ..groups import Members
from . import Route, StackedRoute, StreamingRoute, averaged

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


class StagedRoute(StackedRoute):
    def __init__(
        self,
        members: Members,
        hosts: list[list[int]],
        inside: Route,
        between: StreamingRoute | None,
    ) -> None:
        """`hosts` lists each host's ranks. `between` joins the leaders, and is None elsewhere."""
        self._hosts, self._inside, self._between = hosts, inside, between
        self._host = next(host for host in hosts if members.rank in host)
        self._place = self._host.index(members.rank)
        self._by_host = [rank for host in hosts for rank in host]
        self._ranks, self.size = members.ranks, members.size

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._between:
            self._compare(self._between, call, x)
        return super().run(call, x, out)

    def _compare(self, between: Route, call: Call, x: Tensor) -> None:
        """Each host has compared its own ranks' calls. The leaders compare the hosts'."""
        rows = math.prod(x.shape[: call.dim])
        ours = f"{call.collective}({x.numel()} x {x.dtype}, in {rows} rows, op={call.op})"
        text = torch.frombuffer(bytearray(ours.ljust(128).encode()), dtype=torch.uint8)
        texts = between.run(Call("all_gather"), text[None])
        if (texts != text).any():
            message = f"the hosts of group {list(self._ranks)} made different calls:"
            for host, row in zip(self._hosts, texts.tolist(), strict=True):
                ranks = name_ranks(self._ranks[rank] for rank in host)
                message += f"\n  {ranks}: {bytes(row).decode(errors='replace').rstrip()}"
            raise MismatchError(message)

    def all_reduce(self, call: Call, x: Tensor, out: Tensor | None) -> Tensor:
        if call.op == "avg":
            summing = call._replace(op="sum")
            return averaged(x, self.size, lambda wide: self.all_reduce(summing, wide, None))
        total = self._inside.run(call, x, out)
        result = self._between.run(call, total, total) if self._between else total
        return self._inside.run(Call("broadcast"), result, total)

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        count = x.numel()
        ours = self._inside.run(Call("all_gather"), x.view(-1))
        stacked = x.new_empty((self.size, *x.shape))
        if self._between and count:
            sends = [ours.numel()] * len(self._hosts)
            receives = [len(host) * count for host in self._hosts]
            self._between.exchange(ours.repeat(len(sends)), stacked.view(-1), sends, receives)
        self._inside.run(Call("broadcast"), stacked, stacked)
        return _picked(stacked, sorted(range(self.size), key=self._by_host.__getitem__))

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        if call.op == "avg":
            summing = call._replace(op="sum")
            return averaged(stacked, self.size, lambda wide: self.reduce_scatter(summing, wide))
        total = self._inside.run(Call("all_reduce", call.op), _picked(stacked, self._by_host))
        ours = stacked.new_empty((len(self._host), *stacked.shape[1:]))
        if self._between and ours.numel():
            sends = [len(host) * stacked[0].numel() for host in self._hosts]
            parts = ours.new_empty((len(sends), *ours.shape))
            receives = [ours.numel()] * len(sends)
            self._between.exchange(total.view(-1), parts.view(-1), sends, receives)
            ours = _combined(parts, call.op)
        return self._inside.run(Call("broadcast"), ours, ours)[self._place].clone()


def _picked(stacked: Tensor, order: list[int]) -> Tensor:
    if order == sorted(order):
        return stacked
    return torch.stack([stacked[index] for index in order])


def _combined(parts: Tensor, op: str) -> Tensor:
    dtype = parts.dtype
    if dtype.is_complex:
        return torch.view_as_complex(torch.view_as_real(parts).sum(0))
    reduce: Any = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[op]
    if dtype.is_floating_point:
        return reduce(parts, 0)
    flip = -(2**63) if dtype == torch.uint64 and op != "sum" else 0  # Keeps the order in int64.
    return (reduce(parts.to(torch.int64) ^ flip, 0) ^ flip).to(dtype)
