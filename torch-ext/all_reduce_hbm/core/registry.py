"""Finds a group's communicator, and lets go of it when its process group goes.

Process groups are only held weakly: a destroyed one must be free to close its store and sockets.
"""

import os
import threading
import weakref
from typing import Any, NoReturn

import torch.distributed as dist

from .._torch.groups import backend_of, devices_of, live_groups, store_of, timeout_of
from . import replay
from .communicator import Communicator
from .group import Members, process_group_of, world

bindings: dict[Any, Any] = {}  # For binding.py. Each value's items have its group's `owner`.

_communicators: dict[tuple[str, tuple[int, ...]], Communicator] = {}
_lock = threading.RLock()
_inherited: list[object] = []  # In a forked child: the parent's world and communicators.


def communicator_of(members: Members) -> Communicator:
    key = members.name, members.ranks
    found = _communicators.get(key)
    if found is not None and found.owner() in live_groups:
        return found
    with _lock:
        _release_destroyed()
        if key not in _communicators:
            _communicators[key] = _new_communicator(members)
        return _communicators[key]


def release(communicator: Communicator) -> None:
    """Forget what this communicator has bound, and close it. Other groups keep theirs."""
    for key, found in list(_communicators.items()):
        if found is communicator:
            _communicators.pop(key, None)
    for key, (bound, *_) in list(bindings.items()):
        if bound.owner is communicator.owner:
            bindings.pop(key, None)
    replay.forget(communicator)
    communicator.close()


def _release_destroyed() -> None:
    for communicator in list(_communicators.values()):
        if communicator.owner() not in live_groups:
            release(communicator)


def refuse_forked_child() -> NoReturn:
    raise RuntimeError(
        f"process {os.getpid()} is a forked child of a rank, such as a DataLoader worker, and "
        "cannot use its parent's groups; call collectives in the rank's own process"
    )


def _new_communicator(members: Members) -> Communicator:
    if any(world() is inherited for inherited in _inherited):
        refuse_forked_child()
    group = process_group_of(members)
    owner = group if members.name else world()
    if owner is None or members.own != dist.get_rank():
        raise RuntimeError(
            f"the group of ranks {list(members.ranks)} has been destroyed since this call was "
            "recorded or compiled; after re-creating groups, call torch.compiler.reset()"
        )
    weakref.finalize(owner, _release_destroyed).atexit = False
    store: Any = store_of(owner)
    user = group or owner
    timeouts = [timeout_of(backend_of(user, device)) for device in devices_of(user)]
    timeout = next(filter(None, timeouts), store.timeout.total_seconds())
    return Communicator(members, owner, store, timeout)


def _disown() -> None:
    """In a forked child, stop using the parent's groups. They are kept alive, because gloo's
    destructor would wait for threads that the child does not have.
    """
    global _lock
    _lock = threading.RLock()
    _inherited.extend([*live_groups, *_communicators.values()])
    _communicators.clear()
    bindings.clear()
    replay.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
