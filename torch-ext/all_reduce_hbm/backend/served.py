"""Our state for one process group, from its creation to its end."""

import atexit
import ctypes
import os
import sys
import time
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from .._torch.backend import holds
from .._torch.groups import around_gloo, timeout_of
from ..core import registry
from ..core.communicator import Communicator, counts
from ..core.group import Members
from ..errors import CollectiveError, say
from ..routes.shm.courier import Courier
from ..routes.waits import Waiter
from .queue import Queue, Step
from .work import Finished, Message, Queued, Sent

EXIT_SECONDS = 0.5
OVERLAPPED_BYTES = 1 << 20  # From this size, a call is worth waking the worker for at once.

RECEIVING: set[Courier] = set()  # Those that may have a receive open.
_open: set["Served"] = set()


class Served:
    backend: object = None  # Kept alive until the group ends.

    def __init__(self, gloo: dist.ProcessGroupGloo, store: dist.Store, polls: bool) -> None:
        """All members wait for each other here, since a send cannot wait for them later.

        `polls` says whether this torch passes `is_completed` on to our handles.
        """
        self.gloo, self.rank, self.size = gloo, gloo.rank(), gloo.size()
        ranks = gloo.options.global_ranks_in_group or range(self.size)
        self.members = Members(tuple(ranks), self.rank, gloo.options.group_name)
        self.communicator = Communicator(
            self.members, self, store, timeout_of(gloo), around_gloo(gloo, store)
        )
        self.queue, self.sent = Queue(self.communicator, not polls), Sent()
        self.shm = self.communicator.agreement().shm if self.size > 1 else None
        # There is no courier across hosts, or without the engine.
        self.courier = Courier(self.shm) if self.shm and self.shm.size == self.size else None
        self.closed = self.forked = False
        self.set_timeout(timeout_of(gloo))
        _open.add(self)

    def run(
        self, action: Step, outputs: list[Tensor], later: bool, may_refuse: bool = False
    ) -> Finished | None:
        """Run `action` after all earlier calls. Return None if it is over, and not for `later`."""
        queue = self.queue
        if (later or queue.pending) and not holds(queue.turn):
            work = Queued()
            work.job, work.queue, work.outputs = queue.submit(action, may_refuse), queue, outputs
            if later and outputs and outputs[0].numel() * outputs[0].itemsize >= OVERLAPPED_BYTES:
                queue.hurry()
            return work
        with queue.turn:
            action()
        if not later:
            return None
        finished = Finished()
        finished.outputs = outputs
        return finished

    def post(self, title: str, x: Tensor, peer: int, tag: int) -> Finished:
        """Start to send or receive `x`, which is plain. Messages are outside the queue's order."""
        courier, nbytes = self.courier, x.nbytes
        assert courier
        self.communicator.failure.repeat()
        counts["shm"] += 1
        if title != "send":
            transfer = courier.core.receive(x, x.data_ptr(), nbytes, peer, tag)
            RECEIVING.add(courier)
        elif (started := courier.core.send(x, x.data_ptr(), nbytes, peer, tag)) is not None:
            transfer = started
        else:
            self.sent.unwaited += 1
            return self.sent
        work = Message()
        work.courier, work.transfer, work.outputs = courier, transfer, [x]
        work.title, work.peer, work.seconds = title, peer, self.communicator.timeout
        return work

    def waiter(self, title: str, peer: int = -1) -> Waiter:
        """Describe a wait inside gloo. A negative `peer` stands for any."""
        members = self.members
        peers = (members.ranks[peer],) if peer >= 0 else members.peers
        return Waiter(members.own, members.ranks, peers, self._gloo_timeout, f"a {title}")

    def set_timeout(self, seconds: float) -> None:
        """Set the group's timeout. For the engine, ALL_REDUCE_HBM_TIMEOUT overrides it."""
        self._gloo_timeout = seconds
        self.communicator.timeout = self.communicator.settings.timeout or seconds
        self.limit(None)

    def limit(self, seconds: float | None) -> None:
        """Give the next calls this timeout, or with None the group's own again."""
        self.gloo.set_timeout(timedelta(seconds=seconds or self._gloo_timeout))
        if self.shm:
            self.shm.set_timeout(seconds or self.communicator.timeout)

    def close(self) -> None:
        """Finish the calls that have been made. Later ones go to gloo."""
        if self.closed or self.forked:
            return
        if self.is_overdue():
            self.communicator.abandon()
        try:
            if work := self.run(int, [], later=False):
                work.wait()
            if sys.exc_info()[1] is None:  # Otherwise the program is failing already.
                self.see_sends_off()
        finally:
            self._release()

    def _release(self) -> None:
        """Let go of the segment and the threads."""
        _open.discard(self)
        self.closed = True
        self.queue.close()
        if self.courier:
            RECEIVING.discard(self.courier)
            self.courier.close()
        self.leave()
        self.courier = self.shm = self.backend = None
        registry.release(self.communicator)

    def is_overdue(self) -> bool:
        return self.queue.overdue is not None and not self.queue.overdue.done

    def has_unreceived(self) -> bool:
        return self.courier is not None and self.courier.count_unreceived() > self.sent.unwaited

    def see_sends_off(self) -> None:
        """On gloo, a send is only over once it has been received. So wait for that now."""
        if self.courier and self.has_unreceived():
            self.leave()
            self.courier.await_receipts(self.sent.unwaited, self.communicator.timeout)

    def leave(self) -> None:
        """Look to the peers as if this process had ended."""
        if self.shm:
            self.shm.segment.release(self.shm.rank)


def catch_up() -> None:
    """As on gloo, what was sent before a collective is in its receive's tensor after it."""
    for courier in list(RECEIVING):
        RECEIVING.discard(courier)
        if courier.core.catch_up():
            RECEIVING.add(courier)


@atexit.register
def _finish() -> None:
    """As gloo does, finish the calls that nobody waited for, unless the program has crashed.

    Meanwhile, no peer may be kept waiting for a call that this rank will never make.
    """
    groups = list(_open)
    given_up = hasattr(sys, "last_value") or any(served.is_overdue() for served in groups)
    if any(served.queue.pending or served.has_unreceived() for served in groups):
        ends = {served: served.run(served.leave, [], later=False) for served in groups}
        deadline = time.monotonic() + EXIT_SECONDS
        for served in groups:
            served.queue.hurry()
        for served, end in ends.items():
            if isinstance(end, Queued):
                seconds = max(0.001, deadline - time.monotonic()) if given_up else None
                served.queue.wait(end.job, seconds)
    for served in groups:
        if any(not job.done for job in served.queue.pending.copy()):
            served.communicator.abandon()
        served.closed = True
        served.queue.close(EXIT_SECONDS)
    try:
        for served in () if given_up else groups:
            served.see_sends_off()
    except CollectiveError as error:
        say(f"{type(error).__name__}: {error}")
        libc = ctypes.CDLL(None)  # Python's exit status is settled, so fail once it has cleaned up.
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _disown() -> None:
    """In a forked child, refuse every call, and finish none at exit."""
    RECEIVING.clear()
    while _open:
        served = _open.pop()
        served.forked, served.courier, served.shm = True, None, None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
