"""`F.linear` for a shard, with our C++ kernel for a few tokens on the CPU.

A shard halves a matmul's work but not oneDNN's cost per call, which at one token is as large.
"""

import functools
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._torch.decode import guards
from ..core.settings import read_settings
from ..routes.shm import native
from . import stock
from .facts import Decision

if TYPE_CHECKING:
    from .._core import Decode

_unpatched = Decision(stock.linear)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, layer: nn.Module | None = None
) -> Tensor:
    """`layer` is the one whose shard this is. If torch's code for it is patched, the patch runs."""
    core = None if torch.compiler.is_compiling() or not x.is_cpu else kernels()
    if core and _unpatched.now(core) and (y := core.linear(x, weight, bias)) is not None:
        return y
    if isinstance(layer, nn.Linear) and not stock.is_linear_forward(nn.Linear.forward):
        return nn.Linear.forward(_holding(layer, weight, bias), x)
    return F.linear(x, weight, bias)


def _holding(layer: nn.Linear, weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A plain linear layer of this shard, with `layer`'s other attributes."""
    plain = object.__new__(nn.Linear)
    sizes = {"out_features": weight.shape[0], "in_features": weight.shape[1]}
    vars(plain).update(vars(layer), weight=weight, bias=bias, **sizes)
    return plain


@functools.cache
def kernels() -> "Decode | None":
    """Our C++ kernels, or None where torch's own are to run."""
    settings = read_settings()
    if not native.core or not settings.fast:
        return None
    isa = native.isas(settings.isa)[0]
    return None if isa == "portable" else kernels_for(isa)


@functools.cache
def kernels_for(isa: str) -> "Decode":
    return native.core.Decode(
        isa=native.isas().index(isa),
        parallel=native.parallel_address(),
        count_threads=torch.get_num_threads,
        guards=guards(),
    )
