"""Reads and checks what torch.distributed passes to a process group."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..routes.base import can_reduce

_SUM = ReduceOp.SUM
_OPS = {ReduceOp.AVG: "avg", ReduceOp.MAX: "max", ReduceOp.MIN: "min"}


def op_of(opts: Any) -> str | None:
    op = opts.reduceOp
    return "sum" if op == _SUM else _OPS.get(op.op)  # The look-up takes three times as long.


def listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def options_of(kind: Any, **shorthand: Any) -> Any:
    """ProcessGroup's methods also take an op or a root in place of their options."""
    ((name, value),) = shorthand.items()
    if isinstance(value, kind):
        return value
    options = kind()
    if value is not None:
        setattr(options, name, value)
    return options


def reducible(op: str, tensors: list[Tensor]) -> bool:
    return all(x.layout == torch.strided and can_reduce(x.dtype, op) for x in tensors)


def check_dense(name: str, tensors: list[Tensor]) -> None:
    for x in tensors:
        if not x.is_cpu or x.layout != torch.strided or x.is_quantized:
            raise TypeError(
                f'{name}: the "shm" backend takes dense CPU tensors, not {x.layout} on {x.device}'
            )


def check_fit(name: str, like: Tensor, tensors: list[Tensor], numel: int | None) -> None:
    check_dense(name, [like, *tensors])
    for x in tensors:
        if x.dtype != like.dtype or numel not in (None, x.numel()):
            wanted = like.dtype if numel is None else f"{numel} x {like.dtype}"
            raise ValueError(f"{name}: expected a tensor of {wanted}, not {x.numel()} x {x.dtype}")


def check_list(size: int, name: str, like: Tensor, tensors: list[Tensor], numel: Any) -> None:
    if len(tensors) != size:
        raise ValueError(f"{name}: the list has {len(tensors)} tensors for {size} ranks")
    check_fit(name, like, tensors, numel)


def counts_of(size: int, x: Tensor, splits: Sequence[int]) -> list[int]:
    """Elements for each rank, from rows for each rank."""
    rows = x.shape[0] if x.ndim else 1
    splits = list(splits) or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ValueError(f"all_to_all: {splits} does not split {rows} rows over {size} ranks")
    return [split * math.prod(x.shape[1:]) for split in splits]
