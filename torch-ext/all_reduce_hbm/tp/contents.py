"""What a module holds at this moment: its parts, and the hooks on them.

Users add hooks, modules and parameters at any time, and torch tells nobody. So whatever relies on
knowing a module's code looks at its contents before each call.
"""

import functools
from typing import NamedTuple

from torch import nn

from .._torch.modules import call_hooks_of, children_of, has_global_hooks, tensor_names_of
from .modules import Sharded

_PACKAGE = __name__.rpartition(".tp.")[0] + "."

Parts = tuple[tuple[str, ...], ...]  # For each module: its path, its code and its tensors' names.


class Contents(NamedTuple):
    parts: Parts
    hooked: list[str]  # The paths of the modules that have a foreign hook or a replaced forward.


def contents_of(module: nn.Module, harmless: tuple[str, ...] = ()) -> Contents:
    """The module's own hooks see only what enters and leaves it, so they are left out.

    Hooks that are defined in this package, or in the Python modules `harmless`, do not count.
    """
    hooked: list[str] = []
    parts: list[tuple[str, ...]] = [_part("", module)]
    _visit(module, module, "", (_PACKAGE, *harmless), parts, hooked)
    if has_global_hooks():
        hooked = [path for path, *_ in parts[1:]]
    return Contents(tuple(parts), hooked)


def _visit(
    block: nn.Module,
    parent: nn.Module,
    prefix: str,
    known: tuple[str, ...],
    parts: list[tuple[str, ...]],
    hooked: list[str],
) -> None:
    for name, module in children_of(parent).items():
        if module is None:
            continue
        path = prefix + name
        if (layer := layer_in(module)) is not None:
            region = layer.__dict__.get("region")
            # A layer that was moved here from another block does not keep to this one's features.
            parts.append((path, "own" if region and region.stream.block is block else "other"))
            if _has_hook_within(module, known):
                hooked.append(path)
            continue
        parts.append(_part(path, module))
        if _has_hook(module, known):
            hooked.append(path)
        _visit(block, module, f"{path}.", known, parts, hooked)


def _part(path: str, module: nn.Module) -> tuple[str, ...]:
    """A patch of a class's forward may copy its name, but is in another file."""
    kind = type(module)
    file = getattr(getattr(kind.forward, "__code__", None), "co_filename", "")
    return path, kind.__module__, kind.__name__, file, *tensor_names_of(module)


def layer_in(module: nn.Module) -> Sharded | None:
    """The module itself if it is sharded, or the sharded layer that it adapts."""
    return module if isinstance(module, Sharded) else module.__dict__.get("adapted_layer")


def _has_hook_within(module: nn.Module, known: tuple[str, ...]) -> bool:
    if _has_hook(module, known):
        return True
    for child in children_of(module).values():
        if child is not None and _has_hook_within(child, known):
            return True
    return False


def _has_hook(module: nn.Module, known: tuple[str, ...]) -> bool:
    hooks = call_hooks_of(module)
    if "forward" in module.__dict__:
        hooks.append(module.forward)
    for hook in hooks:
        function = hook.func if isinstance(hook, functools.partial) else hook
        if not (getattr(function, "__module__", None) or "").startswith(known):
            return True
    return False
