"""Checks a call's arguments, before anything is sent."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._torch.calls import are_transforms_active, in_dual_level, is_functionalized
from ..routes.base import OPS, REDUCING, SCATTERING, Call, can_reduce
from .group import Members, Ranks, members_of

Request = tuple[Any, ...]  # A call's arguments but its tensors, as for `checked`.


def checked(
    x: Tensor,
    collective: str,
    ranks: Ranks,
    lnc: int | None = None,
    op: str = "sum",
    retile: bool = False,
    dim: int = 0,
    src: int | None = None,
) -> tuple[Members, Call]:
    check_tensor("x", x)
    members = members_of(ranks)
    if lnc is not None and (not _is_integer(lnc) or lnc not in (1, 2)):
        raise ValueError(f"lnc must be 1, 2 or None (to detect it), not {lnc!r}")
    if collective in REDUCING:
        check_op(op, x.dtype)
    root = _checked_root(src, members) if collective == "broadcast" else 0
    if collective == "all_gather":
        dim = checked_dim("dim", dim, x.shape or (1,))
    elif collective in SCATTERING:
        dim = checked_dim("dim", dim, x.shape)
        check_divisible(collective, x.shape, dim, members.size)
    return members, Call(collective, op, dim, root, bool(retile), lnc, members.partition)


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether one may. Under vmap or grad, `requires_grad` says nothing of the levels outside."""
    for x in tensors:
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return are_transforms_active() and torch.is_grad_enabled()


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
    # Dynamo takes no other layout, and forbids the question in a backward.
    if x.is_nested or x.is_quantized or (not is_dynamo_compiling() and x.layout != torch.strided):
        kind = "nested" if x.is_nested else "quantized" if x.is_quantized else x.layout
        raise TypeError(f"{name} is a {kind} tensor; collectives take dense tensors only")
    if hasattr(x, "placements"):
        raise TypeError(f"{name} is a DTensor; pass {name}.to_local(), or use its redistribute()")
    if in_dual_level() and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but collectives have no forward-mode AD")
    if not torch.compiler.is_compiling() and are_transforms_active() and is_functionalized(x):
        raise TypeError(f"{name} has no memory of its own under functionalize; use torch.compile")


def check_op(op: str, dtype: torch.dtype, allowed: tuple[str, ...] = OPS) -> None:
    if not isinstance(op, str) or op not in allowed:
        raise ValueError(f"op must be one of {', '.join(map(repr, allowed))}, not {op!r}")
    if not can_reduce(dtype, op):
        raise ValueError(f"op={op!r} is not defined for {dtype}; convert the tensor first")


def has_gradient_rule(call: Call) -> bool:
    return call.collective != "broadcast" and call.op in ("sum", "avg")


def check_gradient_rule(call: Call) -> None:
    """For a call on a tensor that requires grad."""
    if not has_gradient_rule(call):
        what = call.collective if call.op == "sum" else f"op={call.op!r}"
        raise RuntimeError(
            f"{what} has no gradient rule, and x requires grad; pass x.detach(), or call it under "
            "torch.no_grad()"
        )


def checked_dim(name: str, dim: int, shape: tuple[int, ...]) -> int:
    """Return `dim`, counted from the front."""
    ndim = len(shape)
    if not _is_integer(dim) or not -ndim <= dim < ndim:
        raise ValueError(f"{name}={dim!r} is not a dimension of a tensor of shape {list(shape)}")
    return operator.index(dim) % ndim


def check_divisible(collective: str, shape: tuple[int, ...], dim: int, size: int) -> None:
    if shape[dim] % size != 0:
        raise ValueError(
            f"{collective} splits dimension {dim} of shape {list(shape)} over {size} ranks, but "
            f"{size} does not divide {shape[dim]}"
        )


def _is_integer(value: object) -> bool:
    return isinstance(value, int) != isinstance(value, bool) or (
        not isinstance(value, int) and hasattr(value, "__index__")
    )


def _checked_root(src: Any, members: Members) -> int:
    if not _is_integer(src) or src not in members.ranks:
        raise ValueError(
            f"src={src!r} is not one of the group's global ranks {list(members.ranks)}"
        )
    return members.ranks.index(operator.index(src))
