"""Runs one group's collectives first in, first out.

An asynchronous call is a *job*. One thread at a time has the *turn*: it runs the first job, and
then completes the job's future. So that future's callbacks run before any later job, and a call
that one of them makes runs at once. A callback that is attached to a finished future runs in the
thread that attaches it, which is the same point of the order.

Waking a thread takes longer than a small call, so whoever waits for a job runs it, and the worker
thread leaves new jobs alone for a moment. That decides only which thread runs a job, never when in
the order.
"""

import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable

from .. import errors
from .._torch.backend import holds
from .._torch.calls import are_transforms_active, is_tracing
from ..core.communicator import Communicator
from ..routes.waits import Watched

# How long the worker leaves a job to its caller. It grows while callers run their own jobs, because
# each look at the queue disturbs them.
SHORTEST_NAP, LONGEST_NAP = 0.001, 0.004

Step = Callable[[], object]


class Job:
    done = False  # Whether it has run.
    over = False  # Whether its future's callbacks have also returned.
    claimed = False  # Whether anybody has waited for it, or asked for its future.
    error: BaseException | None = None

    def __init__(self, action: Step, may_refuse: bool) -> None:
        """`may_refuse` says that the action's errors leave all ranks in step, as gloo's do."""
        self.action, self.may_refuse = action, may_refuse
        self.when_done: list[Step] = []  # Completes its future.
        self.when_over: list[Step] = []  # Wakes those who wait for it.

    def finish(self) -> None:
        self.done, self.action = True, int  # The action holds the call's tensors.
        take_steps(self.when_done)
        self.over = True
        take_steps(self.when_over)


def take_steps(steps: list[Step]) -> None:
    """Each step is taken once, even if two threads call this at the same time."""
    while steps:
        try:
            step = steps.pop()
        except IndexError:
            return
        step()


class Queue:
    def __init__(self, communicator: Communicator, warns_of_polling: bool) -> None:
        self.communicator, self.turn = communicator, communicator.lock
        self.pending: deque[Job] = deque()  # A job stays here until it is over.
        self.overdue: Job | None = None  # The last one that a wait has timed out on.
        self._warns_of_polling = warns_of_polling
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._worker: threading.Thread | None = None
        self._asleep = self._busy = self._hurried = self._closed = False

    def submit(self, action: Step, may_refuse: bool) -> Job:
        if not self._worker:
            worker = threading.Thread(None, self._work, "all_reduce_hbm", daemon=True)
            worker.start()  # It can fail, and a call that raises must not be in the queue.
            self._worker = worker
        job, self._busy = Job(action, may_refuse), True
        self.pending.append(job)
        if self._asleep:
            self._bell.put(None)
        return job

    def hurry(self) -> None:
        """Have the worker run what is pending, now."""
        if not self._hurried:
            self._hurried = True
            self._bell.put(None)

    def wait(self, job: Job, seconds: float | None = None) -> bool:
        """Return whether the job is over. With no time limit, this thread runs it if it can."""
        job.claimed = True
        if holds(self.turn):  # This is a callback, perhaps of the job itself.
            if job.done:
                return True
        elif seconds is None and not (is_tracing() or are_transforms_active()):
            while not job.over and self._help():
                pass
        if not job.over:
            job.when_over.append((over := threading.Event()).set)
            self.hurry()
            return job.over or over.wait(seconds and min(seconds, threading.TIMEOUT_MAX))
        return True

    def close(self, seconds: float = 0) -> None:
        """Let the worker end once the queue is empty, and wait this long for that."""
        self._closed = True
        self.hurry()
        if self._worker and seconds:
            self._worker.join(seconds)

    def _help(self) -> bool:
        """Run the first job if the turn is free, and return whether that was so.

        A job with a future is left to the worker: in this thread, its callbacks would run under
        the caller's autocast and grad modes.
        """
        try:
            if not self.turn.acquire(False) or not self.pending or self.pending[0].when_done:
                return False
            job = self._run_first()
        finally:
            try:  # noqa: SIM105  (Ctrl-C can strike after any call, so this must be the first.)
                self.turn.release()
            except RuntimeError:
                pass
        if job.error and not isinstance(job.error, Exception):
            raise job.error
        return True

    def _run_first(self) -> Job:
        job = self.pending[0]
        try:
            job.action()
        except BaseException as error:
            job.error = job.error or error
            if not (job.may_refuse and isinstance(error, RuntimeError)):
                # Otherwise this rank's next job would meet the peers' part of this one.
                self.communicator.failure.keep(error)
                self.communicator.abandon()
        if job.when_done:
            with _Callbacks(self):
                job.finish()
        else:
            job.finish()
        self.pending.popleft()
        return job

    def _work(self) -> None:
        """While jobs keep coming it only naps, so that nobody has to wake it."""
        nap = SHORTEST_NAP
        while self.pending or not self._closed:
            self._asleep = not (self._busy or self._hurried)
            if self._asleep and not self.pending:
                self._bell.get()
                nap = SHORTEST_NAP
            self._asleep = self._busy = False
            first = self._first()
            if not self._hurried:
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=nap)
            nap = min(2 * nap, LONGEST_NAP)
            if self._hurried or (first and first is self._first()):
                while not self._bell.empty():
                    self._bell.get()
                self._hurried, nap = False, SHORTEST_NAP
                self._drain()
            del first

    def _first(self) -> Job | None:
        try:
            return self.pending[0]
        except IndexError:
            return None

    def _drain(self) -> None:
        while self.pending:
            with self.turn:
                job = self._run_first() if self.pending else None
            if job and self._warns_of_polling and not job.claimed:
                _Unclaimed(job).__enter__()


class _Callbacks(Watched):
    """Encloses a job's callbacks. One that waits for a later job would wait for ever."""

    said = False

    def __init__(self, queue: Queue) -> None:
        self.queue = queue

    def look(self, seconds: float) -> bool:
        communicator = self.queue.communicator
        later = [job for job in self.queue.pending.copy() if not job.done]
        text = (
            f"on rank {communicator.members.own}, a future's callback has held up the later calls "
            f"of group {list(communicator.members.ranks)} for {{:g}} s. They run once it returns, "
            "so a callback must not wait for them, nor for a thread that does."
        )
        if later and seconds >= communicator.timeout:
            error = errors.CollectiveTimeoutError(text.format(communicator.timeout))
            communicator.failure.keep(error)
            communicator.abandon()
            for job in later:
                job.error = error
                threading.Thread(target=job.finish, daemon=True).start()  # Callbacks may block.
        elif later and seconds >= errors.LONG_WAIT_SECONDS and not self.said:
            self.said = True
            errors.say(text.format(errors.LONG_WAIT_SECONDS))
        return True


class _Unclaimed(Watched):
    """A finished job whose handle is kept but not used, as in a loop on `is_completed()`."""

    def __init__(self, job: Job) -> None:
        self.job = weakref.ref(job)

    def look(self, seconds: float) -> bool:
        if (job := self.job()) is None or job.claimed:
            return False
        if seconds >= errors.LONG_WAIT_SECONDS:
            errors.warn_once(
                "an asynchronous call finished long ago, and nobody has waited for it. If the "
                "program polls work.is_completed(), this torch never passes that on to our "
                "backend, so it stays False. Poll work.get_future().done(), or use torch 2.16."
            )
        return seconds < errors.LONG_WAIT_SECONDS
