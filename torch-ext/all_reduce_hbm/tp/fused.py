"""Matmuls with their collective fused in: the public functions, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..autograd import AllGather, ReduceScatter
from ..calls import Call
from ..checks import (
    check_divisible,
    check_op,
    check_tensor,
    checked_dim,
    checked_members,
    needs_grad,
)
from ..collectives import all_gather, reduce_scatter
from ..dispatch import is_traced, run
from ..groups import Members, Ranks
from . import overlap


def all_gather_matmul(
    a: Tensor,
    bs: Sequence[Tensor],
    ranks: Ranks = None,
    *,
    gather_dim: int = 0,
    return_a: bool = True,
) -> tuple[Tensor | None, list[Tensor]]:
    """Return (A if return_a else None, [A @ b for b in bs]), for A = all_gather(a, dim=gather_dim).

    `a` is [..., K], or [..., K / N] when the last dimension is gathered. Each `b` is [K, M].
    """
    if not isinstance(bs, (list, tuple)):
        raise TypeError(f"bs must be a list of matrices, not {type(bs).__name__}")
    a, *bs = _checked_factors(a, bs)
    dim = checked_dim("gather_dim", gather_dim, a.shape)
    _check_contraction(a.shape[-1] * (checked_members(ranks).size if dim == a.ndim - 1 else 1), bs)
    if not torch.compiler.is_compiling() and not overlap.worth_gathering_in_pieces(
        a, dim, return_a
    ):
        gathered = all_gather(a, ranks, dim=dim)  # The short way: at these sizes Python counts.
        return gathered if return_a else None, [gathered @ b for b in bs]
    members = checked_members(ranks)
    if needs_grad(a, *bs):
        results = GatherMatmul.apply(a, members, dim, bool(return_a), *bs)
    else:
        results = _gather_matmul(a, bs, members, dim, bool(return_a))
    return results[-1] if return_a else None, list(results[: len(bs)])


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, ranks: Ranks = None, *, scatter_dim: int = 0, op: str = "sum"
) -> Tensor:
    """Return reduce_scatter(a @ b, dim=scatter_dim, op=op), for `a` [..., K] and `b` [K, M]."""
    a, b = _checked_factors(a, [b])
    dim = checked_dim("scatter_dim", scatter_dim, a.shape)
    _check_contraction(a.shape[-1], [b])
    check_op(op, a.dtype, ("sum", "avg"))
    if not torch.compiler.is_compiling() and not overlap.worth_scattering_in_pieces(a, b):
        return reduce_scatter(a @ b, ranks, dim=dim, op=op)
    members = checked_members(ranks)
    check_divisible("matmul_reduce_scatter", (*a.shape[:-1], b.shape[1]), dim, members.size)
    if needs_grad(a, b):
        return MatmulScatter.apply(a, b, members, dim, op)
    return _matmul_scatter(a, b, members, dim, op)


class GatherMatmul(Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, members: Members, dim: int, return_a: bool, *bs: Tensor
    ) -> tuple[Tensor, ...]:
        results = _gather_matmul(a, bs, members, dim, return_a)
        ctx.members, ctx.dim, ctx.return_a = members, dim, return_a
        ctx.save_for_backward(results[-1] if return_a else a, *bs)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (a, *bs), members, dim = ctx.saved_tensors, ctx.members, ctx.dim
        grad_a = None
        if ctx.needs_input_grad[0] and len(bs) == len(grads) == 1:
            grad_a = MatmulScatter.apply(grads[0], bs[0].mH, members, dim, "sum")
        elif ctx.needs_input_grad[0]:
            terms = [grads[i] @ bs[i].mH for i in range(len(bs))] + list(grads[len(bs) :])
            scatter = _call("reduce_scatter", members, dim)
            grad_a = ReduceScatter.apply(sum(terms[1:], terms[0]), members, scatter)
        wanted = ctx.needs_input_grad[4:]
        if any(wanted) and not ctx.return_a:  # Gathering again is cheaper than having kept it.
            a = AllGather.apply(a, members, _call("all_gather", members, dim))
        grad_bs = [_weight_grad(a, grads[i]) if wanted[i] else None for i in range(len(bs))]
        return grad_a, None, None, None, *grad_bs


class MatmulScatter(Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Tensor:
        ctx.members, ctx.dim, ctx.op = members, dim, op
        ctx.save_for_backward(a, b)
        return _matmul_scatter(a, b, members, dim, op)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad = grad / ctx.members.size if ctx.op == "avg" else grad
        factors = [b.mH] if ctx.needs_input_grad[0] else []
        *grad_a, gathered = GatherMatmul.apply(grad, ctx.members, ctx.dim, True, *factors)
        grad_b = _weight_grad(a, gathered) if ctx.needs_input_grad[1] else None
        return grad_a[0] if factors else None, grad_b, None, None, None


def _gather_matmul(
    a: Tensor, bs: Sequence[Tensor], members: Members, dim: int, return_a: bool
) -> list[Tensor]:
    if a.device.type == "neuron" or not bs:
        gathered = run(a, members, _call("all_gather", members, dim))
        return [gathered @ b for b in bs] + [gathered] * return_a
    if not is_traced(a):
        return overlap.gather_matmul(a, bs, members, dim, return_a)
    from . import ops

    return ops.all_gather_matmul(a, list(bs), *members[:3], dim, return_a)


def _matmul_scatter(a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Tensor:
    if a.device.type == "neuron":
        return run(a @ b, members, _call("reduce_scatter", members, dim, op))
    if not is_traced(a):
        return overlap.matmul_scatter(a, b, members, dim, op)
    from . import ops

    return ops.matmul_reduce_scatter(a, b, *members[:3], dim, op)


def _call(collective: str, members: Members, dim: int, op: str = "sum") -> Call:
    return Call(collective, op, dim, partition=members.partition)


def _weight_grad(a: Tensor, grad: Tensor) -> Tensor:
    return a.flatten(0, -2).mH @ grad.flatten(0, -2)


def _checked_factors(a: Tensor, bs: Sequence[Tensor]) -> list[Tensor]:
    """Return `a` and `bs`, cast as autocast would cast a matmul's."""
    check_tensor("a", a)
    if a.ndim < 2:
        raise ValueError(f"a must have at least 2 dimensions, but its shape is {list(a.shape)}")
    for b in bs:
        check_tensor("b", b)
        if b.ndim != 2:
            raise ValueError(f"b must be a matrix, but its shape is {list(b.shape)}")
    factors, device = [a, *bs], a.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        castable = torch.float32, torch.float16, torch.bfloat16
        factors = [x.to(dtype) if x.dtype in castable else x for x in factors]
    for b in factors[1:]:
        if b.dtype != factors[0].dtype or b.device != a.device:
            raise ValueError(f"a is {a.dtype} on {a.device}, but b is {b.dtype} on {b.device}")
    return factors


def _check_contraction(length: int, bs: Sequence[Tensor]) -> None:
    for b in bs:
        if b.shape[0] != length:
            raise ValueError(f"the whole of a has {length} columns, but b has {b.shape[0]} rows")
