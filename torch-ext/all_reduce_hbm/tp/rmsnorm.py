"""All-reduce, residual add and RMSNorm as one operation."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ..autograd import CopyToGroup
from ..calls import Call
from ..checks import check_tensor, checked, needs_grad
from ..dispatch import is_traced, run, run_now
from ..groups import Members, Ranks
from ..registry import communicator_of
from ..replay import Options, remember, replay
from ..tensors import check_like, plain

_NATIVE = (torch.bfloat16, torch.float16, torch.float32)


def all_reduce_rmsnorm(
    x: Tensor, residual: Tensor | None, weight: Tensor, ranks: Ranks = None, *, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return (h * rsqrt(mean(h * h, -1) + eps) * weight, h), for h = all_reduce(x) + residual.

    `x` and `residual` are [..., hidden], and `weight` is [hidden], of any float dtype. The norm is
    computed in at least fp32, and rounded once to the dtype of `x`.
    """
    options = "all_reduce_rmsnorm", ranks, eps
    if not is_dynamo_compiling() and (y := replay(options, x, None, residual, weight)) is not None:
        return y
    members, call = checked("all_reduce", x, ranks)
    _check(x, residual, weight, eps)
    if needs_grad(x, residual, weight):
        return AllReduceRmsnorm.apply(x, residual, weight, members, call, eps)
    return _forward(x, residual, weight, members, call, eps, options)


class AllReduceRmsnorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        members: Members,
        call: Call,
        eps: float,
    ) -> tuple[Tensor, Tensor]:
        normed, hidden = _forward(x, residual, weight, members, call, eps)
        ctx.members, ctx.call, ctx.eps = members, call, eps
        ctx.save_for_backward(hidden, weight)
        return normed, hidden

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_hidden: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        unit, scale = _normalised(hidden, ctx.eps)
        grad_unit = grad_normed.to(unit.dtype) * weight.to(unit.dtype)
        along = (grad_unit * unit).mean(-1, keepdim=True)
        grad = (grad_hidden + scale * (grad_unit - unit * along)).to(hidden.dtype)
        grad_weight = (grad_normed * unit).sum_to_size(weight.shape).to(weight.dtype)
        grad_residual = grad if ctx.needs_input_grad[1] else None
        grad_x = CopyToGroup.apply(grad, ctx.members, ctx.call)
        return grad_x, grad_residual, grad_weight, None, None, None


def run_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    members: Members,
    eps: float,
    options: Options | None = None,
) -> tuple[Tensor, Tensor]:
    communicator, call = communicator_of(members), Call("all_reduce")
    route = communicator.explain(call, x.shape, x.dtype, x.device).route
    added = None if residual is None else plain(residual)
    if route != "shm" or x.dtype not in _NATIVE:
        return _add_and_norm(run_now(x, members, call), added, weight.detach(), eps)
    call = Call("all_reduce_rmsnorm", dim=x.ndim - 1)
    source, scale = plain(x), plain(weight if weight.dtype == x.dtype else weight.float())
    results = communicator.perform(
        route, call, x, None, lambda shm: shm.rmsnorm(call, source, added, scale, eps)
    )
    if options is not None and scale.dtype == weight.dtype:
        remember(options, communicator, call, x, None, residual, weight, eps)
    return results


def _forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    members: Members,
    call: Call,
    eps: float,
    options: Options | None = None,
) -> tuple[Tensor, Tensor]:
    if not x.is_cpu:
        return _add_and_norm(run(x, members, call), residual, weight, eps)
    if not is_traced(x):
        return run_rmsnorm(x, residual, weight, members, eps, options)
    from . import ops

    return ops.all_reduce_rmsnorm(x, residual, weight, *members[:3], eps)


def _add_and_norm(
    total: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    hidden = total if residual is None else total + residual
    unit, _ = _normalised(hidden, eps)
    return (unit * weight.to(unit.dtype)).to(hidden.dtype), hidden


def _normalised(hidden: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    scale = torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    return wide * scale, scale


def _check(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> None:
    check_tensor("weight", weight)
    if x.ndim == 0 or not x.is_floating_point():
        raise ValueError(
            f"x must be a float tensor [..., hidden], not {list(x.shape)} of {x.dtype}"
        )
    if weight.shape != x.shape[-1:] or not weight.is_floating_point() or weight.device != x.device:
        raise ValueError(
            f"weight must be [{x.shape[-1]}] floats on {x.device}, not {list(weight.shape)} of "
            f"{weight.dtype} on {weight.device}"
        )
    if not isinstance(eps, (int, float)) or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}")
    if residual is not None:
        check_tensor("residual", residual)
        check_like("residual", residual, x)
