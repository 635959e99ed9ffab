"""Huge pages, for weights and for large tensors that are made afresh in every training step."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function
from torch.distributed.tensor import DTensor

from .._torch.calls import are_transforms_active, is_legacy_batched
from .._torch.sharding import local_of

_LARGE_BYTES = 4 << 20
_HUGE_PAGE_BYTES = 2 << 20
_GAP_BYTES = 64 << 10  # Weights this near each other may share a huge page.
_MADV_COLLAPSE = 25  # Linux before 6.1 refuses it, and nothing happens.
_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def collapse(weights: Iterable[Tensor]) -> None:
    """Have Linux move the weights into huge pages. Their addresses and values stay.

    A decoding step reads every weight once, so in pages of 4 KiB it misses the TLB on every page.
    """
    try:
        if "[never]" in _SETTING.read_text():  # MADV_COLLAPSE would ignore it.
            return
    except OSError:
        return
    parts = (local_of(x) if isinstance(x, DTensor) else x for x in weights)
    plain = [x for x in parts if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided]
    runs: list[list[int]] = []
    for start, size in sorted((x.data_ptr(), x.nbytes) for x in plain if x.is_cpu):
        if not runs or start > runs[-1][1] + _GAP_BYTES:
            runs.append([start, start])
        runs[-1][1] = max(runs[-1][1], start + size)
    madvise = ctypes.CDLL(None).madvise
    for start, stop in runs:
        first = start + -start % _HUGE_PAGE_BYTES
        if (size := stop - first) >= _HUGE_PAGE_BYTES:
            size -= size % _HUGE_PAGE_BYTES
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), _MADV_COLLAPSE)


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty(shape)`, in huge pages of its own if it is large and Linux has them.

    A large tensor's first write faults on every page. In pages of 4 KiB, that costs a third as much
    as the matmul that fills a head's gradient. And malloc might keep the memory once it is freed.
    """
    dtype = dtype or like.dtype
    if _gains(like, shape, dtype):
        return _mapped_zeros(shape, dtype)
    return like.new_empty(shape, dtype=dtype)


def _mapped_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    # Autograd adds another gradient in place only to a tensor that is not a view.
    return torch.frombuffer(memory, dtype=dtype).resize_(shape)


def _gains(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> bool:
    if torch.compiler.is_compiling() or are_transforms_active() or type(like) is not Tensor:
        return False
    size = math.prod(shape) * dtype.itemsize
    return like.is_cpu and size >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def embedding(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`F.embedding`, where the weight's gradient lies in huge pages."""
    if weight.requires_grad and _gains(weight, weight.shape, weight.dtype):
        return _Embedding.apply(indices, weight, padding)
    return F.embedding(indices, weight, padding)


class _Embedding(Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape, ctx.padding = weight.shape, padding
        return F.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (indices,) = ctx.saved_tensors
        is_mapped = not is_legacy_batched(grad) and _gains(grad, ctx.shape, grad.dtype)
        total = _mapped_zeros(ctx.shape, grad.dtype) if is_mapped else grad.new_zeros(ctx.shape)
        total.index_add_(0, indices.flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            total[ctx.padding] = 0
        return None, total, None
