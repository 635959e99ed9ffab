"""Tells *stock* code, which is as its library wrote it, from patched code.

A patch may be older than our import and may copy a function's name, so neither a saved reference
nor a name will do. A Python function is stock if its code was also compiled from its module's file.
Each check raises `Changed` unless it passes, and notes what it looked at in `facts`.
"""

import functools
import sys
from collections.abc import Collection, Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType

from torch import Tensor, nn

from .._torch import decode as private
from .facts import Changed, Facts, expect, require

_CPU_KEYS = ("CPU", "Autograd", "ADInplaceOrView", "Composite", "BackendSelect")
_IMPORTED = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional"}


def function(facts: Facts, found: object, home: ModuleType, path: str) -> None:
    """`found` is what the file of `home` defines under `path`, such as "Linear.forward"."""
    function = expect(FunctionType, found)
    facts.attribute(function, "__code__")
    require(function.__globals__ is vars(home) and function.__qualname__ == path)
    require(function.__code__.co_filename == home.__file__)
    require(function.__code__.co_name == path.rpartition(".")[2])


def torch_names(facts: Facts, user: ModuleType, paths: Iterable[str]) -> None:
    """What the code of `user` means by each path, such as "nn.functional.silu", is torch's own."""
    for path in paths:
        found: object = user
        name = ""
        for part in path.split("."):
            found = facts.entry(vars(found), part)
            name = f"{name}.{part}" if name else _IMPORTED[part]
            if name in sys.modules:
                require(found is sys.modules[name])
        if type(found) is BuiltinFunctionType:
            require(found.__name__ == part and found.__module__.partition(".")[0] == "torch")
        else:
            function(facts, found, sys.modules[name.rpartition(".")[0]], part)


def tensor_attributes(facts: Facts, kind: type[Tensor], names: Iterable[str]) -> None:
    for name in (*names, "__getattribute__"):
        require(facts.attribute(kind, name) is private.tensor_attribute(name))


def operators(facts: Facts) -> None:
    """No operator of torch's has been given another CPU kernel through `torch.library`."""
    facts.size(registered := private.registered_kernels())
    keys = {entry.rpartition("/")[2] for entry in registered if entry.startswith("aten/")}
    require(all(key and not key.startswith(_CPU_KEYS) for key in keys))


def linear(facts: Facts) -> bool:
    """`nn.Linear` computes what torch wrote."""
    home = nn.modules.linear
    function(facts, facts.attribute(nn.Linear, "forward"), home, "Linear.forward")
    torch_names(facts, home, ["F.linear"])
    require(facts.attribute(nn.Parameter, "__torch_function__") is private.no_torch_function())
    operators(facts)
    return True


def is_linear_forward(found: object) -> bool:
    """Whether this is torch's own `Linear.forward`, in a form that `torch.compile` can follow."""
    return getattr(found, "__code__", None) in _LINEAR_FORWARD


try:
    function(Facts(), nn.Linear.forward, nn.modules.linear, "Linear.forward")
    _LINEAR_FORWARD = [nn.Linear.forward.__code__]
except Changed:  # It was patched before this import.
    _LINEAR_FORWARD = []


def forward_of(facts: Facts, module: nn.Module, harmless: Collection[object] = ()) -> object:
    """The one function that calling `module` runs, but for `harmless` hooks and wrappers."""
    kind, own = facts.kind(module), vars(module)
    for name, written in private.CALLERS.items():
        function(facts, facts.attribute(kind, name), nn.modules.module, f"Module.{written}")
    require(facts.attribute(kind, private.COMPILED) is None)
    found = [x for name in private.OVERRIDES if (x := facts.entry(own, name)) is not None]
    for holder, name in private.hooks(own):
        hooks = expect(dict, facts.entry(holder, name))
        found += [facts.entry(hooks, key) for key in (hooks if facts.size(hooks) else ())]
    for each in found:
        called = expect(functools.partial, each).func
        require(getattr(called, "__func__", called) in harmless)
    return facts.attribute(kind, "forward")


def lookups(facts: Facts, module: nn.Module) -> None:
    """`module` finds its attributes as any module does."""
    kind = facts.kind(module)
    function(facts, facts.attribute(kind, "__getattr__"), nn.modules.module, "Module.__getattr__")
    require(facts.attribute(kind, "__getattribute__") is object.__getattribute__)


def child(facts: Facts, module: nn.Module, name: str) -> nn.Module:
    return expect(nn.Module, member(facts, module, name))


def member(facts: Facts, module: nn.Module, name: str) -> object:
    """The child, parameter or buffer that `module.name` gives. An absent bias is None."""
    kind, own = facts.kind(module), vars(module)
    lookups(facts, module)
    require(facts.attribute(kind, name) is None and facts.entry(own, name) is None)
    holder = next((key for key in private.MEMBERS if name in own[key]), None)
    for key in [holder] if holder else private.MEMBERS:
        found = facts.entry(expect(dict, facts.entry(own, key)), name)
    require(holder)
    return found
