"""The `dist` route in a form that a device's own compiler can trace: functional collectives."""

import torch
from torch import Tensor

from ..calls import Call, result_shape
from . import StackedRoute, averaged

_ops = torch.ops._c10d_functional


class FunctionalRoute(StackedRoute):
    def __init__(self, size: int, group_name: str) -> None:
        self.size, self.group_name = size, group_name

    def run(self, call: Call, x: Tensor, out: Tensor | None = None) -> Tensor:
        if x.numel() == 0:
            return x.new_empty(result_shape(call, x.shape, self.size))
        if call.op == "avg":
            return averaged(x, self.size, lambda wide: self.run(call._replace(op="sum"), wide))
        return StackedRoute.run(self, call, x)

    def all_reduce(self, call: Call, x: Tensor, out: Tensor | None) -> Tensor:
        return _ops.wait_tensor(_ops.all_reduce(x, call.op, self.group_name))

    def all_gather(self, call: Call, x: Tensor) -> Tensor:
        return _ops.wait_tensor(_ops.all_gather_into_tensor(x[None], self.size, self.group_name))

    def reduce_scatter(self, call: Call, stacked: Tensor) -> Tensor:
        started = _ops.reduce_scatter_tensor(stacked, call.op, self.size, self.group_name)
        return _ops.wait_tensor(started)[0]

    def all_to_all(self, call: Call, stacked: Tensor) -> Tensor:
        ones = [1] * self.size
        return _ops.wait_tensor(_ops.all_to_all_single(stacked, ones, ones, self.group_name))

    def broadcast(self, call: Call, x: Tensor) -> Tensor:
        return _ops.wait_tensor(_ops.broadcast(x, call.root, self.group_name))
