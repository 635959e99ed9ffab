"""Speaks up for a rank that has long been waiting inside torch.distributed.

Not every wait there takes a timeout, so a thread watches them. A wait only notes its start.
"""

import contextlib
import functools
import os
import threading
import time
from typing import NamedTuple, TypeVar

from torch.distributed import ProcessGroup

from .. import errors
from .._torch.groups import backend_of, devices_of, timeout_of

_Watched = TypeVar("_Watched", bound="Watched")


class Waiter(NamedTuple):
    """Who waits, and for whom, in global ranks."""

    rank: int
    ranks: tuple[int, ...]
    peers: tuple[int, ...]
    timeout: float  # Unless the process group has its own.
    call: str = "a transfer"


class Watched:
    """Encloses something that may last long. Meanwhile a thread calls `look` about every second."""

    def __enter__(self: _Watched) -> _Watched:
        _start_watching(os.getpid())
        _starts[self] = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        _starts.pop(self, None)

    def look(self, seconds: float) -> bool:
        """It has lasted this long. Return whether to go on looking."""
        raise NotImplementedError


class Wait(Watched):
    """Encloses one wait for the peers."""

    group: ProcessGroup | None = None  # Set it once the process group is connected.

    def __init__(self, waiter: Waiter) -> None:
        self.waiter = waiter

    def look(self, seconds: float) -> bool:
        if seconds < errors.LONG_WAIT_SECONDS:
            return True
        waiter, timeout = self.waiter, self.waiter.timeout
        if group := self.group:
            with contextlib.suppress(AttributeError, IndexError, RuntimeError):
                timeout = timeout_of(backend_of(group, devices_of(group)[0])) or timeout
        where = f"rank {waiter.rank}, in {waiter.call} of group {list(waiter.ranks)}"
        if len(waiter.peers) > 1:
            where += ", where torch.distributed does not tell who is late"
        errors.say_long_wait(where, waiter.peers, timeout)
        return False


_starts: dict[Watched, float] = {}


@functools.cache
def _start_watching(process: int) -> None:
    with contextlib.suppress(RuntimeError):  # None starts at exit, where a call must still run.
        threading.Thread(target=_watch, name="all_reduce_hbm waits", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(min(1, errors.LONG_WAIT_SECONDS / 4))
        _look_at_all()


def _look_at_all() -> None:
    """A function of its own, so that the sleeping thread holds no process group."""
    for watched, start in _starts.copy().items():
        if watched in _starts and not watched.look(time.monotonic() - start):
            _starts.pop(watched, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_starts.clear)
