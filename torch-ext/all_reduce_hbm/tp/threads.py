"""Lets one thread at a time run a group's models, and keeps the ranks in step when more try.

Threads come in another order on each rank. A call that waits for the lock still meets the other
ranks once, and raises on all of them if their calls differ. A call that arrives during `generate`
would wait long, so it is refused at once. Its twin on another rank may arrive too late for that, so
at the end of `generate` the ranks compare how many calls they have refused, and catch up.
"""

import contextlib
import threading
from collections.abc import Iterator

from ..core.group import Ranks, members_of
from .exchange import meet

_ONE_THREAD = (
    "another thread was running a sharded model of this group. The ranks could not tell whose sums "
    "belong together, so make the calls from one thread, in the same order on all ranks; to serve "
    "several requests at once, put them in one batch"
)


class Threads:
    def __init__(self) -> None:
        self._running, self._counting = threading.RLock(), threading.Lock()
        self._refuses = False
        self._refused = 0  # Calls that this rank has refused.
        self._most_refused = 0  # The same for the rank that had refused most.

    @contextlib.contextmanager
    def alone(self, may_wait: bool) -> Iterator[None]:
        """A call that will not be compared with the other ranks' must not wait."""
        if not self._running.acquire(blocking=False):
            with self._counting:
                if self._refuses or not may_wait:
                    self._refused += self._refuses
                    raise RuntimeError(_ONE_THREAD)
            self._running.acquire()
        try:
            if self._refused < self._most_refused:
                self._refused += 1
                raise RuntimeError(_ONE_THREAD)
            yield
        finally:
            self._running.release()

    @contextlib.contextmanager
    def refusing(self, ranks: Ranks) -> Iterator[None]:
        """For a long call, inside `alone`. All ranks call."""
        was_refusing, self._refuses = self._refuses, True
        try:
            yield
        finally:
            with self._counting:
                self._refuses = was_refusing
        if not was_refusing:
            (counts,) = meet(ranks, "finish generating", self._refused)
            self._most_refused = max(counts)


_groups: dict[tuple[tuple[int, ...], str], Threads] = {}  # By a group's ranks and name.


def threads_of(ranks: Ranks) -> Threads:
    members = members_of(ranks)
    return _groups.setdefault((members.ranks, members.name), Threads())
