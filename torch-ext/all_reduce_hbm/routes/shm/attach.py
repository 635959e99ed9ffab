"""Finds out, by attaching, which of a group's ranks share a host, and starts their engines.

A rank that can reach no earlier rank's mailbox is a *leader*. It makes a segment and sends it to
the later ranks that it can reach. Those are its host, whatever their hostnames say.
"""

import array
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import errors
from ...errors import FirstFailure, by_rank
from . import courier, heap, native, placement, tuning
from .faults import say_waiting
from .route import ShmRoute
from .segment import Mailbox, Segment, reachable, send

Card = dict[str, Any]


class Attached(NamedTuple):
    hosts: list[list[int]]  # For each, its ranks' indices in the group.
    route: ShmRoute | None  # None if this rank is alone on its host.
    problems: str = ""  # With any, there are no hosts and no route.


class Attacher:
    """Holds this rank's mailbox open for the length of a handshake."""

    def __init__(self, ranks: tuple[int, ...], rank: int, failure: FirstFailure) -> None:
        self._ranks, self._rank, self._failure = ranks, rank, failure
        self._segment: Segment | None = None
        self._mailbox: Mailbox | None = None
        self.card: Card = {"problem": native.problem()}
        if native.core is None:
            return
        try:
            self._mailbox = Mailbox(len(ranks))
        except OSError as error:
            self.card["problem"] = f"cannot open a socket for the segment ({error})"
            return
        self.card.update(
            protocol=native.core.PROTOCOL,
            mailbox=self._mailbox.name,
            cores=hex(placement.mask_of(placement.cores())),
            home=hex(placement.mask_of(placement.home())),
        )

    def close(self) -> None:
        if self._mailbox:
            self._mailbox.close()
        self._segment = None

    def attach(
        self, cards: list[Card], share: Callable[[Any], list[Any]], timeout: float, isa: str | None
    ) -> Attached:
        """Every member calls this, and all get the same hosts and problems."""
        problems = self._problems(cards)
        if not problems and len(set(versions := [card["protocol"] for card in cards])) > 1:
            found = by_rank(self._ranks, versions)
            problems = f"the ranks differ in protocol version ({found}); install one release on all"
        if problems:
            return Attached([], None, problems)

        offers = share(_guarded(lambda: self._offer(cards)))
        if problems := self._problems(offers):
            return Attached([], None, problems)
        led = [offer for offer in offers if offer["host"]]
        hosts = [offer["host"] for offer in led]
        if sorted(rank for host in hosts for rank in host) != list(range(len(cards))):
            return Attached([], None, "the ranks disagree on which of them share a host")

        offer = next(offer for offer in led if self._rank in offer["host"])
        if problems := self._problems(share(_guarded(lambda: self._join(offer)))):
            return Attached([], None, problems)
        return Attached(hosts, self._start(offer, cards, timeout, isa))

    def _problems(self, messages: list[Card]) -> str:
        return by_rank(self._ranks, [message.get("problem") for message in messages])

    def _offer(self, cards: list[Card]) -> Card:
        mailboxes = [card["mailbox"] for card in cards]
        if any(map(reachable, mailboxes[: self._rank])):
            return {"host": []}
        later = [rank for rank in range(self._rank + 1, len(cards)) if reachable(mailboxes[rank])]
        host = [self._rank, *later]
        if not later:
            return {"host": host}
        if len(host) > native.core.MAX_RANKS:
            return {"problem": f"more than {native.core.MAX_RANKS} ranks share its host"}
        nbytes = _segment_bytes(len(host), tuning.SLOT_BYTES)
        self._segment = Segment.create(nbytes, native.core.header_bytes(0))
        for rank in later:
            send(self._segment, mailboxes[rank])
        cores = _masks(cards, host, "cores")
        return {
            "host": host,
            "token": self._segment.token,
            "slot_bytes": tuning.SLOT_BYTES,
            "heap_bytes": heap.heap_bytes(len(host)),
            "tuning": tuning.tuning(
                size=len(host),
                lanes=min(placement.fair_shares(cores)),
                crowded=0 in placement.fair_shares(_masks(cards, host, "home")),
                caches=placement.last_caches(functools.reduce(operator.or_, cores)),
            ),
        }

    def _join(self, offer: Card) -> Card:
        host = offer["host"]
        if len(host) > 1 and self._mailbox:
            header, area = native.core.header_bytes, 2 * offer["slot_bytes"]
            if self._segment is None:
                nbytes = _segment_bytes(len(host), offer["slot_bytes"])
                self._segment = self._mailbox.collect(offer["token"], nbytes)
            index = host.index(self._rank)
            self._segment.reserve(header(index), header(index + 1) - header(index))
            self._segment.claim(index, header(len(host)) + index * area, area)
        return {}

    def _start(
        self, offer: Card, cards: list[Card], timeout: float, isa: str | None
    ) -> ShmRoute | None:
        if self._segment is None:
            return None
        host = offer["host"]
        ranks, area = [self._ranks[rank] for rank in host], 2 * offer["slot_bytes"]
        index = host.index(self._rank)
        share = placement.fair_shares(_masks(cards, host, "cores"))[index]
        team = "GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads"
        engine = native.core.Engine(
            segment=self._segment,
            address=self._segment.address,
            descriptor=self._segment.descriptor,
            rank=index,
            size=len(host),
            slot_bytes=offer["slot_bytes"],
            tuning=array.array("Q", offer["tuning"]).tobytes(),
            timeout=timeout,
            crowded=placement.fair_shares(_masks(cards, host, "home"))[index] == 0,
            isa=native.isas(isa)[0],
            openmp=tuple(native.openmp_address(name) if share > 1 else 0 for name in team),
            count_threads=torch.get_num_threads,
            long_wait=errors.LONG_WAIT_SECONDS,
            say_long_wait=functools.partial(say_waiting, ranks, index),
        )
        sizes = area, offer["heap_bytes"]
        return ShmRoute(engine, self._segment, ranks, index, *sizes, timeout, self._failure)


def _segment_bytes(size: int, slot_bytes: int) -> int:
    """The header, each rank's two slots, and then each rank's rings."""
    return native.core.header_bytes(size) + size * (2 * slot_bytes + courier.area_bytes(size))


def _masks(cards: list[Card], host: list[int], name: str) -> list[int]:
    return [int(cards[rank][name], 16) for rank in host]


def _guarded(action: Callable[[], Card]) -> Card:
    try:
        return action()
    except (OSError, MemoryError) as error:
        return {"problem": f"cannot get or attach shared memory ({error!r})"}
