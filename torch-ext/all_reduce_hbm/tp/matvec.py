"""`F.linear` for a shard, with the core's own kernel for one bf16 token on the CPU.

A shard halves a matmul's work but not oneDNN's cost per call, which at one token is as large.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checks import needs_grad
from ..dispatch import is_traced
from ..routes.shm import native
from ..settings import read_settings
from ..tensors import is_plain


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is not None or torch.compiler.is_compiling() or not _is_one_token(x, weight):
        return F.linear(x, weight, bias)
    out = x.new_empty(*x.shape[:-1], len(weight))
    pointers = weight.data_ptr(), x.data_ptr(), out.data_ptr()
    threads = native.parallel_address(), torch.get_num_threads()
    native.core.matvec(*pointers, *weight.shape, _isa(), *threads)
    return out


def _is_one_token(x: Tensor, weight: Tensor) -> bool:
    return (
        type(x) is Tensor
        and x.dtype is weight.dtype is torch.bfloat16
        and weight.shape[1:] == x.shape[-1:] == (x.numel(),)
        and type(weight) is nn.Parameter
        and not (needs_grad(x, weight) or is_traced(x) or torch.is_autocast_enabled("cpu"))
        and torch.autograd.forward_ad._current_level < 0
        and is_plain(x)
        and is_plain(weight)
        and _isa() != "portable"
    )


@functools.cache
def _isa() -> str:
    settings = read_settings()
    return native.isas(settings.isa)[0] if native.core and settings.route != "dist" else "portable"
