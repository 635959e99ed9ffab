"""Large tensors that are made afresh in every training step."""

import ctypes
import mmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._torch.calls import are_transforms_active, is_legacy_batched

_LARGE_BYTES = 4 << 20


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty(shape)`, in huge pages if it is large and Linux has them.

    Such a tensor comes from the kernel each time, and its first write faults on every page. In
    pages of 4 KiB, that costs a third as much as the matmul that fills a head's gradient.
    """
    x = like.new_empty(shape, dtype=dtype)
    if _gains(x):
        skipped = -x.data_ptr() % mmap.PAGESIZE
        start, length = x.data_ptr() + skipped, x.nbytes - mmap.PAGESIZE - skipped
        # It is only advice, so a refusal changes nothing.
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE
        )
    return x


def _gains(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or are_transforms_active() or type(x) is not Tensor:
        return False
    return x.is_cpu and x.nbytes >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def embedding(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`F.embedding`, where the weight's gradient is made by `empty`."""
    if weight.requires_grad and _gains(weight):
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
        total = grad.new_empty(ctx.shape) if is_legacy_batched(grad) else empty(grad, *ctx.shape)
        total.zero_().index_add_(0, indices.flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            total[ctx.padding] = 0
        return None, total, None
