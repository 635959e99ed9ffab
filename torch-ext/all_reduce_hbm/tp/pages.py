"""Large tensors that are made afresh in every training step."""

import contextlib
import math
import mmap
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function

from .._torch.calls import are_transforms_active, is_legacy_batched

_LARGE_BYTES = 4 << 20


def empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_empty(shape)`, in huge pages of its own if it is large and Linux has them.

    A large tensor's first write faults on every page. In pages of 4 KiB, that costs a third as much
    as the matmul that fills a head's gradient. And malloc might keep the memory once it is freed.
    """
    dtype = dtype or like.dtype
    if not _gains(like, size := math.prod(shape) * dtype.itemsize):
        return like.new_empty(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    # Autograd adds another gradient in place only to a tensor that is not a view.
    return torch.frombuffer(memory, dtype=dtype).resize_(shape)


def _gains(like: Tensor, size: int) -> bool:
    if torch.compiler.is_compiling() or are_transforms_active() or type(like) is not Tensor:
        return False
    return like.is_cpu and size >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def embedding(indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
    """`F.embedding`, where the weight's gradient is made by `empty`."""
    if weight.requires_grad and _gains(weight, weight.numel() * weight.dtype.itemsize):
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
