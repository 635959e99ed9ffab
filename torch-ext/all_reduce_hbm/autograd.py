"""Each differentiable collective: its forward, next to its backward.

A result is either *replicated*, where all ranks go on alike and each already holds the whole
gradient, or *sharded*, where each goes on differently and the gradients must be summed.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.autograd import Function

from ._torch import are_transforms_active
from .core.binding import bind
from .core.checks import checked
from .core.compile import run
from .core.group import Members, Ranks
from .routes.base import Call

Grads = tuple[Tensor | None, ...]


class NkiAllReduce(Function):
    """`NkiAllReduce.apply(x, ranks=None, lnc=None, retile=False)`: a sum over the group.

    The backward is the identity, as befits the output of a row-parallel matmul. Despite its name
    it runs on every route.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ranks: Ranks = None, lnc: int | None = None, retile: bool = False
    ) -> Tensor:
        bound = bind(x, ("all_reduce", ranks, lnc, "sum", retile))
        ctx.members, ctx.call = bound.members, bound.call
        return run(x, ctx.members, ctx.call)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return CopyToGroup.apply(grad, ctx.members, ctx.call), None, None, None

    @classmethod
    def apply(
        cls, x: Tensor, ranks: Ranks = None, lnc: int | None = None, retile: bool = False
    ) -> Tensor:
        if are_transforms_active():
            return AllReduce.apply(x, *checked(x, "all_reduce", ranks, lnc, "sum", retile))
        return super().apply(x, ranks, lnc, retile)


class Pair(Function):
    """Runs `call` forward. Subclasses add the backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        return run(x, members, call)

    @classmethod
    def apply(cls, x: Tensor, members: Members, call: Call) -> Tensor:
        if are_transforms_active():
            return _Transformed.apply(x, members, call, cls)
        return super().apply(x, members, call)


class AllReduce(Pair):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        grad = grad / len(ctx.members.ranks) if ctx.call.op == "avg" else grad
        return CopyToGroup.apply(grad, ctx.members, _as("all_reduce", ctx.call)), None, None


class CopyToGroup(Pair):
    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return AllReduce.apply(grad, ctx.members, ctx.call), None, None


class AllGather(Pair):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return ReduceScatter.apply(grad, ctx.members, _as("reduce_scatter", ctx.call)), None, None


class ReduceScatter(Pair):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        grad = grad / len(ctx.members.ranks) if ctx.call.op == "avg" else grad
        return AllGather.apply(grad, ctx.members, _as("all_gather", ctx.call)), None, None


class GatherFromGroup(Pair):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return OwnSlice.apply(grad, ctx.members, ctx.call), None, None


class OwnSlice(Pair):
    @staticmethod
    def forward(ctx: Any, x: Tensor, members: Members, call: Call) -> Tensor:
        ctx.members, ctx.call = members, call
        length = x.shape[call.dim] // len(members.ranks)
        return x.narrow(call.dim, members.rank * length, length).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return GatherFromGroup.apply(grad, ctx.members, ctx.call), None, None


class AllToAll(Pair):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return AllToAll.apply(grad, ctx.members, ctx.call), None, None


class _Transformed(Function):
    """A pair in the form that torch.func needs, which costs too much to use for every call."""

    @staticmethod
    def forward(x: Tensor, members: Members, call: Call, pair: Any) -> Tensor:
        return pair.forward(SimpleNamespace(), x, members, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.members, ctx.call, ctx.pair = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return *ctx.pair.backward(ctx, grad), None

    @staticmethod
    def vmap(_: Any, dims: Any, x: Tensor, members: Members, call: Call, pair: Any) -> Any:
        """With the batch last, the call's own dimension stays where it is."""
        x = x.movedim(dims[0], -1)
        y = pair.apply(x[None] if x.ndim == 1 and "gather" in call.collective else x, members, call)
        return y, y.ndim - 1


def _as(collective: str, call: Call) -> Call:
    return Call(collective, "sum", call.dim, 0, call.retile, None, call.partition)
