"""The parameters that sharding replaced. Optimisers and lists from before still hold them."""

import copy
from typing import Any, SupportsIndex, TypeVar

from torch import Tensor, nn

from .._torch.sharding import hooks_of, tree_map_only
from .tensor import ShardedTensor

_Value = TypeVar("_Value")


class Replaced(nn.Parameter):
    """A tensor cannot become a DTensor in place, so this passes each operation to its successor."""

    successor: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Replaced, current, (args, kwargs or {}))
        if (name := func.__name__) == "__set__":  # The successor has setters of its own.
            return setattr(args[0], func.__self__.__name__, args[1])
        if func is getattr(Tensor, name, ()) and isinstance(args[0], Tensor):
            return getattr(args[0], name)(*args[1:], **kwargs)
        return func(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.successor, memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.successor.__reduce_ex__(protocol)


def current(parameter: _Value) -> _Value | Tensor:
    """The parameter that took this one's place, if any did."""
    return parameter.successor if isinstance(parameter, Replaced) else parameter


def replace(old: nn.Parameter, data: ShardedTensor) -> nn.Parameter:
    """Return a parameter of `data` with `old`'s gradient and hooks, and free `old`'s memory."""
    new = nn.Parameter(data, old.requires_grad)
    vars(new).update(vars(old))
    if old.grad is not None:
        new.grad = ShardedTensor.of(old.grad, data.device_mesh, data.placements)
    before, after = hooks_of(old) if old.requires_grad else ([], [])
    for hook in before:
        new.register_hook(hook)
    for hook in after:
        new.register_post_accumulate_grad_hook(hook)
    old.grad, old.data = None, old.new_empty(0)
    vars(old)["successor"] = new
    old.__class__ = Replaced
    return new
