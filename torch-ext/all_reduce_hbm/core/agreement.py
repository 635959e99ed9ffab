"""What a group's members settle on their first call for a type of device: its fast routes.

Anything that can differ between processes goes on a member's card. Every member sees all the
cards and draws the same conclusions, so no two can take different routes.
"""

import contextlib
import functools
import socket
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from ..errors import FirstFailure, by_rank, warn_of_fallback
from ..routes.base import Off, Route
from ..routes.dist import DistRoute
from ..routes.neuron import setup as neuron_setup
from ..routes.waits import Waiter
from .group import Members, process_group_of
from .rendezvous import Handshake
from .settings import PREFIX, Settings

if TYPE_CHECKING:
    from ..routes.shm.route import ShmRoute

Card = dict[str, Any]  # It travels as JSON.


class Agreement(NamedTuple):
    routes: list[Route]  # Those to ask before `dist`, in order.
    digest: str = ""  # Equal on all members, and different in every agreement.
    check: bool = False  # Whether every call is to be compared across the ranks.
    hosts: tuple[list[int], ...] = ()  # For each segment, the members' indices in the group.
    shm: "ShmRoute | None" = None  # This rank's end of its host's segment.
    apart: bool = False  # Whether the ranks sought one segment for all, and did not get it.


class Meeting(NamedTuple):
    members: Members
    settings: Settings
    timeout: float
    store: dist.Store
    failure: FirstFailure
    connect: Callable[[str, int, int], dist.ProcessGroup]  # (name, rank, size) -> a private gloo


def agree(device: str, meeting: Meeting) -> Agreement:
    """All members call this. It waits for them only if the device has a fast route."""
    if device == "xla":
        neuron_setup.warn_of_xla_build()
    if device not in _MEETINGS:
        return Agreement(
            [Off(f"{device} tensors have no faster route")], "", meeting.settings.check
        )
    members = meeting.members
    handshake = Handshake(meeting.store, members.ranks, members.rank, meeting.timeout, device)
    return _MEETINGS[device](meeting, handshake)


def _on_cpu(meeting: Meeting, handshake: Handshake) -> Agreement:
    from ..routes.shm.attach import Attacher  # A program on Trainium may never need these.
    from ..routes.staged import StagedRoute

    ranks, rank, settings = meeting.members.ranks, meeting.members.rank, meeting.settings
    attacher = Attacher(ranks, rank, meeting.failure)
    with handshake.running(), contextlib.closing(attacher):
        cards, route, check = _introduce(meeting, handshake, attacher.card)
        if route:
            return Agreement([route], handshake.digest, check)
        hosts, shm, problems = attacher.attach(
            cards, handshake.share, meeting.timeout, settings.isa
        )
    if problems:
        route = Off(problems, warn_of_fallback)
    elif len(hosts) == len(ranks):
        namesakes = len({card["machine"][0] for card in cards}) < len(cards)
        route = Off("no two ranks can share memory", warn_of_fallback if namesakes else None)
    elif shm and len(hosts) == 1:
        route = shm
    else:
        leaders, between = [host[0] for host in hosts], None
        if rank in leaders:
            position = leaders.index(rank), len(leaders)
            connect = functools.partial(meeting.connect, f"{handshake.digest}/leaders", *position)
            afar = tuple(ranks[peer] for host in hosts if rank not in host for peer in host)
            waiter = Waiter(ranks[rank], ranks, afar, meeting.timeout)
            between = DistRoute(functools.cache(connect), *position, waiter)
        route = StagedRoute(ranks, rank, hosts, shm, between)
    return Agreement([route], handshake.digest, check, tuple(hosts), shm, len(hosts) != 1)


def _on_neuron(meeting: Meeting, handshake: Handshake) -> Agreement:
    members, settings = meeting.members, meeting.settings
    with handshake.running():
        group = process_group_of(members, "neuron")
        card = neuron_setup.card(group.group_name if group else None) if settings.fast else {}
        cards, off, check = _introduce(meeting, handshake, card)
    options = settings.nki_max_bytes, settings.nki_matmul
    route = off or neuron_setup.agree(members.ranks, dist.get_world_size(), cards, *options)
    return Agreement([route], handshake.digest, check)


_MEETINGS = {"cpu": _on_cpu, "neuron": _on_neuron}


def _introduce(
    meeting: Meeting, handshake: Handshake, card: Card
) -> tuple[list[Card], Route | None, bool]:
    """Return all cards, an `Off` if the settings rule a fast route out, and the agreed CHECK."""
    boot, settings = Path("/proc/sys/kernel/random/boot_id"), meeting.settings
    machine = socket.gethostname(), boot.read_text() if boot.exists() else ""
    cards = handshake.introduce({**card, "settings": settings._asdict(), "machine": machine})
    handshake.share(None)  # Nobody may start another handshake until all have these cards.
    for name in Settings._fields:
        if len(set(values := [str(card["settings"].get(name)) for card in cards])) > 1:
            found = f"{PREFIX}{name.upper()} ({by_rank(meeting.members.ranks, values)})"
            return cards, Off(f"the ranks differ in {found}", warn_of_fallback), False
    return cards, None if settings.fast else Off(f"{PREFIX}ROUTE is dist"), settings.check
