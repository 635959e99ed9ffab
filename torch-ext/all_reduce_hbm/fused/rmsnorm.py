"""All-reduce, residual add and RMSNorm as one operation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._torch.calls import are_transforms_active, editable
from ..autograd import CopyToGroup, Grads
from ..collectives import all_reduce
from ..core.checks import Request, check_tensor, checked, needs_grad
from ..core.compile import is_traced, ordered_op
from ..core.group import Members, Ranks
from ..core.registry import communicator_of
from ..core.replay import remember, replay
from ..core.tensors import check_like, plain
from ..routes.base import Call


def all_reduce_rmsnorm(
    x: Tensor, residual: Tensor | None, weight: Tensor, ranks: Ranks = None, *, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Return (h * rsqrt(mean(h * h, -1) + eps) * weight, h), for h = all_reduce(x) + residual.

    The norm is computed in at least fp32, and rounded once to the dtype of `x`.

    Args:
        x: This rank's [..., hidden].
        residual: Of the shape and dtype of `x`, and equal on all ranks; or None.
        weight: [hidden], of any float dtype.
        ranks: The group, as for `all_reduce`.
        eps: Added to the mean square.
    """
    request = "all_reduce_rmsnorm", ranks, eps
    if not is_dynamo_compiling() and (y := replay(request, x, None, residual, weight)) is not None:
        return y
    members, call = checked(x, "all_reduce", ranks)
    _check(x, residual, weight, eps)
    if not x.is_cpu or are_transforms_active():
        normed, hidden = _add_and_norm(all_reduce(x, ranks), residual, weight, eps)
    elif needs_grad(x, residual, weight):
        normed, hidden = AllReduceRmsnorm.apply(x, residual, weight, members, call, eps)
    elif is_traced(x):
        return rmsnorm(x, residual, weight, members.ranks, members.rank, members.name, eps)
    else:
        return _run(x, residual, weight, members, eps, request)
    # The backward needs `hidden`, and the caller may edit the one that it gets.
    return normed, hidden.clone() if needs_grad(normed) else hidden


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
        if is_traced(x):
            normed, hidden = rmsnorm(
                x, residual, weight, members.ranks, members.rank, members.name, eps
            )
        else:
            normed, hidden = _run(x, residual, weight, members, eps)
        normed, hidden = editable(normed), editable(hidden)
        ctx.members, ctx.call, ctx.eps = members, call, eps
        ctx.save_for_backward(hidden, weight)
        return normed, hidden

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_hidden: Tensor) -> Grads:
        hidden, weight = ctx.saved_tensors
        unit, scale = _normalised(hidden, ctx.eps)
        grad_unit = grad_normed.to(unit.dtype) * weight.to(unit.dtype)
        along = (grad_unit * unit).mean(-1, keepdim=True)
        grad = (grad_hidden + scale * (grad_unit - unit * along)).to(hidden.dtype)
        grad_weight = (grad_normed * unit).sum_to_size(weight.shape).to(weight.dtype)
        grad_residual = grad if ctx.needs_input_grad[1] else None
        grad_x = CopyToGroup.apply(grad, ctx.members, ctx.call)
        return grad_x, grad_residual, grad_weight, None, None, None


@ordered_op
def rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    ranks: Sequence[int],
    rank: int,
    group: str,
    eps: float,
) -> tuple[Tensor, Tensor]:
    return _run(x, residual, weight, Members(tuple(ranks), rank, group), eps)


rmsnorm.register_fake(lambda x, *_: (x.new_empty(x.shape), x.new_empty(x.shape)))


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    members: Members,
    eps: float,
    request: Request | None = None,
) -> tuple[Tensor, Tensor]:
    communicator, like = communicator_of(members), (x.shape, x.dtype, "cpu")
    added = None if residual is None else plain(residual)
    scale = plain(weight if weight.dtype == x.dtype else weight.float())
    call = Call("all_reduce_rmsnorm", dim=x.ndim - 1, operands=(scale.dtype, eps))
    if not (fused := communicator.bind(call, *like)):
        total = communicator.bind(Call("all_reduce"), *like)(plain(x))
        return _add_and_norm(total, added, weight.detach(), eps)
    results = fused(plain(x), None, added, scale)
    if request is not None and scale.dtype == weight.dtype:
        remember(request, communicator, call, x, None, residual, weight)
    return results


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
        check_like("residual", residual, x, x.shape)
