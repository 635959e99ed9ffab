"""Starts the ranks of a command on this host, and sets up each of them."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..launch import init_process_group
from . import machine

# Tools such as ninja and mpirun sit beside the interpreter, also in a venv that is not activated.
TOOL_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def find_mpirun() -> str | None:
    return shutil.which("mpirun", path=TOOL_PATH) if importlib.util.find_spec("mpi4py") else None


def torchrun(count: int) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def start(count: int, arguments: Sequence[str], mpirun: str | None = None) -> int:
    """Run this package's command line on `count` ranks, and return its exit status."""
    if mpirun:
        launcher = [mpirun, "--oversubscribe", "--bind-to", "none", "-n", str(count)]
        launcher += ["--allow-run-as-root"] * (os.geteuid() == 0) + [sys.executable]
    else:
        launcher = torchrun(count)
    threads = max(1, len(machine.cores()) // count)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PATH": TOOL_PATH}
    command = [*launcher, "-m", "all_reduce_hbm", *arguments]
    return subprocess.run(command, env=environment, check=False).returncode


def under_mpi() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ and importlib.util.find_spec("mpi4py") is not None


def join(**options: Any) -> torch.device:
    """Initialise torch.distributed, and return this rank's device."""
    if under_mpi():  # mpi4py is there already, so the pmix extra need not be.
        from mpi4py import MPI

        world, host = MPI.COMM_WORLD, socket.gethostname()
        rank, size = world.Get_rank(), world.Get_size()
        store = (
            dist.TCPStore("localhost", 0, size, True, wait_for_workers=False) if rank == 0 else None
        )
        server, port = world.bcast(store and (host, store.port))
        store = store or dist.TCPStore("localhost" if server == host else server, port, size)
        os.environ["LOCAL_RANK"] = os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]
        os.environ["LOCAL_WORLD_SIZE"] = os.environ["OMPI_COMM_WORLD_LOCAL_SIZE"]
        options.update(store=store, rank=rank, world_size=size)
    init_process_group(**options)
    return torch.device({"neuron": "neuron", "nccl": "cuda"}.get(dist.get_backend(), "cpu"))


def pin() -> None:
    """Give this rank its own cores, if there are enough and the launcher has not bound it."""
    local = os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK")
    count = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not local or not count or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // int(count)
    if share and cores == sorted(os.sched_getaffinity(os.getppid())):
        os.sched_setaffinity(0, cores[int(local) * share :][:share])
