"""Starts torch.distributed under whichever launcher started this process."""

import atexit
import functools
import itertools
import multiprocessing
import os
import socket
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .backend import fits
from .routes.neuron.setup import warn_of_xla_build

# Variables in which launchers that we cannot talk to give the number of ranks.
_FOREIGN_SIZES = ("SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
_PMIX_SECONDS = 300

_met: list[tuple[dist.Store, int, int]] = []  # PMIx takes a key once, so this is kept.
_initialisations = itertools.count()
_ours: dict[str, str] = {}  # What we put in the environment, which a launcher therefore did not.


def init_process_group(backend: str | None = None, **kwargs: Any) -> None:
    """Like `dist.init_process_group`, but it needs no address, port or rank.

    It works under torchrun, under a PMIx launcher (with the `pmix` extra), and alone as a world
    of one, and sets RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE where the launcher has not.

    `backend` defaults to the first of "neuron", "nccl" and "shm" that this machine has. Where our
    "shm" cannot run, as before torch 2.14, it is "gloo", and a warning says so. `kwargs`, such as
    `timeout`, go to torch. Under `torch.multiprocessing.spawn`, pass `rank` and `world_size`.
    """
    if dist.is_initialized():
        raise RuntimeError(
            "torch.distributed is already initialised; destroy_process_group() first"
        )
    if not kwargs.keys() & {"store", "init_method"}:
        store, rank, size = _meet(kwargs)
        # A store can outlive a group, and gloo would connect to the addresses of the last one.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"attempt{attempt}/{next(_initialisations)}", store)
        kwargs.update(store=store, rank=rank, world_size=size)
    backend = backend or default_backend()
    if backend == "nccl" and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend, **kwargs)


def default_backend() -> str:
    if hasattr(torch, "neuron"):  # Asking whether it is available would start its runtime.
        return "neuron"
    warn_of_xla_build()
    if dist.is_nccl_available() and torch.cuda.is_available():
        return "nccl"
    return "shm" if fits() else "gloo"


def launcher() -> str | None:
    """Return "torchrun" (or anything that sets its variables), "pmix", or None."""
    given = {name for name, value in os.environ.items() if _ours.get(name) != value}
    several = "PMIX_RANK" not in given and os.environ.get("WORLD_SIZE") != "1"
    if {"RANK", "WORLD_SIZE"} <= given and ("MASTER_PORT" in given or several):
        return "torchrun"
    return "pmix" if "PMIX_RANK" in given else None


def _meet(kwargs: dict[str, Any]) -> tuple[dist.Store, int, int]:
    timeout = kwargs.get("timeout") or dist.default_pg_timeout
    rank, size = kwargs.get("rank", -1), kwargs.get("world_size", -1)
    if launcher() == "torchrun" or size > 1:
        store, rank, size = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        if "LOCAL_RANK" not in os.environ:
            _set_variables(store, rank, size)
    elif launcher() == "pmix":
        store, rank, size = _pmix_store(timeout)
    else:
        for name in _FOREIGN_SIZES:
            if int(os.environ.get(name, 1)) > 1:
                raise RuntimeError(
                    f"{name} is {os.environ[name]}, but this launcher offers no PMIx, so the ranks "
                    "cannot find each other; use srun --mpi=pmix, Open MPI's mpirun or torchrun"
                )
        if multiprocessing.parent_process() and size != 1:
            raise RuntimeError(
                "multiprocessing started this process, as torch.multiprocessing.spawn does, so "
                "nothing says which ranks belong together. Set MASTER_ADDR and MASTER_PORT, and "
                "call init_process_group(rank=..., world_size=...). For a world of one, pass "
                "world_size=1."
            )
        store, rank, size = dist.HashStore(), 0, 1
        _set_variables(store, rank, size)
    store.set_timeout(timeout)
    return store, rank, size


def _pmix_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """PMIx cannot overwrite or count keys, so it only carries the address of a TCPStore."""
    if not _met:
        pmix = _pmix()
        rank, size, host = pmix.get_rank(), pmix.get_world(), socket.gethostname()
        if rank == 0:
            store = dist.TCPStore("localhost", 0, size, True, timeout, wait_for_workers=False)
            pmix.set("all_reduce_hbm.store", f"{host}:{store.port}")
        else:
            server, port = pmix.get("all_reduce_hbm.store").decode().rsplit(":", 1)
            server = "localhost" if server == host else server
            store = dist.TCPStore(server, int(port), size, False, timeout)
        _set_variables(store, rank, size)
        _met.append((store, rank, size))
    return _met[0]


@functools.cache
def _pmix() -> Any:
    try:
        with warnings.catch_warnings():  # It warns that a part we do not use is not compiled.
            warnings.simplefilter("ignore")
            import rixa
    except ImportError as error:
        raise ImportError(
            "a PMIx launcher started this process, which needs the rixa package; install the "
            "pmix extra of all-reduce-hbm, or pip install rixa"
        ) from error
    atexit.register(_pmix.cache_clear)  # The launcher reports a rank that does not finalise.
    return rixa.PMIxStore(_PMIX_SECONDS)


def _set_variables(store: dist.Store, rank: int, size: int) -> None:
    """Set torchrun's variables, which Neuron and many libraries read."""
    keys = [f"all_reduce_hbm/host/{other}" for other in range(size)]
    store.set(keys[rank], socket.gethostname())
    hosts = store.multi_get(keys)
    values = {
        "MASTER_ADDR": hosts[0].decode(),
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": hosts[:rank].count(hosts[rank]),
        "LOCAL_WORLD_SIZE": hosts.count(hosts[rank]),
    }
    for name, value in values.items():
        if name not in os.environ:
            os.environ[name] = _ours[name] = str(value)
