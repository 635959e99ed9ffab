"""The public collectives: look the call's signature up, and run what is bound to it.

All members of the group make each call, in the same order, and nobody else does. N is the number of
ranks in the group. The result is a new tensor, or `out` if that is given.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from . import autograd
from ._torch.calls import are_transforms_active
from .core import compile, replay
from .core.binding import bind, run_bound
from .core.checks import Request, check_gradient_rule, check_tensor, checked, needs_grad
from .core.communicator import counts
from .core.group import Ranks, members_of
from .core.registry import communicator_of
from .core.replay import replay as replayed
from .core.tensors import check_out, plain, writable
from .routes.base import COLLECTIVES, Call, result_shape


def all_reduce(
    x: Tensor,
    ranks: Ranks = None,
    lnc: int | None = None,
    *,
    op: str = "sum",
    out: Tensor | None = None,
    retile: bool = False,
) -> Tensor:
    """Return op(x on rank 0, ..., x on rank N - 1), elementwise.

    The backward of "sum" is the identity, and that of "avg" divides by N.

    Args:
        x: This rank's tensor, of the same shape and dtype on all ranks.
        ranks: The group: None for the world, a list of global ranks, a partition such as
            [[0, 1], [2, 3]], a ProcessGroup or a 1-D DeviceMesh.
        lnc: Trainium's logical NeuronCore count, 1 or 2. None detects it.
        op: "sum", "avg", "max" or "min".
        out: A tensor of the result's shape and dtype, to write it to. `out=x` works in place.
        retile: On Trainium, send the tensor to the kernel whatever its number of rows. Each size
            then compiles once.
    """
    request = "all_reduce", ranks, lnc, op, retile
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("AllReduce", request, x, out)


def copy_to_group(x: Tensor, ranks: Ranks = None, *, retile: bool = False) -> Tensor:
    """Return `x`, and in the backward sum its gradient over the group.

    Put it before a column-parallel matmul, where each rank uses the same `x` differently.

    Args:
        x: A tensor that is equal on all ranks.
        ranks: The group, as for `all_reduce`.
        retile: As for `all_reduce`, for the sum in the backward.
    """
    check_tensor("x", x)
    members = members_of(ranks)
    call = Call("all_reduce", retile=bool(retile), partition=members.partition)
    return autograd.through("CopyToGroup", x, members, call) if needs_grad(x) else x


def all_gather(
    x: Tensor,
    ranks: Ranks = None,
    lnc: int | None = None,
    *,
    dim: int = 0,
    out: Tensor | None = None,
    retile: bool = False,
) -> Tensor:
    """Return cat([x on rank 0, ..., x on rank N - 1], dim). A 0-dim `x` counts as one element.

    The backward is `reduce_scatter`: use it where each rank goes on differently.

    Args:
        x: This rank's tensor, of the same shape and dtype on all ranks.
        ranks: The group, as for `all_reduce`.
        lnc: As for `all_reduce`.
        dim: The dimension along which the tensors are joined.
        out: A tensor of the result's shape and dtype, to write it to.
        retile: As for `all_reduce`.
    """
    request = "all_gather", ranks, lnc, "sum", retile, dim
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("AllGather", request, x, out)


def gather_from_group(
    x: Tensor,
    ranks: Ranks = None,
    *,
    dim: int = -1,
    out: Tensor | None = None,
    retile: bool = False,
) -> Tensor:
    """Like `all_gather`, but the backward keeps this rank's own slice of the gradient.

    Use it where all ranks go on alike, as after the output head.

    Args:
        x: This rank's tensor, of the same shape and dtype on all ranks.
        ranks: The group, as for `all_reduce`.
        dim: The dimension along which the tensors are joined.
        out: A tensor of the result's shape and dtype, to write it to.
        retile: As for `all_reduce`.
    """
    request = "all_gather", ranks, None, "sum", retile, dim
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("GatherFromGroup", request, x, out)


def reduce_scatter(
    x: Tensor,
    ranks: Ranks = None,
    lnc: int | None = None,
    *,
    dim: int = 0,
    op: str = "sum",
    out: Tensor | None = None,
) -> Tensor:
    """Return all_reduce(x, op=op).chunk(N, dim)[this rank]. The backward is `all_gather`.

    Args:
        x: This rank's tensor, of the same shape and dtype on all ranks.
        ranks: The group, as for `all_reduce`.
        lnc: As for `all_reduce`.
        dim: The dimension that is divided. N must divide its size.
        op: "sum", "avg", "max" or "min".
        out: A tensor of the result's shape and dtype, to write it to.
    """
    request = "reduce_scatter", ranks, lnc, op, False, dim
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("ReduceScatter", request, x, out)


def all_to_all(
    x: Tensor, ranks: Ranks = None, lnc: int | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Return cat([x.chunk(N)[this rank] on each rank]). It is its own backward.

    Args:
        x: This rank's tensor. N must divide the size of its first dimension.
        ranks: The group, as for `all_reduce`.
        lnc: As for `all_reduce`.
        out: A tensor of the result's shape and dtype, to write it to.
    """
    request = "all_to_all", ranks, lnc
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("AllToAll", request, x, out)


