"""The part of `doctor` that needs a group: where the ranks are, and a test of their results."""

import faulthandler
import os
import socket
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import collectives
from ..core.group import members_of
from ..core.registry import communicator_of
from ..errors import name_ranks
from . import cases, machine, ranks
from .findings import Finding


class _Seat(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: list[int]
    nodes: list[int]
    threads: int


def examine_group(deadline: int) -> tuple[list[Finding], bool]:
    """Return the findings, and whether this rank should print them."""
    # A device's collective may ignore timeouts. Then this shows where it hung, and exits with 1.
    faulthandler.dump_traceback_later(deadline + 10, exit=True, file=sys.stderr)
    findings: list[Finding] = []
    try:
        timeout = timedelta(seconds=deadline)
        device = ranks.join(timeout=timeout)
        referee = ranks.gloo_group(timeout)
        findings.extend(_topology(referee))
        for finding in _self_test(device, referee):
            findings.append(finding)  # One by one, so that those before an error are kept.
        speaking = dist.get_rank() == 0
        dist.barrier(referee)
        dist.destroy_process_group()
    except Exception as error:
        name = f"rank {os.environ.get('RANK', '?')}"
        cure = "check that every rank started, and read the other ranks' output"
        findings.append(Finding("Self-test", name, repr(error), "fail", cure))
        speaking = True
    faulthandler.cancel_dump_traceback_later()
    return findings, speaking


def _topology(referee: dist.ProcessGroup) -> Iterator[Finding]:
    mine = _Seat(
        socket.gethostname(), machine.cores(), machine.numa_nodes(), torch.get_num_threads()
    )
    seats = ranks.from_all(mine, referee)
    hosts = communicator_of(members_of(None)).agreement().hosts if len(seats) > 1 else []
    lanes = ranks.from_all(_lanes() if hosts else 0, referee)
    names = dict.fromkeys(seat.host for seat in seats)
    by_name = [[r for r, seat in enumerate(seats) if seat.host == name] for name in names]
    for host in hosts or by_name:
        sharing = ", sharing memory" if hosts and len(host) > 1 else ""
        yield Finding("Topology", seats[host[0]].host, name_ranks(host) + sharing)
        for rank in host:
            yield _describe(rank, lanes[rank], seats[rank])
        owned = [core for rank in host for core in seats[rank].cores]
        threads = sum(seats[rank].threads for rank in host)
        if threads > len(set(owned)):
            text = f"{threads} threads on {len(set(owned))} cores"
            cure = "start fewer ranks, or lower OMP_NUM_THREADS"
            yield Finding("Topology", "  oversubscribed", text, "warn", cure)
        elif len(owned) > len(set(owned)):
            cure = "bind each rank to its own cores on one NUMA node, as with numactl"
            yield Finding("Topology", "  overlapping", "ranks may share cores", "warn", cure)


def _lanes() -> int:
    """The threads that the engine really gives to a large call, or 0 if this rank has none."""
    collectives.all_reduce(torch.zeros(1 << 20, device="cpu"))
    shm = communicator_of(members_of(None)).agreement().shm
    if not shm:
        return 0
    _, lanes, *_ = shm.engine.usage()
    return lanes


def _describe(rank: int, lanes: int, seat: _Seat) -> Finding:
    text = f"cores {machine.as_ranges(seat.cores)}, NUMA nodes {machine.as_ranges(seat.nodes)}"
    text += f", threads {seat.threads}" + (f", {lanes} in the engine" if lanes else "")
    cure = "bind it to one NUMA node, as with numactl" if len(seat.nodes) > 1 else None
    return Finding("Topology", f"  rank {rank}", text, "warn" if cure else "ok", cure)


def _self_test(device: torch.device, referee: dist.ProcessGroup) -> Iterator[Finding]:
    rank, size = dist.get_rank(), dist.get_world_size()
    tests: list[tuple[str, tuple[int, ...], torch.dtype, dict[str, int]]] = [
        (collective, (128 * size, 1024), dtype, {"src": 0} if collective == "broadcast" else {})
        for collective in cases.COLLECTIVES
        for dtype in (torch.bfloat16, torch.float32)
    ]
    tests.append(("all_reduce", (1, 4096), torch.bfloat16, {}))
    tests.append(("all_reduce", (1, 4096), torch.bfloat16, {"retile": True}))
    if device.type == "neuron":
        tests += [("all_gather", (rows, 512), torch.bfloat16, {"dim": 1}) for rows in (8, 256)]
    explain: Callable[..., tuple[str, str]] = collectives.explain
    for collective, shape, dtype, options in tests:
        x = cases.sample(rank, shape, dtype).to(device)
        route, reason = explain(x, collective=collective, **options)
        result = getattr(collectives, collective)(x, **options).cpu()
        result = torch.cat(result.chunk(size, 1)) if "dim" in options else result
        wrong = int((result != cases.answer(collective, rank, size, shape, dtype)).sum())
        wrong = sum(ranks.from_all(wrong, referee))
        name = f"{collective} {list(shape)} {str(dtype).removeprefix('torch.')}"
        name += " retile" * ("retile" in options) + " dim=1" * ("dim" in options)
        if wrong:
            cure = "report this output; ALL_REDUCE_HBM_ROUTE=dist avoids the fast routes"
            yield Finding("Self-test", name, f"{route}: {wrong} wrong elements", "fail", cure)
        else:
            yield Finding("Self-test", name, f"dist: {reason}" if route == "dist" else route)
