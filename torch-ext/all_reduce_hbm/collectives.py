"""The public collectives: check the arguments, then run the call, with autograd if it needs that.

`ranks` is None for the world, a list of global ranks, a partition such as [[0, 1], [2, 3]], a
ProcessGroup or a 1-D DeviceMesh. All members call, in the same order, and nobody else does. `lnc`
is Trainium's logical NeuronCore count, detected when None. N is the number of ranks in the group.
"""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import autograd
from .calls import COLLECTIVES, Call
from .checks import check_no_grad, check_tensor, checked, checked_members, needs_grad
from .dispatch import run
from .groups import Ranks
from .registry import communicator_of
from .replay import replay
from .routing import Explanation
from .tensors import check_out


def all_reduce(
    x: Tensor,
    ranks: Ranks = None,
    lnc: int | None = None,
    *,
    op: str = "sum",
    out: Tensor | None = None,
    retile: bool = False,
) -> Tensor:
    """Return op(x on rank 0, ..., x on rank N - 1), elementwise, for op in sum, avg, max, min.

    The result is a new tensor unless `out` is given; `out=x` works in place. The backward of sum
    is the identity, and that of avg divides by N. On Trainium, `retile=True` sends any multiple
    of 128 elements to the kernel, whatever its row count, at one compile for each size.
    """
    options = "all_reduce", ranks, lnc, op, retile
    if not is_dynamo_compiling() and (y := replay(options, x, out)) is not None:
        return y
    members, call = checked("all_reduce", x, ranks, lnc, op=op, retile=retile)
    if out is not None:
        check_tensor("out", out)
        check_out(out, x)
    if not needs_grad(x, out):
        return run(x, members, call, out, options)
    if op in ("max", "min"):
        check_no_grad(x, f"op={op!r}")
    y = autograd.AllReduce.apply(x, members, call)
    return y if out is None else out.copy_(y)


def copy_to_group(x: Tensor, ranks: Ranks = None) -> Tensor:
    """Return `x`, and in the backward sum its gradient over the group.

    Put it before a column-parallel matmul, where each rank uses the same `x` differently.
    """
    check_tensor("x", x)
    members = checked_members(ranks)
    if not needs_grad(x):
        return x
    return autograd.CopyToGroup.apply(x, members, Call("all_reduce", partition=members.partition))


def all_gather(x: Tensor, ranks: Ranks = None, lnc: int | None = None, *, dim: int = 0) -> Tensor:
    """Return cat([x on rank 0, ..., x on rank N - 1], dim). A 0-dim `x` counts as one element.

    The backward is `reduce_scatter`: use it where each rank goes on differently.
    """
    return _gather(autograd.AllGather, x, ranks, lnc, dim)


def gather_from_group(x: Tensor, ranks: Ranks = None, *, dim: int = -1) -> Tensor:
    """Like `all_gather`, but the backward keeps this rank's own slice of the gradient.

    Use it where all ranks go on alike, as after the output head.
    """
    return _gather(autograd.GatherFromGroup, x, ranks, None, dim)


def reduce_scatter(
    x: Tensor, ranks: Ranks = None, lnc: int | None = None, *, dim: int = 0, op: str = "sum"
) -> Tensor:
    """Return all_reduce(x, op=op).chunk(N, dim)[this rank]. The backward is `all_gather`."""
    options = "reduce_scatter", ranks, lnc, dim, op
    if not is_dynamo_compiling() and (y := replay(options, x)) is not None:
        return y
    members, call = checked("reduce_scatter", x, ranks, lnc, op=op, dim=dim)
    if not needs_grad(x):
        return run(x, members, call, None, options)
    if op in ("max", "min"):
        check_no_grad(x, f"op={op!r}")
    return autograd.ReduceScatter.apply(x, members, call)


def all_to_all(x: Tensor, ranks: Ranks = None, lnc: int | None = None) -> Tensor:
    """Return cat([x.chunk(N)[this rank] on each rank]). It is its own backward."""
    options = "all_to_all", ranks, lnc
    if not is_dynamo_compiling() and (y := replay(options, x)) is not None:
        return y
    members, call = checked("all_to_all", x, ranks, lnc)
    if not needs_grad(x):
        return run(x, members, call, None, options)
    return autograd.AllToAll.apply(x, members, call)


def broadcast(x: Tensor, src: int, ranks: Ranks = None) -> Tensor:
    """Return a copy of the `x` of global rank `src`. The others' `x` gives the shape and dtype."""
    options = "broadcast", ranks, src
    if not is_dynamo_compiling() and (y := replay(options, x)) is not None:
        return y
    members, call = checked("broadcast", x, ranks, src=src)
    check_no_grad(x, "broadcast")
    return run(x, members, call, None, options)


def explain(
    x: Tensor, ranks: Ranks = None, *, collective: str = "all_reduce", **options: Any
) -> Explanation:
    """Return the `.route` that `collective(x, ranks, **options)` takes, and the `.reason`.

    No tensor is sent, but all members must call it, since it may be the group's first use.
    """
    if collective not in _OPTIONS:
        raise ValueError(f"collective must be one of {', '.join(_OPTIONS)}, not {collective!r}")
    if unknown := sorted(set(options) - set(_OPTIONS[collective])):
        raise TypeError(f"{collective} has no option {unknown[0]!r}")
    options.pop("out", None)
    if collective not in COLLECTIVES:
        collective, options = "all_gather", {"dim": -1, **options}
    if collective == "broadcast" and "src" not in options:
        options["src"] = checked_members(ranks).ranks[0]
    members, call = checked(collective, x, ranks, **options)
    return communicator_of(members).explain(call, x.shape or (1,), x.dtype, x.device)


_OPTIONS = {
    "all_reduce": ("lnc", "op", "out", "retile"),
    "all_gather": ("lnc", "dim"),
    "gather_from_group": ("dim",),
    "reduce_scatter": ("lnc", "dim", "op"),
    "all_to_all": ("lnc",),
    "broadcast": ("src",),
}


def _gather(pair: Any, x: Tensor, ranks: Ranks, lnc: int | None, dim: int) -> Tensor:
    options = "all_gather", ranks, lnc, dim
    if not is_dynamo_compiling() and (y := replay(options, x)) is not None:
        return y
    members, call = checked("all_gather", x, ranks, lnc, dim=dim)
    if x.ndim == 0:
        x = x[None]
    if not needs_grad(x):
        return run(x, members, call, None, options)
    return pair.apply(x, members, call)