def broadcast(x: Tensor, src: int, ranks: Ranks = None, *, out: Tensor | None = None) -> Tensor:
    """Return a copy of the `x` of global rank `src`.

    Args:
        x: On the other ranks, it gives only the shape and dtype.
        src: The global rank that sends.
        ranks: The group, as for `all_reduce`.
        out: A tensor of the result's shape and dtype, to write it to.
    """
    request = "broadcast", ranks, None, "sum", False, 0, src
    if not is_dynamo_compiling() and (y := replayed(request, x, out)) is not None:
        return y
    return _collective("Broadcast", request, x, out)


def _collective(pair: str, request: Request, x: Tensor, out: Tensor | None) -> Tensor:
    bound = bind(x, request)
    if bound.direct and out is None:
        return bound.run(x)
    members, call, run = bound.members, bound.call, bound.run
    if bound.learns and out is None:  # The device works while autograd makes its records.
        return autograd.PAIRS[pair].apply(x, members, call, (run(x.detach()),))
    if out is not None:
        check_tensor("out", out)
        check_out(out, x, result_shape(call, x.shape, members.size))
    differentiated = needs_grad(x, out)
    if differentiated and x.requires_grad:
        check_gradient_rule(call)
    if run is None and (differentiated or are_transforms_active()):
        y = autograd.through(pair, x, members, call)
    elif run is None:
        y = compile.run(x, members, call)
    elif differentiated:
        y = autograd.PAIRS[pair].apply(x, members, call, (run_bound(bound, request, x),))
    elif out is None or not writable(out):
        y = run_bound(bound, request, x)
    else:
        target = out.data
        run(target if x is out and not x.is_cpu else plain(x), target)
        increment_version(out)
        if x.is_cpu:
            replay.remember(request, communicator_of(members), call, x, out, bumps=True)
        return out
    return y if out is None else out.copy_(y)


class Explanation(NamedTuple):
    """A call's route (nki, shm, staged, dist or local), and why it takes that one."""

    route: str
    reason: str


def explain(
    x: Tensor, ranks: Ranks = None, *, collective: str = "all_reduce", **options: Any
) -> Explanation:
    """Return the `.route` that `collective(x, ranks, **options)` takes, and the `.reason`.

    No tensor is sent, but all members must call it, since it may be the group's first use.

    Args:
        x: The tensor that the call would get.
        ranks: The group, as for `all_reduce`.
        collective: The name of a collective, or "all_gather_matmul".
        options: That call's other arguments, by name.
    """
    known = *COLLECTIVES, "gather_from_group", "all_gather_matmul"
    if collective not in known:
        raise ValueError(f"collective must be one of {', '.join(known)}, not {collective!r}")
    fused = collective == "all_gather_matmul"
    names = ("bs", "gather_dim", "return_a") if fused else _options_of(globals()[collective])
    if unknown := sorted(options.keys() - set(names)):
        raise TypeError(f"{collective} has no option {unknown[0]!r}")
    options.pop("out", None)
    if collective == "broadcast":
        options.setdefault("src", members_of(ranks).ranks[0])
    if fused:
        members, call = checked(x, "all_gather", ranks, dim=options.get("gather_dim", 0))
        operands = bool(options.get("return_a", True)), *(b.shape[1] for b in options.get("bs", ()))
        call = call._replace(collective=collective, operands=operands)
    elif collective == "gather_from_group":
        members, call = checked(x, "all_gather", ranks, **{"dim": -1, **options})
    else:
        members, call = checked(x, collective, ranks, **options)
    route, reason, _ = communicator_of(members).choose(call, x.shape, x.dtype, x.device.type)
    return Explanation(route.name, reason)


def stats() -> dict[str, int]:
    """Return how many calls each route has been given in this process."""
    return {**counts, "shm": counts["shm"] + replay.count()}


def _options_of(function: Callable[..., Tensor]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in ("x", "ranks")]
