"""The description of one collective call, and the shapes that follow from it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .groups import Partition

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
REDUCING = ("all_reduce", "reduce_scatter")
OPS = ("sum", "avg", "max", "min")

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
INTEGERS = (
    *(torch.int8, torch.uint8, torch.int16, torch.uint16),
    *(torch.int32, torch.uint32, torch.int64, torch.uint64),
)


class Call(NamedTuple):
    collective: str
    op: str = "sum"
    dim: int = 0  # Never negative.
    root: int = 0  # A place in the group, not a global rank.
    retile: bool = False
    partition: Partition = ()


def can_reduce(dtype: torch.dtype, op: str) -> bool:
    if dtype in COMPLEX:
        return op in ("sum", "avg")
    return dtype in FLOATS or (op != "avg" and (dtype in INTEGERS or dtype == torch.bool))


def result_shape(call: Call, shape: Sequence[int], size: int) -> tuple[int, ...]:
    result = list(shape)
    if call.collective == "all_gather":
        result[call.dim] *= size
    elif call.collective == "reduce_scatter":
        result[call.dim] //= size
    return tuple(result)
