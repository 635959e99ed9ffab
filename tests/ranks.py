"""Real rank processes that run functions on request, with a deadline on everything."""

import contextlib
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parent.parent
STAND_IN = ROOT / "tests" / "standin"
DEADLINE = 400
DIED = "the rank died"

# Ranks are forked from a server that has imported these once, and so share their memory.
PRELOADED = [
    *("torch", "torch._dynamo", "torch._functorch.aot_autograd", "torch.distributed.fsdp"),
    *("torch.distributed.checkpoint", "pytest", "transformers.models.llama.modeling_llama", "peft"),
]
# These read variables on import, so a rank that is given any imports them anew.
HUB_PACKAGES = ("huggingface_hub", "kernels", "transformers", "peft", "accelerate")
multiprocessing.get_context("forkserver").set_forkserver_preload(PRELOADED)


class Ranks:
    """`size` processes. Each runs `setup()`, then joins a `backend` world, if one is given."""

    def __init__(
        self, size, backend="gloo", env=None, setup=None, timeout=120, method="forkserver"
    ):
        self.size, self.folder = size, tempfile.mkdtemp(prefix="ranks")
        self.processes, self.pipes = [], []
        context = multiprocessing.get_context(method)
        for rank in range(size):
            ours, theirs = context.Pipe()
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            variables = {**place, "RANKS_FOLDER": self.folder, **(env or {})}
            process = context.Process(target=_serve, args=(theirs, variables))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)
        try:
            self.run(_begin, setup, backend, timeout)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self, function, *args, only=None):
        for rank in range(self.size) if only is None else only:
            self.pipes[rank].send((function, args))

    def results(self, only=None, deadline=DEADLINE):
        """What each rank returned, or DIED. If one raised, fails with the tracebacks."""
        waiting = {self.pipes[rank]: rank for rank in (range(self.size) if only is None else only)}
        results, errors, end = {}, [], time.monotonic() + deadline
        while waiting and (ready := wait(list(waiting), max(0, end - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    succeeded, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    succeeded, results[rank] = True, DIED
                if not succeeded:
                    errors.append(f"rank {rank}: {results[rank]}")
                    end = min(end, time.monotonic() + 2)
        if waiting:
            errors.append(f"ranks {sorted(waiting.values())} did not finish")
        assert not errors, "\n".join(errors)
        return [results[rank] for rank in sorted(results)]

    def run(self, function, *args, only=None, deadline=DEADLINE):
        self.start(function, *args, only=only)
        results = self.results(only, deadline)
        assert not any(result is DIED for result in results), f"a rank died: {results}"
        return results

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def close(self):
        for process in self.processes:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def my_rank():
    return int(os.environ["RANK"])


def init(backend="gloo", timeout=120, name="store"):
    """Join the world. Each `name` is a new store."""
    if backend == "shm":
        import all_reduce_hbm  # noqa: F401
    size = int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(f"{os.environ['RANKS_FOLDER']}/{name}", -1)
    store.set_timeout(timedelta(seconds=timeout))
    dist.init_process_group(
        backend, store=store, rank=my_rank(), world_size=size, timeout=timedelta(seconds=timeout)
    )


def tiny_slots():
    """Reach the chunked and pieced paths, and every way, with small tensors."""
    from all_reduce_hbm.routes.shm import tuning

    tuning.SLOT_BYTES, tuning.CHUNK_BYTES, tuning.CELL_BYTES = 3072, 1024, 64
    tuning.PIECE_BYTES, tuning.LANE_BYTES, tuning.UNCACHED_BYTES = 320, 128, 4096
    tuning.ONE_SHOT_BYTES = tuning.CROWDED_ONE_SHOT_BYTES = 384
    tuning.DIRECT_BYTES = 1
    tuning.ways = lambda crowded: tuning.WAYS


def unlaunched():
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    multiprocessing.process._parent_process = None  # As in a program that a shell has started.


def two_ranks_a_host(count=2):
    """Hosts without root: each pair of ranks looks for mailboxes under names of its own."""
    from all_reduce_hbm.routes.shm import attach, segment

    host, fresh = f"{my_rank() // count:04x}", segment.secrets.token_hex
    segment.secrets = mock.Mock(wraps=segment.secrets, token_hex=lambda n: fresh(n) + host)
    attach.reachable = lambda name: name.endswith(host) and segment.reachable(name)


def one_rank_a_host():
    two_ranks_a_host(1)


def stand_in():
    sys.path.insert(0, str(STAND_IN))
    import torch_neuronx  # noqa: F401


def _begin(setup, backend, timeout):
    if setup:
        setup()
    if backend:
        init(backend, timeout)


def _serve(pipe, variables):
    os.setpgid(0, 0)  # So that closing also ends a rank's own children.
    os.environ.update({name: str(value) for name, value in variables.items()})
    gc.freeze()  # Collecting would copy every shared page.
    if any(name.startswith(("HF_", "LOCAL_KERNELS")) for name in variables):
        for name in [name for name in sys.modules if name.split(".")[0] in HUB_PACKAGES]:
            if not name.startswith("kernels._rust"):  # It cannot be loaded twice.
                del sys.modules[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError):
        while True:
            try:
                function, args = pipe.recv()
                reply = True, function(*args)
            except EOFError:
                raise
            except BaseException:
                reply = False, traceback.format_exc()
            pipe.send(reply)
    os._exit(0)
