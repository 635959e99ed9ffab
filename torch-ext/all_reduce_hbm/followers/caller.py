"""The caller's side: it sends each call to all followers, and waits for all their answers.

The caller is not a rank. So it keeps its own cores, threads and torch.distributed, and whatever
interrupts it cannot leave a collective half done. One thread owns the sockets, and serves the calls
in turn. Signals are handled on the main thread, so they never split a message either.
"""

import array
import contextlib
import ctypes
import itertools
import math
import os
import queue
import select
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from .. import errors
from ..errors import CollectiveError, PeerLostError
from . import follower, wire
from .cores import Share
from .process import Process

_Result = TypeVar("_Result")
_LOG_MILLISECONDS = 250  # How often a long call's output is passed on.


class _Request(NamedTuple):
    message: wire.Message
    box: "queue.SimpleQueue[wire.Message | str]"  # For the answer, or for why there is none.


class Handle:
    """Stands for an object that every follower holds. In a call's arguments it becomes that."""

    def __init__(self, owner: "Followers", number: int) -> None:
        self.owner, self.number = weakref.ref(owner), number

    def __reduce__(self) -> tuple[Callable[[int], object], tuple[int]]:
        return follower.look_up, (self.number,)


class Followers:
    """A world of ranks, one for each share of the cores. They end when this object is dropped."""

    def __init__(self, shares: Sequence[Share], backend: str) -> None:
        self._pid, self._numbers = os.getpid(), itertools.count()
        self._handles: dict[weakref.ref[Handle], int] = {}
        self._dropped: queue.SimpleQueue[weakref.ref[Handle]] = queue.SimpleQueue()
        self._server = _Server()
        self.close = weakref.finalize(self, self._server.stop, self._pid)
        self.close.atexit = False  # The kernel ends them then, after the program's last use.
        threading.Thread(target=self._server.run, args=(shares, backend), daemon=True).start()

    def call(self, function: Callable[..., _Result], *args: object) -> _Result:
        """Run `function(*args)` on every rank, and return rank 0's result. All are pickled."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                f"this model's ranks follow process {self._pid}, and cannot follow its forked "
                "child; load the model in the process that uses it"
            )
        call, dropped = wire.pack((function, args)), array.array("Q")
        with contextlib.suppress(queue.Empty):
            while not self._dropped.empty():
                dropped.append(self._handles.pop(self._dropped.get_nowait()))
        request = _Request([memoryview(dropped.tobytes()), *call], queue.SimpleQueue())
        self._server.requests.put(request)
        answer = request.box.get()
        if isinstance(answer, str):
            raise PeerLostError(answer)
        if answer[0]:
            raise _raised(wire.unpack(answer[1:]))
        return wire.unpack(answer[1:])

    def handle(self) -> Handle:
        """A place in `follower.held`. It is emptied with the first call after the handle's end."""
        handle = Handle(self, next(self._numbers))
        # A callback written in Python would swallow a Ctrl-C that arrives while it runs.
        self._handles[weakref.ref(handle, self._dropped.put)] = handle.number
        return handle

    def keep(self, function: Callable[..., object], *args: object) -> Handle:
        """As `call`, but each rank keeps its result."""
        handle = self.handle()
        self.call(follower.keep, handle.number, function, *args)
        return handle


def _raised(failure: follower.Failure) -> Exception:
    failure.error.__cause__ = Exception(f"in a rank of the model:\n{failure.traceback}")
    return failure.error


class _Server:
    """It holds no reference to its `Followers`, which could then never be dropped."""

    def __init__(self) -> None:
        self.requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self.processes: list[Process] = []
        self.stopping = False
        self._current_core = ctypes.CDLL(None).sched_getcpu

    def stop(self, pid: int) -> None:
        if os.getpid() == pid:  # A forked child's copy must leave them alone.
            self.stopping = True
            self.requests.put(None)

    def run(self, shares: Sequence[Share], backend: str) -> None:
        request = None
        try:
            with tempfile.TemporaryFile() as store:
                for rank, share in enumerate(shares):
                    self.processes.append(
                        Process(rank, len(shares), share, backend, store.fileno())
                    )
            while request := self.requests.get():
                request.box.put(self._exchange(request.message))
                request = None  # Its tensors need not stay while the model is idle.
        except Exception as error:
            reason = (
                str(error) if isinstance(error, PeerLostError) else f"the ranks failed: {error!r}"
            )
            if request:
                request.box.put(reason)
        else:
            return
        finally:
            for process in self.processes:
                process.close()
        while request := self.requests.get():
            request.box.put(reason)

    def _exchange(self, message: wire.Message) -> wire.Message:
        """Return the first failure, or rank 0's answer. Raise if the ranks cannot go on."""
        waiting, sockets, core = {}, select.poll(), self._current_core()
        # The rank on this thread's own core is woken last, since it pushes this thread aside.
        for process in sorted(self.processes, key=lambda each: core in each.cores):
            with contextlib.suppress(ConnectionError):  # Its end shows when we read, below.
                wire.send(process.socket, message)
            waiting[process.socket.fileno()] = process
            sockets.register(process.socket, select.POLLIN)
        answers: dict[int, wire.Message] = {}
        failed, deadline = None, math.inf
        while waiting and not self.stopping and time.monotonic() < deadline:
            ready = sockets.poll(_LOG_MILLISECONDS)
            for descriptor, _ in ready:
                sockets.unregister(descriptor)
                process = waiting.pop(descriptor)
                try:
                    answers[process.rank] = wire.receive(process.socket)
                except ConnectionError:
                    raise PeerLostError(process.describe_end()) from None
                if answers[process.rank][0] and failed is None:
                    # A bad request fails on all ranks alike. If not, the rest wait in a collective.
                    failed, deadline = process.rank, time.monotonic() + errors.LONG_WAIT_SECONDS
            if not ready:
                self._show_logs()
        self._show_logs()
        if failed is None:
            return answers.get(0, [])
        failure = wire.unpack(answers[failed][1:])
        if waiting or isinstance(failure.error, CollectiveError):
            raise PeerLostError(
                f"rank {failed} of this model failed in a way that left the ranks out of step, so "
                f"they were ended; load the model again. Its error:\n{failure.traceback}"
            )
        return answers[failed]

    def _show_logs(self) -> None:
        for process in self.processes:
            process.show_log()
