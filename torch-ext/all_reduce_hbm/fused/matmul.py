"""Matmuls with their collective fused in: the public functions, and their gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.calls import are_transforms_active, editable
from ..autograd import AllGather, Grads, ReduceScatter
from ..collectives import all_gather, reduce_scatter
from ..core.binding import bind
from ..core.checks import check_divisible, check_op, check_tensor, checked_dim, needs_grad
from ..core.compile import is_traced, ordered_op, run_now
from ..core.group import Members, Ranks, members_of
from ..core.registry import communicator_of
from ..core.tensors import plain
from ..routes.base import FUSED, Call, Run, result_shape

GATHER, SCATTER = "all_gather_matmul", "matmul_reduce_scatter"


class Form(NamedTuple):
    name: str
    dim: int
    op: str
    keeps_a: bool


def all_gather_matmul(
    a: Tensor,
    bs: Sequence[Tensor],
    ranks: Ranks = None,
    *,
    gather_dim: int = 0,
    return_a: bool = True,
) -> tuple[Tensor | None, list[Tensor]]:
    """Return (A if return_a else None, [A @ b for b in bs]), for A = all_gather(a, dim=gather_dim).

    Args:
        a: This rank's shard: [..., K], or [..., K / N] when the last dimension is gathered.
        bs: Matrices of [K, M], where M may differ between them.
        ranks: The group, as for `all_reduce`.
        gather_dim: The dimension along which the shards are joined.
        return_a: Whether to return A. Without it, A need never be built or kept.
    """
    if not isinstance(bs, (list, tuple)):
        raise TypeError(f"bs must be a list of matrices, not {type(bs).__name__}")
    a, *bs = _checked_factors(a, bs)
    dim = checked_dim("gather_dim", gather_dim, a.shape)
    members = bind(a, ("all_gather", ranks, None, "sum", False, dim)).members
    _check_contraction(a.shape[-1] * (members.size if dim == a.ndim - 1 else 1), bs)
    form, learns = Form(GATHER, dim, "sum", bool(return_a)), needs_grad(a, *bs)
    # Autograd would keep all of A for two separate operations, and GatherMatmul keeps one shard.
    keeps_shard = learns and not (return_a or is_traced(a) or are_transforms_active())
    if not keeps_shard and _runs_apart(a, bs, members, form):
        results = _apart(a, bs, form, lambda x: all_gather(x, ranks, dim=dim))
    elif learns:
        results = GatherMatmul.apply(a, members, dim, form.keeps_a, *bs)
    else:
        results = _run(a, bs, members, form)
    whole = results[-1] if return_a else None
    if whole is not None and learns:  # The backward needs it; the caller may edit it.
        whole = whole.clone()
    return whole, list(results[: len(bs)])


def matmul_reduce_scatter(
    a: Tensor, b: Tensor, ranks: Ranks = None, *, scatter_dim: int = 0, op: str = "sum"
) -> Tensor:
    """Return reduce_scatter(a @ b, dim=scatter_dim, op=op).

    Args:
        a: This rank's [..., K].
        b: This rank's [K, M].
        ranks: The group, as for `all_reduce`.
        scatter_dim: The dimension of the product that is divided. N must divide its size.
        op: "sum" or "avg".
    """
    a, b = _checked_factors(a, [b])
    dim = checked_dim("scatter_dim", scatter_dim, a.shape)
    _check_contraction(a.shape[-1], [b])
    check_op(op, a.dtype, ("sum", "avg"))
    members = members_of(ranks)
    check_divisible("matmul_reduce_scatter", (*a.shape[:-1], b.shape[1]), dim, members.size)
    if _runs_apart(a, [b], members, form := Form(SCATTER, dim, op, False)):
        return reduce_scatter(a @ b, ranks, dim=dim, op=op)
    if needs_grad(a, b):
        return MatmulScatter.apply(a, b, members, dim, op)
    return _run(a, [b], members, form)[0]


class GatherMatmul(Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, members: Members, dim: int, return_a: bool, *bs: Tensor
    ) -> tuple[Tensor, ...]:
        results = _run(a, bs, members, Form(GATHER, dim, "sum", return_a))
        ctx.members, ctx.dim, ctx.return_a = members, dim, return_a
        ctx.save_for_backward(results[-1] if return_a else a, *bs)
        return tuple(map(editable, results))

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
        return editable(_run(a, [b], members, Form(SCATTER, dim, op, False))[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        a, b = ctx.saved_tensors
        grad = grad / len(ctx.members.ranks) if ctx.op == "avg" else grad
        factors = [b.mH] if ctx.needs_input_grad[0] else []
        *grad_a, gathered = GatherMatmul.apply(grad, ctx.members, ctx.dim, True, *factors)
        grad_b = _weight_grad(a, gathered) if ctx.needs_input_grad[1] else None
        return grad_a[0] if factors else None, grad_b, None, None, None


def _runs_apart(a: Tensor, bs: Sequence[Tensor], members: Members, form: Form) -> bool:
    """Neuron's compiler and torch.func see two operations. Other graphs decide when they run."""
    if are_transforms_active():
        return True
    return a.device.type == "neuron" if is_traced(a) else not _fused(a, bs, members, form)


def _run(a: Tensor, bs: Sequence[Tensor], members: Members, form: Form) -> list[Tensor]:
    """Return the products, followed by the gathered `a` if it is asked for."""
    if is_traced(a) and a.device.type != "neuron":
        return fused_matmul(a, list(bs), members.ranks, members.rank, members.name, *form)
    return _run_now(a, bs, members, form)


@ordered_op
def fused_matmul(
    a: Tensor,
    bs: list[Tensor],
    ranks: Sequence[int],
    rank: int,
    group: str,
    name: str,
    dim: int,
    op: str,
    keeps_a: bool,
) -> list[Tensor]:
    return _run_now(a, bs, Members(tuple(ranks), rank, group), Form(name, dim, op, keeps_a))


@fused_matmul.register_fake
def _(
    a: Tensor, bs: list[Tensor], ranks: Sequence[int], rank: int, group: str, *fields: Any
) -> list[Tensor]:
    form = Form(*fields)
    call = Call(form.name, dim=form.dim)
    return _apart(a, bs, form, lambda x: x.new_empty(result_shape(call, x.shape, len(ranks))))


def _run_now(a: Tensor, bs: Sequence[Tensor], members: Members, form: Form) -> list[Tensor]:
    if fused := _fused(a, bs, members, form):
        return fused(plain(a), None, *[b.detach() for b in bs])
    call = _call(FUSED[form.name], members, form.dim, form.op)
    return _apart(a, bs, form, lambda x: run_now(x, members, call))


def _fused(a: Tensor, bs: Sequence[Tensor], members: Members, form: Form) -> Run | None:
    """routes/overlap.py says what each is bound with."""
    widths = [b.shape[1] for b in bs]
    call = _call(form.name, members, form.dim, form.op, form.keeps_a, *widths)
    shape = a.shape if form.name == GATHER else (*a.shape[:-1], *widths)
    return communicator_of(members).bind(call, shape, a.dtype, a.device.type) if bs else None


def _apart(a: Tensor, bs: Sequence[Tensor], form: Form, send: Run) -> list[Tensor]:
    if form.name == SCATTER:
        return [send(a @ bs[0])]
    whole = send(a)
    return [whole @ b for b in bs] + [whole] * form.keeps_a


def _call(collective: str, members: Members, dim: int, op: str = "sum", *operands: object) -> Call:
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
