"""`F.linear` for a shard, with the core's own kernel for a few tokens on the CPU.

A shard halves a matmul's work but not oneDNN's cost per call, which at one token is as large.
"""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from ..core.settings import read_settings
from ..routes.shm import native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    core = None if torch.compiler.is_compiling() else kernels()
    y = core and core.linear(x, weight, bias)
    return F.linear(x, weight, bias) if y is None else y


@functools.cache
def kernels() -> Any:
    """The core's `Decode`, or None where torch's own kernels are to run."""
    settings = read_settings()
    if not native.core or settings.route == "dist":
        return None
    isa = native.isas(settings.isa)[0]
    return None if isa == "portable" else kernels_for(isa)


@functools.cache
def kernels_for(isa: str) -> Any:
    return native.core.Decode(
        {Tensor, nn.Parameter},
        Tensor.__dlpack_c_exchange_api__,
        torch._C._dynamo.guards._empty_strided_cpu,
        (torch.bfloat16, torch.float16, torch.float32),
        (
            torch._C._len_torch_dispatch_stack,
            torch._C._is_tracing,
            torch._C._is_any_autocast_enabled,
            torch._C._is_torch_function_mode_enabled,
        ),
        (
            *(vars(forward_ad), "_current_level", -1),
            *(vars(_python_dispatch), "_is_in_torch_dispatch_mode", False),
        ),
        torch.is_grad_enabled,
        sys.intern("requires_grad"),
        Tensor.is_neg,
        Tensor.storage_offset,
        torch.get_num_threads,
        native.parallel_address(),
        native.isas().index(isa),
    )
