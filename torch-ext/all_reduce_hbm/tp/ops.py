"""The fused operations as operators, for torch.compile. Loaded by the first trace."""

from collections.abc import Sequence

from torch import Tensor

from ..calls import Call, result_shape
from ..groups import Members
from ..tracing import ordered_op
from . import overlap
from .rmsnorm import run_rmsnorm


@ordered_op
def all_gather_matmul(
    a: Tensor, bs: list[Tensor], ranks: Sequence[int], rank: int, group: str, dim: int, keep: bool
) -> list[Tensor]:
    return overlap.gather_matmul(a, bs, Members(tuple(ranks), rank, group), dim, keep)


@all_gather_matmul.register_fake
def _gathered_shapes(
    a: Tensor, bs: list[Tensor], ranks: Sequence[int], rank: int, group: str, dim: int, keep: bool
) -> list[Tensor]:
    shape = result_shape(Call("all_gather", dim=dim), a.shape, len(ranks))
    return [a.new_empty((*shape[:-1], b.shape[1])) for b in bs] + [a.new_empty(shape)] * keep


@ordered_op
def matmul_reduce_scatter(
    a: Tensor, b: Tensor, ranks: Sequence[int], rank: int, group: str, dim: int, op: str
) -> Tensor:
    return overlap.matmul_scatter(a, b, Members(tuple(ranks), rank, group), dim, op)


@matmul_reduce_scatter.register_fake
def _scattered_shape(
    a: Tensor, b: Tensor, ranks: Sequence[int], rank: int, group: str, dim: int, op: str
) -> Tensor:
    product = (*a.shape[:-1], b.shape[1])
    return a.new_empty(result_shape(Call("reduce_scatter", dim=dim), product, len(ranks)))


@ordered_op
def all_reduce_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    ranks: Sequence[int],
    rank: int,
    group: str,
    eps: float,
) -> tuple[Tensor, Tensor]:
    return run_rmsnorm(x, residual, weight, Members(tuple(ranks), rank, group), eps)


@all_reduce_rmsnorm.register_fake
def _normed_shapes(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)
