"""Joins libraries without importing them, which takes seconds. Most programs use few of them."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def classes(module: str, name: str) -> tuple[type, ...]:
    """Return the class for `isinstance`, or none while its module has not been imported."""
    found = getattr(sys.modules.get(module), name, None)
    return (found,) if found else ()


def when_imported(module: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(the module)` now, or as soon as the program has imported it."""
    if module in sys.modules:
        callback(sys.modules[module])
    else:
        sys.meta_path.insert(0, _Finder(module, callback))


def wrap(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Have the method `owner.name` call `function(self, the former method, ...)`."""
    former = getattr(owner, name)

    @functools.wraps(former)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, functools.partial(former, self), *args, **kwargs)

    setattr(owner, name, method)


class _Finder(MetaPathFinder):
    """Finds a module as Python would, and calls back once the module's code has run."""

    def __init__(self, module: str, callback: Callable[[ModuleType], None]) -> None:
        self.module, self.callback, self.idle = module, callback, True

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self.module or not self.idle:
            return None
        self.idle = False
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.idle = True
        if spec and spec.loader:
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), self.callback(module))
        return spec
