"""Each differentiable collective: its forward, next to its backward.

A result is either *replicated*, where all ranks go on alike and each already holds the whole
gradient, or *sharded*, where each goes on differently and the gradients must be summed.
"""

from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ._torch.calls import are_transforms_active, editable
from ._torch.compiler import break_graph, constant_when_compiled, opaque
from .core.binding import bind, run_bound
from .core.checks import check_gradient_rule, checked
from .core.compile import run
from .core.group import Members, Ranks, constant
from .core.replay import replay
from .routes.base import Call

Grads = tuple[Tensor | None, ...]
Done = tuple[Tensor, ...]  # A result, in a tuple, where autograd does not take it for an input.


class Context(Protocol):
    """What a forward leaves in autograd's context for its backward."""

    members: Members
    call: Call


class NkiAllReduce(Function):
    """`NkiAllReduce.apply(x, ranks=None, lnc=None, retile=False)`: a sum over the group.

    The backward is the identity, as befits the output of a row-parallel matmul. Despite its name
    it runs on every route. `x`, `ranks`, `lnc` and `retile` are as for `all_reduce`.
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, ranks: Ranks = None, lnc: int | None = None, retile: bool = False
    ) -> Tensor:
        bound = bind(x, request := ("all_reduce", ranks, lnc, "sum", retile))
        ctx.members, ctx.call = bound.members, bound.call
        if bound.run is not None:
            return editable(bound.run(x.detach()) if bound.learns else run_bound(bound, request, x))
        if are_transforms_active():  # Only under Dynamo, which skips `apply`.
            return through("AllReduce", x, bound.members, bound.call)
        return run(x, bound.members, bound.call)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("CopyToGroup", "all_reduce", ctx, grad)

    @classmethod
    def apply(
        cls, x: Tensor, ranks: Ranks = None, lnc: int | None = None, retile: bool = False
    ) -> Tensor:
        request = "all_reduce", ranks, lnc, "sum", retile
        if are_transforms_active():
            return AllReduce.apply(x, *checked(x, *request))
        if cls is NkiAllReduce and not is_dynamo_compiling():  # Skip autograd if it has no work.
            if (y := replay(request, x)) is not None:
                return y
            if not getattr(x, "requires_grad", True) and (bound := bind(x, request)).direct:
                return bound.run(x)
        return super().apply(x, ranks, lnc, retile)


class Pair(Function):
    """Runs `call` forward, unless its result is given in `done`. Subclasses add the backward."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, members: Members, call: Call, done: Done = ()) -> Tensor:
        ctx.members, ctx.call = members, call
        return editable(done[0] if done else run(x, members, call))

    @classmethod
    def apply(cls, x: Tensor, members: Members, call: Call, done: Done = ()) -> Tensor:
        if are_transforms_active():
            return _Transformed.apply(x, members, call, cls)
        return super().apply(x, members, call, done)


class AllReduce(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("CopyToGroup", "all_reduce", ctx, grad)


class CopyToGroup(Pair):
    @staticmethod
    def forward(ctx: Context, x: Tensor, members: Members, call: Call, _: Done = ()) -> Tensor:
        ctx.members, ctx.call = members, call
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("AllReduce", "all_reduce", ctx, grad)


class AllGather(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("ReduceScatter", "reduce_scatter", ctx, grad)


class ReduceScatter(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("AllGather", "all_gather", ctx, grad)


class GatherFromGroup(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("OwnSlice", "all_gather", ctx, grad)


class OwnSlice(Pair):
    @staticmethod
    def forward(ctx: Context, x: Tensor, members: Members, call: Call, _: Done = ()) -> Tensor:
        ctx.members, ctx.call = members, call
        length = x.shape[call.dim] // len(members.ranks)
        return editable(x.narrow(call.dim, members.rank * length, length).clone())

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("GatherFromGroup", "all_gather", ctx, grad)


class AllToAll(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Grads:
        return _then("AllToAll", "all_to_all", ctx, grad)


class Broadcast(Pair):
    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> None:
        check_gradient_rule(ctx.call)


def _then(pair: str, collective: str, ctx: Context, grad: Tensor) -> Grads:
    """The backward of `ctx.call`, as another pair's forward, so that it has a backward too."""
    members, call = ctx.members, ctx.call
    check_gradient_rule(call)  # Under vmap, the forward could not tell that it would come to this.
    grad = grad / len(members.ranks) if call.op == "avg" else grad
    call = Call(collective, "sum", call.dim, call.root, call.retile, None, call.partition)
    return through(pair, grad, members, call), None, None, None


class _Transformed(Function):
    """A pair in the form that torch.func needs, which costs too much to use for every call."""

    @staticmethod
    @opaque
    def forward(x: Tensor, members: Members, call: Call, pair: type[Pair]) -> Tensor:
        return pair.forward(SimpleNamespace(), x, members, call)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.members, ctx.call, ctx.pair = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return ctx.pair.backward(ctx, grad)

    @staticmethod
    @opaque
    def vmap(
        _: object, dims: tuple[int, ...], x: Tensor, members: Members, call: Call, pair: type[Pair]
    ) -> tuple[Tensor, int]:
        """With the batch last, the call's own dimension stays where it is."""
        x = x.movedim(dims[0], -1)
        y = pair.apply(x[None] if x.ndim == 1 and "gather" in call.collective else x, members, call)
        return y, y.ndim - 1


PAIRS = {pair.__name__: pair for pair in Pair.__subclasses__()}  # A graph can hold only a name.


def through(pair: str, x: Tensor, members: Members, call: Call) -> Tensor:
    """Apply a pair. Under torch.func, Dynamo would trace the forward and lose the backward."""
    if not (is_dynamo_compiling() and are_transforms_active()):
        return PAIRS[pair].apply(x, members, call)
    if x.device.type == "neuron":  # Nothing there could keep a result that one rank does not use.
        break_graph("Neuron cannot compile a collective under torch.func; drop fullgraph=True")
        return torch.compiler.disable(PAIRS[pair].apply)(x, members, call)
    _allow_in_graphs()
    return _apply_by_name(pair, x, constant(tuple(members)), constant(tuple(call)))


def _apply_by_name(pair: str, x: Tensor, members: tuple, call: tuple) -> Tensor:
    return PAIRS[pair].apply(x, Members(*members), Call(*call))


@constant_when_compiled
def _allow_in_graphs() -> bool:
    """As a decorator, allow_in_graph would import Dynamo for every user."""
    return bool(torch.compiler.allow_in_graph(_apply_by_name))
