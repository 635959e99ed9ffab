"""Each differentiable collective: its forward, next to its backward.

A result is either *replicated*, where all ranks go on alike and each already holds the whole
gradient, or *sharded*, where each goes on differently and the gradients must be summed.
"""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from .calls import Call
from .checks import checked
from .dispatch import run
from .groups import Members, Ranks


class NkiAllReduce(Function):
    """`NkiAllReduce.apply(x, ranks=None, lnc=None, retile=False)`: a sum over the group.

    The backward is the identity, as befits the output of a row-parallel matmul. Despite its name
    it runs on every route.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ranks: Ranks = None, lnc: int | None = None, retile: bool = False
    ) -> Tensor:
        ctx.members, ctx.call = checked("all_reduce", x, ranks, lnc, retile=retile)
        return run(x, ctx.members, ctx.call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return CopyToGroup.apply(grad, ctx.members, ctx.call), None, None, None


class _Collective(Function):
    """Runs `call` forward. Subclasses add the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        return run(x, members, call)


class AllReduce(_Collective):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad / ctx.members.size if ctx.call.op == "avg" else grad
        return CopyToGroup.apply(grad, ctx.members, _as("all_reduce", ctx.call)), None, None


class CopyToGroup(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllReduce.apply(grad, ctx.members, ctx.call), None, None


class AllGather(_Collective):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ReduceScatter.apply(grad, ctx.members, _as("reduce_scatter", ctx.call)), None, None


class ReduceScatter(_Collective):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad / ctx.members.size if ctx.call.op == "avg" else grad
        return AllGather.apply(grad, ctx.members, _as("all_gather", ctx.call)), None, None


class GatherFromGroup(_Collective):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return OwnSlice.apply(grad, ctx.members, ctx.call), None, None


class OwnSlice(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        length = x.shape[call.dim] // members.size
        return x.narrow(call.dim, members.rank * length, length).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return GatherFromGroup.apply(grad, ctx.members, ctx.call), None, None


class AllToAll(_Collective):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return AllToAll.apply(grad, ctx.members, ctx.call), None, None


def _as(collective: str, call: Call) -> Call:
    return Call(collective, "sum", call.dim, 0, call.retile, call.partition)
