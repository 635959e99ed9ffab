"""The handles that the backend's asynchronous calls return."""

import contextlib
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._torch.backend import Received, holds, source_rank_of
from .._torch.compiler import never_compiled
from ..errors import CollectiveTimeoutError
from ..routes.shm.courier import Courier
from ..routes.waits import Wait, Waiter
from .queue import Job, Queue, Step, take_steps

Arrange = Callable[[list[Tensor]], list]  # From a call's outputs to the value of gloo's future.


@never_compiled
class Finished(dist.Work):
    """A call that has already succeeded. It has no __init__, which would double its cost."""

    outputs: list[Tensor] = []  # noqa: RUF012
    arrange: Arrange = list

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> Future:
        future: Future = Future()
        future.set_result(self.arrange(self.outputs))
        return future


@never_compiled
class Queued(Finished):
    """A call that is in its group's queue, or has been."""

    job: Job
    queue: Queue
    limit: float | None = None  # The call's own timeout, if it had to wait behind other calls.
    future: Future | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds, queue = _seconds(timeout), self.queue
        try:
            over = queue.wait(self.job, seconds or self.limit)
        except (KeyboardInterrupt, SystemExit):
            queue.communicator.abandon()
            raise
        if not over:
            members = queue.communicator.members
            late = (
                f"rank {members.own} timed out after {seconds or self.limit:g} s on a call of "
                f"group {list(members.ranks)}"
            )
            if not seconds:
                cure = "behind an earlier one. Check that every member makes both."
                queue.communicator.fail(CollectiveTimeoutError(f"{late}, {cure}"))
            queue.overdue = self.job
            raise CollectiveTimeoutError(
                f"{late}, which is still pending. Check that every member makes it; then wait "
                "again, or destroy the group."
            )
        if self.job.error:
            raise self.job.error
        return True

    def is_completed(self) -> bool:
        if not self.job.done:
            self.queue.hurry()
        return self.job.done

    def get_future(self) -> Future:
        job = self.job
        if self.future is None:
            self.future, complete = _deferred(partial(_value, job, self.arrange, self.outputs))
            job.claimed = True
            job.when_done.append(complete)
            if job.done:
                take_steps(job.when_done)
            elif not holds(self.queue.turn):  # A future is waited for in C++, which runs no job.
                self.queue.hurry()
        return self.future


@never_compiled
class Sent(Finished):
    """Stands for all of a group's sends that were over at once."""

    unwaited = 0

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.unwaited -= self.unwaited > 0
        return True


@never_compiled
class Message(Finished):
    """A send or a receive that the courier has been given."""

    courier: Courier
    transfer: bytearray
    title: str
    peer: int  # Negative for a receive from any rank, until that has arrived.
    seconds: float
    end_profile: Step | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        room, seconds = self.outputs[0].nbytes, _seconds(timeout) or self.seconds
        self.peer = self.courier.wait(self.transfer, self.title, room, self.peer, seconds)
        if self.end_profile:
            vars(self).pop("end_profile")()
        return True

    def is_completed(self) -> bool:
        return self.courier.core.poll(self.transfer)

    def source_rank(self) -> int:
        self.wait()
        return self.peer

    def get_future(self) -> Future:
        future, complete = _deferred(self._value)

        def watch() -> None:
            with contextlib.suppress(RuntimeError):  # The future's own wait raises it again.
                self.wait()
            complete()

        if self.is_completed():
            complete()
        else:
            threading.Thread(None, watch, "all_reduce_hbm", daemon=True).start()
        return future

    def _value(self) -> Received:
        self.wait()
        return Received(self.outputs, self.peer)


@never_compiled
class GlooMessage(Message):
    """A send or a receive that gloo has. A second wait for gloo's own handle would never end."""

    def __init__(self, work: dist.Work, waiter: Waiter, outputs: list[Tensor], peer: int) -> None:
        super().__init__()
        self._work, self._waiter, self.outputs, self.peer = work, waiter, outputs, peer
        self._lock = threading.Lock()
        self._outcome: list[RuntimeError | None] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        with self._lock:
            if not self._outcome:
                try:
                    with Wait(self._waiter):
                        self._work.wait(timeout or timedelta())
                    self.peer = source_rank_of(self._work) if self.peer < 0 else self.peer
                    self._outcome.append(None)
                except RuntimeError as error:
                    self._outcome.append(error)
        if self._outcome[0]:
            raise self._outcome[0]
        return True

    def is_completed(self) -> bool:
        return bool(self._outcome)


def _deferred(value: Callable[[], object]) -> tuple[Future, Step]:
    """Return a future of value(), and what completes it.

    The value comes from a callback, because C++ waiters such as DDP see an error that a callback
    raises, but not one from set_exception().
    """
    gate: Future = Future()
    return gate.then(lambda _: value()), partial(gate.set_result, None)


def _value(job: Job, arrange: Arrange, outputs: list[Tensor]) -> list:
    if job.error:
        raise job.error
    return arrange(outputs)


def _seconds(timeout: timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout and timeout > timedelta(0) else None
