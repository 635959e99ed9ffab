"""Which cores each follower gets."""

import math
import re
from pathlib import Path
from typing import Literal, NamedTuple

from ..errors import warn_once
from ..routes.shm import placement

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


class Share(NamedTuple):
    cores: list[int]
    threads: int


def shares(count: int | Literal["auto"]) -> list[Share]:
    """Divide the caller's cores among `count` ranks, so that none spans two NUMA nodes.

    The ranks do equal work and wait for each other, so all get equally many. Under a CPU quota they
    keep their cores and get fewer threads: other containers' ranks would pick the same few cores.
    """
    allowed, limit = sorted(placement.cores()), quota()
    first_threads = sorted({_physical(core): core for core in reversed(allowed)}.values())
    if count == "auto":
        count = max(1, int(min(len(_by_node(allowed)), limit)))
    if count > min(len(allowed), limit) and count > 1:
        warn_once(
            f"{count} processes share {min(len(allowed), limit):g} cores, which is slow; ask for "
            "fewer, or for processes='auto'"
        )
    nodes = _by_node(first_threads if count <= len(first_threads) else allowed)
    ranks = [0] * len(nodes)
    for _ in range(count):  # Each goes to the node where it would get the most cores.
        ranks[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (ranks[i] + 1))] += 1
    each = max(1, min(len(node) // n for node, n in zip(nodes, ranks, strict=True) if n))
    threads = max(1, int(min(each, limit / count)))
    return [
        Share(node[index * each % len(node) :][:each], threads)
        for node, n in zip(nodes, ranks, strict=True)
        for index in range(n)
    ]


def quota() -> float:
    """How many cores' time this process's control groups allow, or infinity."""
    limits = [math.inf]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            files = [CGROUPS / controllers / group / name for name in names]
            if files[0].exists():
                time, period = " ".join(file.read_text() for file in files).split()
                limits.append(int(time) / int(period) if time.isdigit() else math.inf)
    return min(limits)


def _by_node(cores: list[int]) -> list[list[int]]:
    nodes: dict[tuple[int, ...], list[int]] = {}
    for core in cores:
        nodes.setdefault(tuple(placement.nodes([core])), []).append(core)
    return list(nodes.values())


def _physical(core: int) -> int:
    """The first hardware thread of the same physical core."""
    siblings = placement.CPUS / f"cpu{core}/topology/thread_siblings_list"
    return int(re.split(r"\D", siblings.read_text())[0]) if siblings.exists() else core
