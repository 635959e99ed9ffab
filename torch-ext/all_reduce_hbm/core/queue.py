"""Puts one group's calls in a single order, whichever thread makes or runs them.

The lock is only ever taken by a plain `with`, which Ctrl-C cannot leave holding it.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

_Result = TypeVar("_Result")

WORKERS = 2  # As in gloo: one can run calls while the other is held up in a user's callback.


class Job(NamedTuple):
    action: Callable[[], object]
    outcome: Future[Any]  # Set within the job's turn.
    released: Future[None]  # Set after the turn, so that its callbacks may make calls.


class Turns:
    def __init__(self) -> None:
        self.lock: Any = threading.RLock()
        self.pending: deque[Job] = deque()
        self.last: Future[Any] | None = None  # The outcome of the latest job,
        self.overdue: Future[Any] | None = None  # and of one that its caller has timed out on.
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._in_callback = threading.local()

    def take(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` after all earlier calls, and before any later one. It may be nested."""
        if self.lock._is_owned():
            return action()
        while True:
            self.run_pending()
            with self.lock:
                if not self.pending:
                    return action()

    def submit(self, action: Callable[[], object]) -> Job:
        """Queue `action` for a worker thread, or for whichever thread needs it done sooner."""
        job, in_callback = Job(action, Future(), Future()), getattr(self._in_callback, "depth", 0)
        if len(self._workers) < WORKERS and not in_callback:
            worker = threading.Thread(None, self._work, "all_reduce_hbm", daemon=True)
            worker.start()  # It can fail, and a call that raises must not be in the queue.
            self._workers.append(worker)
        self.pending.append(job)
        self.last = job.outcome
        if in_callback:
            self.run_pending(job)  # The callback may wait for it, and hold up the last worker.
        else:
            self._wake.put(True)
        return job

    def run_pending(self, until: Job | None = None) -> None:
        while self.pending and not (until and until.outcome.done()) and not self.lock._is_owned():
            with self.lock:
                if not self.pending or (until and until.outcome.done()):
                    return
                job = self.pending.popleft()
                try:
                    job.outcome.set_result(job.action())
                except BaseException as error:
                    if not job.outcome.done():
                        job.outcome.set_exception(error)
            self._release(job)
            failure = job.outcome.exception()
            if failure is not None and not isinstance(failure, Exception):
                raise failure

    def close(self, seconds: float = 0) -> bool:
        """Let the workers end once the queue is empty. Return whether they did in time."""
        for _ in self._workers:
            self._wake.put(False)
        for worker in self._workers if seconds else ():
            worker.join(seconds / len(self._workers))
        return not any(worker.is_alive() for worker in self._workers)

    def _release(self, job: Job) -> None:
        depth = getattr(self._in_callback, "depth", 0)
        self._in_callback.depth = depth + 1
        try:
            job.released.set_result(None)
        finally:
            self._in_callback.depth = depth

    def _work(self) -> None:
        while self._wake.get():
            self.run_pending()
