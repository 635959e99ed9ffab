"""`doctor`: whether it will be fast here, and if not, why."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterator, Sequence

import torch

from ..backend import misfit
from ..core.settings import PREFIX, Settings, read_settings
from ..launch import launcher
from ..routes.base import Call
from ..routes.neuron import route as neuron
from ..routes.neuron import setup as neuron_setup
from ..routes.shm import native, placement
from ..routes.shm.segment import Mailbox, Segment
from . import libraries, machine, ranks
from .findings import Finding, as_text
from .selftest import examine_group

_NEURON_CASES = (
    ("prefill, [1, 128, 4096] bf16", (1, 128, 4096), False),
    ("decode, [1, 1, 4096] bf16", (1, 1, 4096), False),
    ("decode with retile=True", (1, 1, 4096), True),
    ("128 MiB of bf16", (16384, 4096), False),
)
_CROWDED = (
    "lower OMP_NUM_THREADS, or give it more cores; OMP_PROC_BIND or GOMP_CPU_AFFINITY leaves only "
    "one to the ranks of torchrun, and to Intel's OpenMP, which is bound by KMP_AFFINITY"
)


def run(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    speaking = True
    try:
        settings = read_settings()
    except ValueError as error:
        findings = [Finding("System", "settings", str(error), "fail", "correct or unset it")]
    else:
        count = (options.ranks or 4) * hasattr(torch, "neuron") if options.neuron else options.ranks
        if count and launcher() is None:
            return ranks.start(count, arguments, options.threads)
        if options.threads:
            torch.set_num_threads(options.threads)
        group: list[Finding] = []
        if launcher():  # First: a Neuron runtime must not be touched before the group starts.
            deadline = options.deadline or (1800 if hasattr(torch, "neuron") else 60)
            group, speaking = examine_group(deadline)
        findings = [*_system(), *_neuron(), *_routes(settings)]
        findings += [*libraries.ranges(), *libraries.decoding(settings), *group]
        if options.neuron and not any(finding.value == "nki" for finding in group):
            cure = "mend what is above, and run on two or more NeuronCores of one Trainium host"
            findings.append(Finding("Self-test", "kernels", "none served a call", "fail", cure))
    healthy = all(finding.status != "fail" for finding in findings)
    if speaking and options.json:
        print(json.dumps({"ok": healthy, "findings": [f._asdict() for f in findings]}, indent=1))
    elif speaking:
        print(as_text(findings))
    sys.stdout.flush()
    return 0 if healthy or not speaking else 1  # A launcher would kill the rank that is printing.


def _system() -> Iterator[Finding]:
    yield Finding("System", "all-reduce-hbm", _version("all-reduce-hbm"))
    yield Finding("System", "python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("System", "torch", f"{torch.__version__}, a {machine.torch_build()} build")
    if machine.hub_variant() == "torch-universal":
        cure = 'for fast CPU tensors, call get_kernel(..., backend="cpu")'
        yield Finding("System", "Hub variant", "torch-universal", "warn", cure)
    else:
        yield Finding("System", "Hub variant", machine.hub_variant())
    yield Finding("System", "processor", machine.processor())
    yield Finding("System", "instruction set", machine.isa() or "none: there is no engine")
    cores, threads = machine.cores(), torch.get_num_threads()
    yield Finding("System", "cores", machine.as_ranges(cores))
    yield Finding("System", "NUMA nodes", machine.as_ranges(machine.numa_nodes()))
    if threads > len(cores):
        yield Finding("System", "threads", f"{threads} on {len(cores)} cores", "warn", _CROWDED)
    elif threads > 1 and native.core and not native.parallel_address():
        cure = "the engine takes its threads from OpenMP; install a torch that is built with it"
        yield Finding("System", "threads", f"{threads}, but 1 in the engine", "warn", cure)
    else:
        bound = ", bound to cores" if len(placement.home()) < len(cores) else ""
        yield Finding("System", "threads", f"{threads}{bound}")
    given = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(PREFIX)]
    yield Finding("System", "settings", " ".join(sorted(given)) or "the defaults")


def _neuron() -> Iterator[Finding]:
    present = hasattr(torch, "neuron")
    for package in neuron_setup.PACKAGES:
        if not (problem := neuron_setup.package_problem(package)):
            yield Finding("Neuron", package, _version(package))
        elif (needed := present or neuron_setup.XLA in problem) or "placeholder" in problem:
            yield Finding(
                "Neuron", package, problem, "fail" if needed else "warn", neuron_setup.CURE
            )
        else:
            yield Finding("Neuron", package, "not installed; only Trainium needs it")
    if not present:
        yield Finding("Neuron", "platform", "torch has no neuron device")
    elif (found := neuron_setup.examine(None)).problem:
        cure = "mend the packages above, and check the driver with neuron-ls"
        yield Finding("Neuron", "runtime", found.problem, "fail", cure)
    else:
        yield Finding("Neuron", "neuronx-cc", _version("neuronx-cc"))
        yield Finding("Neuron", "kernels", ", ".join(found.kernels))
        yield Finding("Neuron", "platform", found.platform)
        yield Finding("Neuron", "LNC", str(found.lnc))


def _routes(settings: Settings) -> Iterator[Finding]:
    if settings.route == "dist":
        yield Finding("Routes", "every tensor", "dist", "warn", f"unset {PREFIX}ROUTE")
        return
    if problem := native.problem() or _segment_problem():
        status = "warn" if hasattr(torch, "neuron") else "fail"
        yield Finding("Routes", "CPU", "dist", status, problem)
    else:
        yield Finding("Routes", "CPU, one host", "shm")
        yield Finding("Routes", "CPU, several hosts", "staged")
    if problem := misfit():
        cure = "the package's own collectives keep their speed"
        yield Finding("Routes", 'the "shm" backend', f"gloo: {problem}", "warn", cure)
    route = neuron.NeuronRoute(4, 4, 2, {*neuron.wrapped}, ((0, 1, 2, 3),), settings.nki_max_bytes)
    for name, shape, retile in _NEURON_CASES if neuron.wrapped else ():
        refusal = route.refusal(Call("all_reduce", retile=retile), shape, torch.bfloat16)
        yield Finding("Routes", f"Neuron {name}", f"dist: {refusal}" if refusal else "nki")
    yield Finding("Routes", "other devices", "dist")


def _segment_problem() -> str | None:
    try:
        Segment.create(4096, 4096).claim(0, 0, 4096)
        Mailbox(1).close()
    except OSError as error:
        return f"allow this process memfd_create, file locks and Unix sockets ({error})"
    return None


def _version(package: str) -> str:
    return libraries.installed_version(package) or "of unknown version"
