"""A cache whose keys and values lie in the ranks, each of which has those of its own heads.

The caller's object stays the one that it was given or made, but its methods run in the ranks.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor
from transformers import Cache

from ....followers.caller import Followers, Handle
from .hollow import refuse

_CONTENT = "reading or writing a cache's keys and values"


@dataclass
class Description:
    """What the caller needs to know of a cache that the ranks hold."""

    kind: type
    attributes: set[str]
    is_compileable: bool  # It never changes, and `generate` asks at every step.

    @classmethod
    def of(cls, cache: Cache) -> "Description":
        return cls(
            type(cache), {name for name in vars(cache) if name[0] != "_"}, cache.is_compileable
        )


class Held:
    """Mixed into the class of a cache once the ranks have it."""

    handle: Handle
    description: Description

    @property
    def is_compileable(self) -> bool:
        return self.description.is_compileable

    def followers(self) -> Followers:
        if (found := self.handle.owner()) is None:
            raise RuntimeError("this cache ended with the model that filled it; start a new one")
        return found

    def update(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(_CONTENT, "give the cache only to the model that filled it")

    early_initialization = update

    def __getattr__(self, name: str) -> NoReturn:
        if name in self.description.attributes:
            refuse(_CONTENT)
        raise AttributeError(name)

    def __deepcopy__(self, memo: object) -> "Held":
        return held(self.followers().keep(copy.deepcopy, self.handle), self.description)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse(_CONTENT, "copy it with copy.deepcopy")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(held by the ranks)"


def held(handle: Handle, description: Description) -> Held:
    """A new object for a cache that the ranks have made."""
    cache: Held = object.__new__(_held_class(description.kind))
    cache.handle, cache.description = handle, description
    return cache


def handle_of(cache: Any, followers: Followers) -> Handle:
    """The first time, the ranks each get a copy of the empty cache."""
    if not isinstance(cache, Held):
        if cache.is_initialized or any(_has_started(layer) for layer in cache.layers):
            refuse("a cache that was filled elsewhere", "start with an empty one")
        description = Description.of(cache)
        vars(cache).update(handle=followers.keep(copy.copy, cache), description=description)
        cache.__class__ = _held_class(description.kind)
        for name in description.attributes:
            del vars(cache)[name]
    if cache.followers() is not followers:
        refuse("a cache that another model has filled", "start with an empty one")
    return cache.handle


def _has_started(layer: object) -> bool:
    return getattr(layer, "is_initialized", False)


@functools.cache
def _held_class(kind: type) -> type:
    members: dict[str, object] = {}
    for name, found in inspect.getmembers(kind):
        if (name[0] != "_" or name == "__len__") and name not in vars(Held):
            if isinstance(found, property):
                members[name] = property(_in_the_ranks(name))
            elif inspect.isfunction(found):
                members[name] = _in_the_ranks(name)
    return type(kind.__name__, (Held, kind), members)


def _in_the_ranks(name: str) -> Callable[..., object]:
    def method(cache: Held, /, *args: object, **kwargs: object) -> object:
        _check([*args, *kwargs.values()])
        return cache.followers().call(_use, cache.handle, name, args, kwargs)

    return method


def _use(cache: Cache, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    found = getattr(cache, name)
    result = found(*args, **kwargs) if callable(found) else found
    _check([result])
    return result


def _check(values: list[object]) -> None:
    """Lengths and indices are the same on all ranks. Floats would be one rank's heads."""
    for x in values:
        if isinstance(x, (list, tuple)):
            _check([*x])
        elif isinstance(x, Tensor) and x.is_floating_point():
            refuse(_CONTENT)
