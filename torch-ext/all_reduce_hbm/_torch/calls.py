"""What a call on any route asks of its tensors, and of what watches the operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor as FakeTensor
from torch.autograd import forward_ad, profiler
from torch.overrides import has_torch_function_unary
from torch.utils import _python_dispatch

count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
are_transforms_active = torch._C._are_functorch_transforms_active
is_profiling = functools.partial(getattr, profiler, "_is_profiler_enabled")
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_tracing() -> bool:
    """Whether this thread's operators are being recorded, other than by Dynamo."""
    if count_dispatch_modes() or is_jit_tracing():
        return True
    in_mode = _python_dispatch._is_in_torch_dispatch_mode  # Cheaper than the next line.
    return in_mode and torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def is_watching() -> bool:
    """Whether a tracer, a transform or forward-mode AD may need to see the next operator."""
    return (
        _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
        or are_transforms_active()
        or count_dispatch_modes() > 0
        or is_jit_tracing()
    )


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


is_zero_tensor = Tensor._is_zerotensor
is_functionalized = torch._is_functional_tensor
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # For one that outlived torch.func.grad.


def is_alias_of(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def is_like(x: Tensor) -> Callable[[Tensor], bool]:
    """A test, in one call, for `x`'s class, dtype, device, layout, shape, strides and flags."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def editable(y: Tensor) -> Tensor:
    """A subclass's results are views, and autograd forbids editing a view that a Function made."""
    if not has_torch_function_unary(y) or torch.compiler.is_compiling() or y._base is None:
        return y
    return Tensor._make_subclass(type(y), y)


def base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
