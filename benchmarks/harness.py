"""What the benchmarks share: starting their ranks, and measuring and printing."""

import atexit
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch.distributed as dist

from all_reduce_hbm.cli import machine, ranks
from all_reduce_hbm.cli.timing import race, turn_of


def join(count: int = 2) -> dist.ProcessGroup:
    """Become `count` ranks on the "shm" backend, with a core each. Returns a gloo group of them."""
    if "RANK" not in os.environ:
        print(f"# {count} ranks, {machine.summary()}", flush=True)
        command = [*ranks.torchrun(count), *sys.argv]
        sys.exit(subprocess.call(command, env={**os.environ, "OMP_NUM_THREADS": "1"}))
    atexit.register(time.sleep, 0.2)  # gloo aborts if its threads free a tensor as Python ends.
    ranks.pin()
    ranks.join()
    return world_on("gloo")


def world_on(backend: str) -> dist.ProcessGroup:
    """A new group of all ranks."""
    group = dist.new_group(backend=backend)
    assert isinstance(group, dist.ProcessGroup)
    return group


def medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int, referee: dist.ProcessGroup
) -> dict[str, float]:
    turns = {name: turn_of(call) for name, call in contenders.items()}
    return {name: timing.median for name, timing in race(turns, rounds, referee).items()}


def private_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(text, flush=True)
