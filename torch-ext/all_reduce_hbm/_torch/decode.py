"""What the decoding kernels need, to tell that nobody has changed torch or is watching it."""

from collections.abc import Callable

import torch

# What calling a module goes through: each attribute of its class, and the method that it holds.
CALLERS = {"__call__": "_wrapped_call_impl", "_call_impl": "_call_impl"}
COMPILED = "_compiled_call_impl"
OVERRIDES = "forward", "_call_impl", COMPILED  # An instance's attributes that would be called.
MEMBERS = "_parameters", "_buffers", "_modules"
SILU = "torch._C._nn.silu"  # What `F.silu` calls.


def guards() -> tuple[Callable[[], bool], ...]:
    """Whether autocast is on, and whether a torch function mode is."""
    return torch._C._is_any_autocast_enabled, torch._C._is_torch_function_mode_enabled


def hooks(own: dict[str, object]) -> list[tuple[dict[str, object], str]]:
    """Where the forward hooks are kept that run for a module with these `vars`."""
    names, everyones = ("_forward_pre_hooks", "_forward_hooks"), vars(torch.nn.modules.module)
    return [(own, name) for name in names] + [(everyones, f"_global{name}") for name in names]


def tensor_attribute(name: str) -> object:
    """From the base class of `Tensor`, which cannot be patched."""
    return getattr(torch._C.TensorBase, "neg" if name == "__neg__" else name)


def no_torch_function() -> object:
    return torch._C._disabled_torch_function_impl


def registered_kernels() -> set[str]:
    """The kernels that Python has registered, each as "namespace/operator/dispatch key"."""
    return torch.library._impls
