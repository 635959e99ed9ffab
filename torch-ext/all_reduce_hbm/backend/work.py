"""The handles that the backend's collectives return."""

import atexit
import concurrent.futures
import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..core.communicator import Communicator
from ..core.queue import Job
from ..errors import CollectiveTimeoutError

EXIT_SECONDS = 0.5

_communicators: weakref.WeakSet[Communicator] = weakref.WeakSet()
watch_at_exit = _communicators.add


@atexit.register
def _finish_or_abandon() -> None:
    """A rank that exits with a call that nobody answers must not keep its peers waiting."""
    for communicator in list(_communicators):
        if not communicator.turns.close(EXIT_SECONDS):
            communicator.abandon()
            communicator.turns.close(EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_communicators.clear)


class Finished(dist.Work):
    """A call that has already succeeded. `result` is its output tensors."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self._result = result

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Any:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Any:
        return self._result

    def get_future(self) -> torch.futures.Future:
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(self._result)
        return future


class Queued(Finished):
    """A call that is in its group's queue, or has been."""

    def __init__(self, job: Job, communicator: Communicator) -> None:
        super().__init__(None)
        self._job, self._communicator = job, communicator

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout and timeout > timedelta(0) else None
        try:
            if seconds is None:  # Running it here saves waking the worker, and being woken.
                self._communicator.turns.run_pending(until=self._job)
            self._job.outcome.result(seconds)
        except concurrent.futures.TimeoutError:
            self._communicator.abandon()
            raise CollectiveTimeoutError(
                f"a call of group {list(self._communicator.members.ranks)} did not finish within "
                f"the {seconds:g} s given to it; check that every member makes it"
            ) from None
        except KeyboardInterrupt:
            self._communicator.abandon()
            raise
        return True

    def is_completed(self) -> bool:
        return self._job.outcome.done()

    def exception(self) -> Any:
        return self._job.outcome.exception() if self._job.outcome.done() else None

    def result(self) -> Any:
        self.wait()
        return self._job.outcome.result()

    def get_future(self) -> torch.futures.Future:
        # An error must come from a callback: C++ waiters such as DDP do not see set_exception().
        done: torch.futures.Future = torch.futures.Future()
        job = self._job
        future = done.then(lambda _: job.outcome.result())
        job.released.add_done_callback(lambda _: done.set_result(None))
        return future
