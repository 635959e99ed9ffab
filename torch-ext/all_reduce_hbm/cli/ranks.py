"""Starts the ranks of a command on this host, and sets up each of them."""

import os
import subprocess
import sys
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from ..launch import init_process_group
from . import machine

_Value = TypeVar("_Value")

# Tools such as ninja and mpirun sit beside the interpreter, also in a venv that is not activated.
TOOL_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def torchrun(count: int) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def start(count: int, arguments: Sequence[str], threads: int | None) -> int:
    """Run this package's command line on `count` ranks, and return its exit status."""
    share = str(max(1, len(machine.cores()) // count))
    environment = {"OMP_NUM_THREADS": share, **os.environ, "PATH": TOOL_PATH}
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    command = [*torchrun(count), "-m", "all_reduce_hbm", *arguments]
    return subprocess.run(command, env=environment, check=False).returncode


def unbind() -> None:
    """Undo OpenMP's binding of this process, whose children would all get its first core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, machine.cores())
    for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"):
        os.environ.pop(name, None)


def join(timeout: timedelta | None = None) -> torch.device:
    """Initialise torch.distributed, and return this rank's device."""
    if sys.stdout is sys.__stdout__:  # torch 2.10's gloo would print into the report.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    init_process_group(timeout=timeout)
    return torch.device({"neuron": "neuron", "nccl": "cuda"}.get(dist.get_backend(), "cpu"))


def gloo_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A new group of all ranks, on gloo."""
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


def from_all(value: _Value, group: dist.ProcessGroup) -> list[_Value]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def pin() -> None:
    """Give this rank neighbouring cores, if there are enough and the launcher has not bound it."""
    local, count = os.environ.get("LOCAL_RANK"), os.environ.get("LOCAL_WORLD_SIZE")
    if not local or not count or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // int(count)
    if share and cores == sorted(os.sched_getaffinity(os.getppid())):
        cores.sort(key=machine.neighbourhood)
        os.sched_setaffinity(0, cores[int(local) * share :][:share])
