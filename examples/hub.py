"""How the examples load the package: through `get_kernel`, as a Hub user does."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

LOCAL_REPO = "local/all-reduce-hbm-neuron-kernels"
LOCAL_FOLDER = Path(__file__).resolve().parent.parent / "dist" / "hub"
REPO_HELP = "the Hub repo to load (default: what `make hub` built)"


def package(repo: str | None) -> ModuleType:
    """Return the package from `repo`, or from the local build."""
    if repo is None and "LOCAL_KERNELS" not in os.environ:
        if not LOCAL_FOLDER.exists():
            sys.exit("run `make hub` (or python scripts/build_hub.py) first, or pass --repo")
        os.environ["LOCAL_KERNELS"] = f"{LOCAL_REPO}={LOCAL_FOLDER}"
    from kernels import get_kernel

    return get_kernel(repo or LOCAL_REPO, version=1, trust_remote_code=True)


def load(repo: str | None, **options: object) -> tuple[ModuleType, torch.device]:
    """Return the package, with its process group started, and this rank's device."""
    ar, device = package(repo), device_type()
    with stopping_on_the_xla_build():
        ar.init_process_group(**options)
    return ar, torch.device(device)


@contextlib.contextmanager
def stopping_on_the_xla_build() -> Iterator[None]:
    """The package only warns, and would then run on a Trainium host's CPUs."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* the XLA build")
        try:
            yield
        except RuntimeWarning as wrong_build:
            sys.exit(str(wrong_build))


def device_type() -> str:
    return "neuron" if hasattr(torch, "neuron") else "cuda" if torch.cuda.is_available() else "cpu"
