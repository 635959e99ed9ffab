"""What a group's members settle on its first use. Routes are then chosen from this alone.

Anything that can differ between processes goes on a member's card. Every member sees all the
cards and draws the same conclusions, so no two can take different routes.
"""

import contextlib
import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .errors import name_ranks
from .groups import Members, Partition, process_group_of
from .handshake import Handshake
from .routes import nki
from .routes.shm.attach import Attacher, Card
from .routes.shm.route import ShmRoute
from .settings import PREFIX, Settings


class Veto(NamedTuple):
    """Why a fast route is off for the whole group."""

    reason: str
    warn: bool = False  # Set where the user could mend it.


class Neuron(NamedTuple):
    veto: Veto | None = None
    broken: str | None = None  # A fault in the installation, which is an error.
    lnc: int = 0
    kernels: tuple[str, ...] = ()
    partition: Partition = ()


class Agreement(NamedTuple):
    digest: str
    cpu_veto: Veto | None
    hosts: list[list[int]]
    shm: ShmRoute | None
    neuron: Neuron


def agree(members: Members, store: dist.Store, settings: Settings, timeout: float) -> Agreement:
    handshake = Handshake(store, members.ranks, members.rank, timeout)
    with handshake.running(), contextlib.closing(Attacher(members.ranks, members.rank)) as attacher:
        cards = handshake.introduce(
            {
                "settings": settings._asdict(),
                "machine": _machine(),
                "shm": attacher.card,
                "neuron": _neuron_card(members) if settings.route != "dist" else None,
            }
        )
        handshake.share(None)  # Nobody may start another handshake until all have these cards.
        if veto := _settings_veto(members, cards):
            return Agreement(handshake.digest, veto, [], None, Neuron(veto))
        shm_cards = [card["shm"] for card in cards]
        hosts, shm, problems = attacher.attach(shm_cards, handshake.share, timeout, settings.isa)
        if problems:
            veto = Veto(_by_rank(members, problems), warn=True)
        elif len(hosts) == len(cards):
            namesakes = len({card["machine"][0] for card in cards}) < len(cards)
            veto = Veto("no two ranks can share memory", warn=namesakes)
        return Agreement(handshake.digest, veto, hosts, shm, _neuron(members, cards))


def _machine() -> list[str]:
    boot = Path("/proc/sys/kernel/random/boot_id")
    return [socket.gethostname(), boot.read_text().strip() if boot.exists() else ""]


def _neuron_card(members: Members) -> Card:
    if not hasattr(torch, "neuron"):
        return {"problem": "torch has no neuron device"}
    if problems := [text for text in map(nki.package_problem, nki.PACKAGES) if text]:
        return {"problem": ", and ".join(problems)}
    try:
        lnc = nki.runtime_lnc()
    except Exception as error:  # CPU tensors must not suffer from a broken Neuron runtime.
        return {"problem": f"the LNC cannot be detected ({error})"}
    group = process_group_of(members) if dist.is_initialized() and not members.partition else None
    partition = nki.registered_partition(group.group_name) if group else ()
    return {"lnc": lnc, "kernels": nki.kernels(), "partition": partition}


def _settings_veto(members: Members, cards: list[Card]) -> Veto | None:
    for name in Settings._fields:
        values = [card["settings"].get(name) for card in cards]
        if len(set(values)) > 1:
            found = _by_rank(members, dict(enumerate(values)))
            return Veto(f"the ranks differ in {PREFIX}{name.upper()} ({found})", warn=True)
    return Veto(f"{PREFIX}ROUTE is dist") if cards[0]["settings"]["route"] == "dist" else None


def _neuron(members: Members, all_cards: list[Card]) -> Neuron:
    cards = [card["neuron"] for card in all_cards]
    if problems := {rank: card["problem"] for rank, card in enumerate(cards) if "problem" in card}:
        return Neuron(broken=_by_rank(members, problems))
    if len({tuple(card["machine"]) for card in all_cards}) > 1:
        return Neuron(Veto("the group spans hosts, where the kernels are untried"))
    if len({card["lnc"] for card in cards}) > 1:
        found = _by_rank(members, {rank: card["lnc"] for rank, card in enumerate(cards)})
        return Neuron(Veto(f"the ranks differ in their LNC ({found})", warn=True))
    kernels = tuple(name for name in nki.KERNELS if all(name in card["kernels"] for card in cards))
    partitions = {tuple(map(tuple, card["partition"])) for card in cards}
    partition = partitions.pop() if len(partitions) == 1 else ()
    return Neuron(lnc=cards[0]["lnc"], kernels=kernels, partition=partition)


def _by_rank(members: Members, values: dict[int, Any]) -> str:
    """Return "ranks 0, 1: this; rank 2: that"."""
    holders: dict[Any, list[int]] = {}
    for rank, value in values.items():
        holders.setdefault(value, []).append(members.ranks[rank])
    return "; ".join(f"{name_ranks(ranks)}: {value}" for value, ranks in holders.items())
