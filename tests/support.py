"""Helpers for running commands and for asserting the route taken."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

BIN = Path(sys.executable).parent
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
MPIRUN = (BIN / "mpirun", "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0))

# The second name is the only one before torch 2.13, and deprecated from then on.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

needs_backend = pytest.mark.skipif(
    torch.__version__ < "2.14", reason="our backend needs torch 2.14"
)


def command(*words, env=None, cwd=None, status=0, deadline=300):
    """Run a command to its end, or end it and all it started. Returns the finished process."""
    outer_make = dict.fromkeys(["MAKELEVEL", "MAKEFLAGS", "MFLAGS"])  # A user's shell has none.
    variables = {**os.environ, **outer_make, "OMP_NUM_THREADS": "1", **(env or {})}
    with subprocess.Popen(
        [str(word) for word in words],
        env={name: str(value) for name, value in variables.items() if value is not None},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, err = process.communicate(timeout=deadline)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)  # A launcher passes this on to its ranks.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    expected = process.returncode != 0 if status == "failure" else process.returncode == status
    assert expected, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def require(condition, reason):
    """Skip where the machine lacks something. CI must lack nothing."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@contextlib.contextmanager
def taking(*routes, package=None):
    """Assert that the calls in the block took all of these routes and no other."""
    if package is None:
        import all_reduce_hbm as package
    before = package.stats()
    yield
    taken = {route for route, count in package.stats().items() if count > before[route]}
    assert taken == set(routes), f"took {taken}, not {set(routes)}"


def device():
    return torch.device("neuron" if hasattr(torch, "neuron") else "cpu")


def assert_completed(work):
    """Before 2.16, torch does not pass `is_completed` on to a backend's handle."""
    assert work.get_future().done()
    assert work.is_completed() or torch.__version__ < "2.16"


def shared(x, ranks=None):
    """A copy of `x` from `ar.empty`, outside autograd."""
    import all_reduce_hbm as ar

    return ar.empty(x.shape, dtype=x.dtype, ranks=ranks, device=x.device).copy_(x.detach())


def direct_calls(ranks=None):
    """How many of this group's calls have worked on the peers' tensors, and not through slots."""
    from all_reduce_hbm.core.group import members_of
    from all_reduce_hbm.core.registry import communicator_of

    return communicator_of(members_of(ranks)).agreement().shm.engine.direct_calls()


def private_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) * 1024
