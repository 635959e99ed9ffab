"""Puts one group's calls in a single order, whichever thread makes or runs them."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Turns:
    """`with turns:` waits for all earlier calls and keeps later ones out. It may be nested."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pending: deque[tuple[Callable[[], object], Future[Any]]] = deque()
        self._depth = 0
        self._notifying: int | None = None
        self._worker: ThreadPoolExecutor | None = None

    def __enter__(self) -> None:
        self.lock.acquire()
        try:
            if self.pending:
                self.run_pending()
        except BaseException:
            self.lock.release()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self.lock.release()

    def submit(self, job: Callable[[], object]) -> Future[Any]:
        """Queue `job` for a worker thread, or for whichever thread needs it done sooner."""
        future: Future[Any] = Future()
        self.pending.append((job, future))
        if self._notifying == threading.get_ident():
            # A callback submitted it and may wait for it, while it holds up the worker.
            self.run_pending()
        else:
            self._worker = self._worker or ThreadPoolExecutor(1, "all_reduce_hbm")
            self._worker.submit(self.run_pending)
        return future

    def run_pending(self, until: Future[Any] | None = None) -> None:
        while self.pending and not (until and until.done()):
            with self.lock:
                if self._depth or not self.pending or (until and until.done()):
                    return
                self._run(*self.pending.popleft())

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown(wait=False)

    def _run(self, job: Callable[[], object], future: Future[Any]) -> None:
        result, error = None, None
        self._depth += 1
        try:
            result = job()
        except BaseException as raised:
            error = raised
        self._depth -= 1
        outer, self._notifying = self._notifying, threading.get_ident()
        try:
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)
        finally:
            self._notifying = outer
        if error is not None and not isinstance(error, Exception):
            raise error
