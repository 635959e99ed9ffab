"""Matmuls with their collective fused in: the public functions, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch import are_transforms_active
from ..autograd import AllGather, Grads, ReduceScatter
from ..collectives import all_gather, reduce_scatter
from ..core.binding import bind
from ..core.checks import check_divisible, check_op, check_tensor, checked_dim, needs_grad
from ..core.compile import is_traced, ordered_op
from ..core.group import Members, Ranks, members_of
from ..core.registry import communicator_of
from ..core.tensors import plain
from ..routes.base import Call, Run, result_shape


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
    members, return_a = (
        bind(a, ("all_gather", ranks, None, "sum", False, dim)).members,
        bool(return_a),
    )
    _check_contraction(a.shape[-1] * (members.size if dim == a.ndim - 1 else 1), bs)
    if _is_composed(a) or not (is_traced(a) or _fused_gather(a, bs, members, dim, return_a)):
        gathered = all_gather(a, ranks, dim=dim)
        results = [gathered @ b for b in bs] + [gathered] * return_a
    elif needs_grad(a, *bs):
        results = GatherMatmul.apply(a, members, dim, return_a, *bs)
    else:
        results = _gather_matmul(a, bs, members, dim, return_a)
    whole = results[-1] if return_a else None
    if whole is not None and needs_grad(a, *bs):  # The backward needs it; the caller may edit it.
        whole = whole.clone()
    return whole, list(results[: len(bs)])


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, ranks: Ranks = None, *, scatter_dim: int = 0, op: str = "sum"
) -> Tensor:
    """Return reduce_scatter(a @ b, dim=scatter_dim, op=op), for `a` [..., K] and `b` [K, M]."""
    a, b = _checked_factors(a, [b])
    dim = checked_dim("scatter_dim", scatter_dim, a.shape)
    _check_contraction(a.shape[-1], [b])
    check_op(op, a.dtype, ("sum", "avg"))
    members = members_of(ranks)
    check_divisible("matmul_reduce_scatter", (*a.shape[:-1], b.shape[1]), dim, members.size)
    if _is_composed(a) or not (is_traced(a) or _fused_scatter(a, b, members, dim, op)):
        return reduce_scatter(a @ b, ranks, dim=dim, op=op)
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
    def backward(ctx: Any, *grads: Tensor) -> Grads:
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
    def backward(ctx: Any, grad: Tensor) -> Grads:
        a, b = ctx.saved_tensors
        grad = grad / len(ctx.members.ranks) if ctx.op == "avg" else grad
        factors = [b.mH] if ctx.needs_input_grad[0] else []
        *grad_a, gathered = GatherMatmul.apply(grad, ctx.members, ctx.dim, True, *factors)
        grad_b = _weight_grad(a, gathered) if ctx.needs_input_grad[1] else None
        return grad_a[0] if factors else None, grad_b, None, None, None


def _is_composed(a: Tensor) -> bool:
    """Neuron's compiler and torch.func see the collective and the matmul apart."""
    return are_transforms_active() or (a.device.type == "neuron" and is_traced(a))


def _gather_matmul(
    a: Tensor, bs: Sequence[Tensor], members: Members, dim: int, return_a: bool
) -> list[Tensor]:
    """Return the products, followed by the gathered `a` if it is asked for."""
    if is_traced(a) and a.device.type != "neuron":
        return gather_matmul(a, list(bs), *members[:3], dim, return_a)
    return _gather_now(a, bs, members, dim, return_a)


def _matmul_scatter(a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Tensor:
    if is_traced(a) and a.device.type != "neuron":
        return matmul_scatter(a, b, *members[:3], dim, op)
    return _scatter_now(a, b, members, dim, op)


@ordered_op
def gather_matmul(
    a: Tensor, bs: list[Tensor], ranks: Sequence[int], rank: int, group: str, dim: int, keep: bool
) -> list[Tensor]:
    return _gather_now(a, bs, Members(tuple(ranks), rank, group), dim, keep)


@gather_matmul.register_fake
def _(
    a: Tensor, bs: list[Tensor], ranks: Sequence[int], rank: int, group: str, dim: int, keep: bool
) -> list[Tensor]:
    shape = result_shape(Call("all_gather", dim=dim), a.shape, len(ranks))
    return [a.new_empty((*shape[:-1], b.shape[1])) for b in bs] + [a.new_empty(shape)] * keep


@ordered_op
def matmul_scatter(
    a: Tensor, b: Tensor, ranks: Sequence[int], rank: int, group: str, dim: int, op: str
) -> Tensor:
    return _scatter_now(a, b, Members(tuple(ranks), rank, group), dim, op)


@matmul_scatter.register_fake
def _(a: Tensor, b: Tensor, ranks: Sequence[int], rank: int, group: str, dim: int, op: str) -> Any:
    product = (*a.shape[:-1], b.shape[1])
    return a.new_empty(result_shape(Call("reduce_scatter", dim=dim), product, len(ranks)))


def _gather_now(
    a: Tensor, bs: Sequence[Tensor], members: Members, dim: int, return_a: bool
) -> list[Tensor]:
    bs = [b.detach() for b in bs]
    if fused := _fused_gather(a, bs, members, dim, return_a):
        return fused(plain(a), None, *bs)
    gathered = _bound(members, _call("all_gather", members, dim), a.shape, a)(plain(a))
    return [gathered @ b for b in bs] + [gathered] * return_a


def _scatter_now(a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Tensor:
    if fused := _fused_scatter(a, b, members, dim, op):
        return fused(plain(a), None, b.detach())
    y = plain(a @ b)
    return _bound(members, _call("reduce_scatter", members, dim, op), y.shape, y)(y)


def _fused_gather(
    a: Tensor, bs: Sequence[Tensor], members: Members, dim: int, return_a: bool
) -> Run | None:
    call = _call("all_gather_matmul", members, dim, "sum", return_a, *[b.shape[1] for b in bs])
    return _bound(members, call, a.shape, a) if bs else None


def _fused_scatter(a: Tensor, b: Tensor, members: Members, dim: int, op: str) -> Run | None:
    call = _call("matmul_reduce_scatter", members, dim, op)
    return _bound(members, call, (*a.shape[:-1], b.shape[1]), a)


def _bound(members: Members, call: Call, shape: tuple[int, ...], like: Tensor) -> Any:
    return communicator_of(members).bind(call, shape, like.dtype, like.device.type)


def _call(collective: str, members: Members, dim: int, op: str = "sum", *operands: Any) -> Call:
    return Call(collective, op, dim, 0, False, None, members.partition, operands)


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
    if not a.is_meta and torch.is_autocast_enabled(device):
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
