"""What it takes to follow changes to modules, and to run a copy of one unnoticed."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.modules import module as everyones
from torch.utils._python_dispatch import _disable_current_modes

Hook = Callable[..., object]


class ModuleWithEvents(nn.Module):
    """Tells a subclass of two changes to its parameters, through torch's private methods."""

    def after_conversion(self) -> None:
        """Called when `to`, `half` or the like has run, which may have replaced the parameters."""

    def before_loading(self, state: dict[str, object], prefix: str) -> None:
        """It may change the entries of a state dict that are about to be loaded."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "ModuleWithEvents":
        super()._apply(fn, recurse)
        self.after_conversion()
        return self

    def _load_from_state_dict(self, state: dict[str, object], prefix: str, *rest: object) -> None:
        self.before_loading(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def tensor_names_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the module's own parameters and buffers."""
    return (*module._parameters, *module._buffers)


def call_hooks_of(module: nn.Module) -> list[Hook]:
    """The hooks that see the module's inputs, its outputs or their gradients."""
    return [
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    ]


def has_global_hooks() -> bool:
    return bool(
        everyones._global_forward_pre_hooks
        or everyones._global_forward_hooks
        or everyones._global_backward_pre_hooks
        or everyones._global_backward_hooks
    )


def state_without_hooks(module: nn.Module) -> dict[str, object]:
    """The module's attributes, as they would be with no hook and the forward of its class."""
    empty = {name: x for name, x in vars(nn.Module()).items() if "hook" in name}
    left_out = "forward", "_call_impl", "_compiled_call_impl"
    return {name: x for name, x in vars(module).items() if name not in left_out} | empty


def own_attribute(owner: object, name: str) -> object:
    """What `set_for_a_while` would replace. A module's parameter is hidden instead, and is None."""
    return owner.__dict__.get(name) if isinstance(owner, nn.Module) else getattr(owner, name)


def set_for_a_while(owner: object, name: str, value: object) -> None:
    """Set an attribute. None deletes a module's. The caller must undo that.

    Dynamo refuses any side effect inside a checkpoint, though one that is undone is harmless.
    """
    if torch.compiler.is_dynamo_compiling():
        utils = torch._dynamo.utils
        utils._disable_side_effect_safety_checks_for_current_subtracer(_set, owner, name, value)
    else:
        _set(owner, name, value)


def _set(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, nn.Module):
        setattr(owner, name, value)
    elif value is None:
        owner.__dict__.pop(name, None)
    else:
        owner.__dict__[name] = value


def is_in_a_backward() -> bool:
    """Whether autograd is running, as it is when a checkpoint repeats a forward."""
    return torch._C._current_graph_task_id() != -1


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Run with gradients, and hidden from the caller's transforms, checkpoints and counters."""
    with (
        temporarily_clear_interpreter_stack(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        _saving_plainly(),
    ):
        yield


@contextlib.contextmanager
def _saving_plainly() -> Iterator[None]:
    """Hide from the hooks on saved tensors. That takes one of our own, which torch.func forbids."""
    forbidden = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            yield
    finally:
        if forbidden is not None:
            torch._C._autograd._saved_tensors_hooks_disable(forbidden)
