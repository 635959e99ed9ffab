"""Finds a group's communicator, and lets go of it when its process group goes.

Process groups are only held weakly: a destroyed one must be free to close its store and sockets.
"""

import os
import threading
import weakref
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import replay
from .communicator import Communicator
from .groups import Members, process_group_of

_communicators: dict[tuple[str, tuple[int, ...]], Communicator] = {}
_lock = threading.RLock()
_inherited: list[object] = []  # In a forked child: the parent's world and communicators.


def communicator_of(members: Members) -> Communicator:
    found = _communicators.get((members.name, members.ranks))
    if found is not None and found.owner() in c10d._world.pg_map:
        return found
    with _lock:
        release_destroyed()
        key = members.name, members.ranks
        if key not in _communicators:
            _communicators[key] = _new_communicator(members)
        return _communicators[key]


def release_destroyed(also: Communicator | None = None) -> None:
    for key, communicator in list(_communicators.items()):
        if communicator is also or communicator.owner() not in c10d._world.pg_map:
            _communicators.pop(key, None)
            communicator.turns.close()
    replay.forget()


def refuse_forked_child(group: object) -> None:
    if any(group is inherited for inherited in _inherited):
        raise RuntimeError(
            f"process {os.getpid()} is a forked child of a rank, such as a DataLoader worker, and "
            "cannot use its parent's groups; call collectives in the rank's own process"
        )


def _new_communicator(members: Members) -> Communicator:
    world = c10d._get_default_group()
    refuse_forked_child(world)
    group = process_group_of(members)
    owner = group if members.name else world
    if owner is None or members.ranks[members.rank] != dist.get_rank():
        raise RuntimeError(
            f"the group of ranks {list(members.ranks)} has been destroyed since this call was "
            "recorded or compiled; after re-creating groups, call torch.compiler.reset()"
        )
    weakref.finalize(owner, release_destroyed).atexit = False
    built_in = getattr(owner, "communicator", None)
    if members.name and isinstance(built_in, Communicator):
        return built_in
    store = c10d._get_process_group_store(owner)
    return Communicator(members, owner, store, _timeout_of(group or world, store))


def _timeout_of(group: ProcessGroup, store: Any) -> float:
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None and hasattr(options, "_timeout"):
            return options._timeout.total_seconds()
    return store.timeout.total_seconds()


def _disown() -> None:
    """They are kept alive, because gloo's destructor would wait for threads the child lacks."""
    global _lock
    _lock = threading.RLock()
    _inherited.extend([*c10d._world.pg_map, *_communicators.values()])
    _communicators.clear()
    replay.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
