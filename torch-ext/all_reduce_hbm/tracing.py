"""The collectives under torch.compile and other tracers. Loaded by the first trace.

A collective is one opaque operator with an ordered effect, so no pass can drop or reorder it. The
Neuron compiler cannot run such an operator, so there the route itself is traced.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import assume_constant_result

from . import groups
from .calls import Call, result_shape
from .dispatch import run_now
from .groups import Members, Ranks
from .registry import communicator_of
from .routes import nki
from .routes.functional import FunctionalRoute

NAMESPACE = __package__  # A pip copy and a Hub copy each have their own operators.


def ordered_op(function: Callable[..., Any]) -> Any:
    """Register `function` as an operator that graphs must run, and run in program order."""
    op = torch.library.custom_op(f"{NAMESPACE}::{function.__name__}", function, mutates_args=())
    op.register_effect(torch.library.EffectType.ORDERED)
    return op


@ordered_op
def collective(
    x: Tensor, ranks: Sequence[int], rank: int, group: str, name: str, op: str, dim: int, root: int
) -> Tensor:
    return run_now(x, Members(tuple(ranks), rank, group), Call(name, op, dim, root))


@collective.register_fake
def _(
    x: Tensor, ranks: Sequence[int], rank: int, group: str, name: str, op: str, dim: int, root: int
) -> Tensor:
    return x.new_empty(result_shape(Call(name, op, dim, root), x.shape, len(ranks)))


def run(x: Tensor, members: Members, call: Call) -> Tensor:
    if x.device.type != "neuron":
        return collective(x, *members[:3], *call[:4])
    if not torch.compiler.is_compiling() and not isinstance(x, torch._subclasses.FakeTensor):
        return run_now(x, members, call)
    x = x.contiguous()
    if members.size == 1:
        return x.clone()
    shape = tuple([operator.index(length) for length in x.shape])
    lnc, partition, group_name = _neuron_route(tuple(members), tuple(call), shape, x.dtype)
    if lnc:
        return nki.NkiRoute(members.size, lnc).run(Call(*call[:-1], _constant(partition)), x)
    return FunctionalRoute(members.size, group_name).run(call, x)


def members_of(ranks: Ranks) -> Members:
    return Members(*_members_of(_constant(ranks)))


def _constant(ranks: Any) -> Any:
    """Dynamic shapes make symbols of integers. A rank must be a constant, with a guard on it."""
    if isinstance(ranks, (list, tuple, range)):
        return tuple([_constant(item) for item in ranks])
    return operator.index(ranks) if isinstance(ranks, int) else ranks


@assume_constant_result
def _members_of(ranks: Ranks) -> tuple[Any, ...]:
    return tuple(groups.members_of(ranks))


@assume_constant_result
def check_lnc(lnc: int) -> None:
    nki.check_lnc(lnc)


@assume_constant_result
def _neuron_route(
    members: tuple[Any, ...], fields: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> tuple[int, groups.Partition, str]:
    """The LNC and partition for the kernel, or else a process group's name."""
    communicator, device = communicator_of(Members(*members)), torch.device("neuron")
    call = communicator.with_partition(Call(*fields))
    if communicator.explain(call, shape, dtype, device).route == "nki" and nki.traceable():
        nki.launcher(call.collective)
        return communicator.agreement.neuron.lnc, call.partition, ""
    return 0, (), communicator.process_group(device).group_name
