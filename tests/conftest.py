import os
import subprocess
import sys

import pytest

from ranks import ROOT, STAND_IN, Ranks, stand_in, tiny_slots, two_ranks_a_host, unlaunched
from support import command, require

os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Saves inductor half a minute of probing the CPU.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

KINDS = {
    "shm": {},
    "tiny": {"setup": tiny_slots},
    "dist": {"env": {"ALL_REDUCE_HBM_ROUTE": "dist"}},
    "nki": {"backend": "neuron", "setup": stand_in},
    "staged": {"setup": two_ranks_a_host},
    "backend": {"backend": "shm"},
    "accelerate": {},  # It keeps its state for the life of a process.
    "alone": {"backend": None, "setup": unlaunched},
}
MOST_RANKS = 20  # Kept at once, which bounds the memory.


def pytest_addoption(parser):
    parser.addoption("--hardware", action="store_true", help="use Trainium, not the stand-in")


class Worlds:
    """Worlds of rank processes, kept from test to test until one fails or others need room."""

    def __init__(self, hardware):
        self.hardware, self.open = hardware, {}

    def __call__(self, kind, size, function, *args):
        options, deadline = KINDS[kind], {}
        if kind == "nki" and self.hardware:
            options = {"backend": "neuron", "method": "spawn", "timeout": 1800}
            options["env"] = {"MASTER_ADDR": "127.0.0.1"}
            deadline = {"deadline": 3600}  # Every new shape compiles.
        if (kind, size) not in self.open:
            if self.hardware:  # A NeuronCore belongs to one process at a time.
                self.close()
            while sum(ranks for _, ranks in self.open) + size > MOST_RANKS:
                self.open.pop(next(iter(self.open))).close()
            self.open[kind, size] = Ranks(size, **options)
        self.open[kind, size] = self.open.pop((kind, size))  # The last to be closed.
        try:
            return self.open[kind, size].run(function, *args, **deadline)
        except BaseException:
            self.open.pop((kind, size)).close()
            raise

    def close(self):
        while self.open:
            self.open.popitem()[1].close()


@pytest.fixture(scope="session")
def on(request):
    """on(kind, size, function, *args) runs the function on every rank, and returns the results."""
    worlds = Worlds(request.config.getoption("--hardware"))
    yield worlds
    worlds.close()


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A folder that holds build/<variant>."""
    folder = tmp_path_factory.mktemp("hub")
    command(sys.executable, ROOT / "scripts" / "build_hub.py", "--out", folder)
    return folder


@pytest.fixture
def on_stand_in():
    """Loads the stand-in in the ranks as torch would load the real thing: with torch."""
    return {"PYTHONPATH": f"{STAND_IN}:{ROOT / 'torch-ext'}"}


@pytest.fixture(scope="session")
def may_unshare():
    allowed = subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode == 0
    require(allowed and os.geteuid() == 0, "namespaces need root")


@pytest.fixture(params=[pytest.param("even", marks=pytest.mark.slow), "uneven"])
def both(request, on):
    """Runs function(sizes, ...) on 2 ranks that divide all, or on 4 that share KV heads."""
    from families import EVEN

    size, sizes = (2, EVEN) if request.param == "even" else (4, {})
    return lambda function, *args: on("shm", size, function, sizes, *args)
