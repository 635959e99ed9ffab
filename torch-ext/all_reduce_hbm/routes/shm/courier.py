"""Sends and receives between the ranks of one segment. courier.h describes how."""

import os
import threading
from typing import NoReturn

from ...errors import CollectiveError, MismatchError
from . import native
from .faults import explain_fault
from .route import ShmRoute

RINGS_BYTES = 1 << 20  # For all of a rank's rings. That leaves 4 KiB each among 256 ranks.


def area_bytes(size: int) -> int:
    """What each rank needs at the segment's end. It takes no memory until a courier is made."""
    return native.core.Courier.area_bytes(size, _ring_bytes(size))


class Courier:
    def __init__(self, route: ShmRoute) -> None:
        self._route, segment, area = route, route.segment, area_bytes(route.size)
        start = len(segment.memory) - route.size * area
        os.posix_fallocate(segment.descriptor, start + route.rank * area, area)
        self.core = native.core.Courier(
            route.engine, segment.address + start, _ring_bytes(route.size)
        )
        self._server = threading.Thread(None, self.core.serve, "all_reduce_hbm", daemon=True)
        self._server.start()

    def wait(
        self, transfer: bytearray, what: str, room: int, seconds: float, least: int = 0
    ) -> int:
        """Return the peer, once a message of `least` to `room` bytes has been moved."""
        outcome = self.core.wait(transfer, seconds)
        if outcome is not None and least <= outcome[1] <= room:
            return outcome[0]
        route = self._route
        route.failure.repeat()
        where = f"rank {route.ranks[route.rank]}, in a {what} of group {route.ranks}"
        if outcome is None:
            fault, reporter, flags = self.core.failure()
            self._fail(explain_fault(where, fault, reporter, flags, route.ranks, seconds))
        self._fail(
            MismatchError(
                f"{where}: rank {route.ranks[outcome[0]]} sends {outcome[1]} bytes to a tensor of "
                f"{room}. Both sides must pass the same size and dtype."
            )
        )

    def close(self) -> None:
        self.core.close()
        if self._server is not threading.current_thread():
            self._server.join()

    def _fail(self, error: CollectiveError) -> NoReturn:
        self._route.failure.keep(error)
        self._route.engine.abandon()
        raise error


def _ring_bytes(size: int) -> int:
    return 1 << (RINGS_BYTES // (size - 1)).bit_length() - 1
