"""Remembers what a slow decision looked at, so that C++ can tell quickly if it still stands."""

import itertools
from collections.abc import Callable, Mapping, Sized
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from .._core import Decode

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Changed(Exception):
    """Something is not as its library wrote it."""


def require(condition: object) -> None:
    if not condition:
        raise Changed


def expect(kind: type[_Value], value: object) -> _Value:
    if not isinstance(value, kind):
        raise Changed
    return value


class Facts:
    """Each method looks one thing up, and notes it as `Decode.hold` takes it. Absent is None."""

    def __init__(self) -> None:
        self.noted: dict[tuple[int, object], tuple[object, object, object]] = {}

    def entry(self, entries: Mapping[_Key, object], key: _Key) -> object:
        return self._note(entries, key, entries.get(key))

    def size(self, container: Sized) -> int:
        return self._note(container, ..., len(container))

    def kind(self, value: object) -> type:
        return self._note(value, None, type(value))

    def attribute(self, owner: object, name: str) -> object:
        """For a class, a function or a slot: of anything else, it might run Python code."""
        if hasattr(owner, name) or not isinstance(owner, type):
            return self._note(owner, name, getattr(owner, name, None))
        # Noting that no base has the name makes for a quicker check than an AttributeError.
        for base in self._note(owner, "__mro__", owner.__mro__)[:-1]:
            self.noted[id(base), name] = vars(base), name, None
        return None

    def setting(self, instance: object, name: str) -> object:
        """An instance's plain attribute, or its class's default."""
        default = self.attribute(self.kind(instance), name)
        require(not hasattr(type(default), "__get__"))
        self.entry(own := vars(instance), name)
        return own.get(name, default)

    def _note(self, owner: object, key: object, value: _Value) -> _Value:
        self.noted[id(owner), key] = owner, key, value
        return value


class Decision(Generic[_Value]):
    """The result of `decide(facts, ...)`, or None where that raised `Changed`."""

    def __init__(self, decide: Callable[..., _Value]) -> None:
        self.decide = decide
        self.last: tuple[tuple[object, ...] | None, _Value | None] = None, None

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return Decision, (self.decide,)  # A copy decides for itself.

    def now(self, core: "Decode", *about: object) -> _Value | None:
        noted, result = self.last  # One attribute, so that another thread sees both or neither.
        if noted is None or not core.hold(noted):
            facts = Facts()
            try:
                result = self.decide(facts, *about)
            except Changed:
                result = None
            self.last = tuple(itertools.chain(*facts.noted.values())), result
        return result
