"""Modules and weights that only describe the real ones, and refuse every use and change."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

_Module = TypeVar("_Module", bound="Hollow")

_DESCRIBING = {
    *("__get__", "__len__", "__hash__", "__dir__", "size", "dim", "numel", "nelement"),
    *("element_size", "is_floating_point", "is_complex"),
}
_MOVING = (
    "moving or converting the model",
    "name its device_map and dtype in from_pretrained, and keep the inputs and a pipeline's device "
    "on the CPU",
)


def refuse(what: str, cure: str = "") -> NoReturn:
    raise RuntimeError(
        f"this model was loaded with processes=, and its ranks cannot follow {what}; "
        f"{cure and f'{cure}, or '}leave out processes= and start the program with torchrun"
    )


class Absent(Tensor):
    """A weight or buffer that has its shape and dtype here, and its values in the ranks."""

    @staticmethod
    def like(x: Tensor, dtype: torch.dtype) -> "Absent":
        one = torch.zeros((), dtype=dtype if x.is_floating_point() else x.dtype, device="cpu")
        kind = _AbsentParameter if isinstance(x, nn.Parameter) else Absent
        return one.expand(x.shape).as_subclass(kind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16"):
            return _stay(name, args[0], [*args[1:], *kwargs.values()])
        freezes = name in ("__set__", "requires_grad_") and args[-1] is False
        if name in _DESCRIBING or freezes:
            # A Parameter's runs the function as on a plain tensor.
            result = nn.Parameter.__torch_function__(func, types, args, kwargs)
            if freezes or not isinstance(result, Tensor):
                return result
        refuse("training, or reading or editing a weight")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.dtype} {list(self.shape)}, held by the ranks>"

    def __deepcopy__(self, memo: object) -> NoReturn:
        refuse("a copy of a weight")


class _AbsentParameter(Absent, nn.Parameter):
    pass


def _stay(method: str, x: Tensor, targets: list[object]) -> Tensor:
    """Libraries often move a model to where it is. The device is not touched to find that out."""
    if method not in ("to", "cpu", "cuda"):
        targets = [getattr(torch, method)]
    same = "cpu", str(x.dtype), "None", "False", "True"
    if not isinstance(x, Absent) or method == "cuda" or any(str(t) not in same for t in targets):
        refuse(*_MOVING)
    return x


class _Frozen(OrderedDict[object, object]):
    """A module keeps its weights, its children and each kind of hook in a dict."""

    def __init__(self, items: Mapping[object, object]) -> None:
        for key, value in items.items():
            super().__setitem__(key, value)

    def __setitem__(self, key: object, value: object) -> None:
        if key not in self or self[key] is not value:
            refuse("a hook, or a change to its modules or weights")

    def __delitem__(self, key: object) -> NoReturn:
        refuse("a change to its modules or weights")

    def copy(self) -> Any:
        return OrderedDict(self)


class Hollow(nn.Module):
    """Mixed into the class of each module. New attributes may be set: the ranks do not use them."""

    settable: tuple[str, ...] = ()

    def freeze(self) -> None:
        own = vars(self)
        own.update({name: _Frozen(x) for name, x in own.items() if type(x) in (dict, OrderedDict)})
        own["frozen"] = {*own}

    def __setattr__(self, name: str, value: Any) -> None:
        frozen = vars(self).get("frozen")
        known = frozen and (name in frozen or hasattr(type(self), name))
        if known and name not in self.settable and value is not getattr(self, name):
            refuse(f"a change to {type(self).__name__}.{name}")
        super().__setattr__(name, value)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        refuse(f"a call of its {type(self).__name__} alone")

    def train(self: _Module, mode: bool = True) -> _Module:
        return refuse("training") if mode else self

    def _apply(self: _Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Module:
        for parameter in self.parameters():
            fn(parameter)  # It raises, unless it would change nothing.
        return self

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse("a copy or a pickle of it", "call save_pretrained")
