"""The raw collective, below autograd: run a checked call now, or record it in a traced graph.

In a graph it is one opaque operator with an ordered effect, so no pass can drop or reorder it.
Neuron's compiler cannot run such an operator, so for it the route itself is traced.
"""

import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._torch.calls import FakeTensor, is_tracing
from .._torch.compiler import (
    break_graph,
    constant_when_compiled,
    is_dynamo_in_a_backward,
    is_dynamo_in_a_checkpoint,
    keep_in_its_pass,
    saved_copy,
)
from ..routes.base import Call, LocalRoute, Partition, Shape, result_shape
from ..routes.neuron import route as neuron
from ..routes.neuron import setup, trn2
from ..routes.neuron.backend import HostRoute, compiles
from ..routes.neuron.tracing import FunctionalRoute
from .group import Members, constant
from .registry import communicator_of
from .replay import remember, replay
from .tensors import plain

# A pip copy and a Hub copy each have their own operators.
NAMESPACE = __name__.removesuffix(".core.compile").replace(".", "_")

_neuron = types.SimpleNamespace()


def is_traced(x: Tensor) -> bool:
    """Whether torch is watching the operators that run, or `x` has no data."""
    return is_compiling() or is_tracing() or x.is_meta or isinstance(x, FakeTensor)


def run(x: Tensor, members: Members, call: Call) -> Tensor:
    if is_traced(x):
        if x.device.type != "neuron" or _is_exporting():
            return _in_graph(x, members, call)
        if not compiles(call, x.dtype, len(members.ranks)):
            return _outside_the_graph(x, members, call)
        if is_compiling() or isinstance(x, FakeTensor):
            return _kept(_trace_on_neuron(x.contiguous(), members, call))
    return run_now(x, members, call)


def run_now(x: Tensor, members: Members, call: Call) -> Tensor:
    return communicator_of(members).bind(call, x.shape, x.dtype, x.device.type)(plain(x))


def ordered_op(function: Callable[..., Any]) -> Any:
    """Register `function` as an operator that graphs must run, and run in program order."""
    op = torch.library.custom_op(f"{NAMESPACE}::{function.__name__}", function, mutates_args=())
    try:
        op.register_effect(torch.library.EffectType.ORDERED)
        keep_in_its_pass(op)
    except AttributeError as error:  # Eager calls do not use the operator, and still work.
        op.register_kernel(None, functools.partial(_refuse_to_compile, str(error)))
    return op


def _refuse_to_compile(reason: str, *_: object) -> NoReturn:
    raise RuntimeError(
        f"all_reduce_hbm cannot compile its collectives on torch {torch.__version__} ({reason}); "
        "call them outside torch.compile, or upgrade the package"
    )


def _in_graph(x: Tensor, members: Members, call: Call) -> Tensor:
    group = members.ranks, members.rank, members.name
    return collective(x, *group, call.collective, call.op, call.dim, call.root)


@ordered_op
def collective(
    x: Tensor, ranks: Sequence[int], rank: int, group: str, name: str, op: str, dim: int, root: int
) -> Tensor:
    request: Any = "in a graph", ranks, rank, group, name, op, dim, root
    if (y := replay(request, x)) is None:
        members, call = Members(tuple(ranks), rank, group), Call(name, op, dim, root)
        y = run_now(x, members, call)
        if x.is_cpu:
            remember(request, communicator_of(members), call, x)
    return y


@collective.register_fake
def _(
    x: Tensor, ranks: Sequence[int], rank: int, group: str, name: str, op: str, dim: int, root: int
) -> Tensor:
    return x.new_empty(result_shape(Call(name, op, dim, root), x.shape, len(ranks)))


@constant_when_compiled
def _is_exporting() -> bool:
    """Asked directly, Dynamo 2.10 always says yes."""
    return torch.compiler.is_exporting()


def _outside_the_graph(x: Tensor, members: Members, call: Call) -> Tensor:
    if not is_dynamo_compiling():
        return _in_graph(x, members, call)
    break_graph(
        f"Neuron cannot compile an exact {call.collective} of {x.dtype}; convert the tensor to "
        "int32 or float32, or drop fullgraph=True"
    )
    return torch.compiler.disable(run_now)(x, members, call)


def _kept(y: Tensor) -> Tensor:
    """Return `y`, and make a Neuron graph compute it exactly once, whatever this rank does with it.

    That compiler keeps only what reaches an output, so an element of `y` is added to a buffer. Not
    in a backward, for which the buffer would be saved, and then spoilt by the next layer.
    """
    if not is_dynamo_compiling() or not y.numel() or is_dynamo_in_a_backward():
        return y
    _make_sink()
    _neuron.sink.add_(y.detach().flatten()[0] != 0)
    return saved_copy(y) if is_dynamo_in_a_checkpoint() else y


@constant_when_compiled
def _make_sink() -> bool:
    if not hasattr(_neuron, "sink"):
        with torch.inference_mode(False):
            _neuron.sink = torch.zeros((), dtype=torch.int32).to("neuron")
    return True


def _trace_on_neuron(x: Tensor, members: Members, call: Call) -> Tensor:
    shape = tuple([operator.index(length) for length in x.shape])
    if members.size == 1:
        return LocalRoute().bind(call, shape, x.dtype)(x, None)
    name, lnc, groups = _plan(constant(tuple(members)), constant(tuple(call)), shape, x.dtype)
    if lnc:
        return trn2.bind_kernel(name, call, shape, lnc, constant(groups))(x.detach(), None)
    return FunctionalRoute(name, members.ranks, members.rank).bind(call, shape, x.dtype)(x, None)


@constant_when_compiled
def _plan(
    members: tuple[Any, ...], fields: tuple[Any, ...], shape: Shape, dtype: torch.dtype
) -> tuple[str, int, Partition]:
    """A kernel's name, LNC and partition, or else a process group's name."""
    communicator, call = communicator_of(Members(*members)), Call(*fields)
    route, reason, _ = communicator.choose(call, shape, dtype, "neuron")
    if isinstance(route, neuron.NeuronRoute) and setup.traceable():
        return route.kernel(call, shape, dtype), route.lnc, route.partition(call)
    if isinstance(route, HostRoute):
        raise RuntimeError(
            f"Neuron cannot compile a collective among {route.size} ranks, which do not divide the "
            "world; choose another group, or put the call under torch.compiler.disable"
        )
    neuron.advise(reason)
    return communicator.process_group("neuron").group_name, 0, ()
