"""Measures one piece of work on Trainium with each way of doing its collectives, and compares.

torch-neuronx reads its variable once, and a NeuronCore serves one process at a time. So a rank
never touches the device itself, but runs each contender in a process of its own. All run the same
model code. Those on `dist` sum in place, with no copy, as a user of `dist.all_reduce` would.
"""

import multiprocessing
import os
import shlex
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import hub

OURS, BASELINE = "our kernels", "dist"
THROUGH_DIST = {"ALL_REDUCE_HBM_ROUTE": "dist", "NEURON_DYN_NKI_COLLECTIVES": "0"}
CONTENDERS = {
    OURS: THROUGH_DIST | {"ALL_REDUCE_HBM_ROUTE": "auto"},
    BASELINE: THROUGH_DIST,
    "NEURON_DYN_NKI_COLLECTIVES=1": {
        **THROUGH_DIST,
        "NEURON_DYN_NKI_COLLECTIVES": "1",
        # torch-neuronx's own tests and benchmark run its kernels with these two.
        "NEURON_RT_EXPERIMENTAL_CC_CONTROL_FLOW_ENABLE": "1",
        "NEURON_CC_FLAGS": os.environ.get("NEURON_CC_FLAGS", "")
        + " --disable-internal-gather-scatter-bound-check",
    },
}
# Of a step's norm. Each adds bf16 in its own order, which moves 30 layers' logits by about 0.02.
TOLERANCE = 0.1


class Result(NamedTuple):
    first_token_seconds: float
    tokens_per_second: float
    routes: dict[str, int]  # Those of one run.
    outputs: Tensor  # On the CPU, with a row for each step.
    tokens: tuple[int, ...] = ()  # What each step chose, where that is the next one's input.


Measure = Callable[
    [ModuleType, torch.device], dict[str, Result]
]  # For "eager", "compiled" or both.


def calls_in(ar: ModuleType, run: Callable[[], object]) -> dict[str, int]:
    before = ar.stats()
    run()
    return {name: now - before[name] for name, now in ar.stats().items() if now > before[name]}


def compare(measure: Measure, repo: str | None, title: str) -> None:
    """All ranks call. The first prints the table and a verdict, or exits if the outputs differ."""
    if hub.device_type() != "neuron":
        sys.exit("this torch has no neuron device; docs/trainium.md says what to install")
    if "RANK" not in os.environ:
        sys.exit("start it with torchrun --nproc-per-node 4")
    results: dict[str, dict[str, Result]] = {}
    speaks = os.environ["RANK"] == "0"
    for name, variables in CONTENDERS.items():
        os.environ.update(variables)
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                platform, results[name] = process.submit(_run, name, measure, repo).result()
        except Exception as error:
            if name in (OURS, BASELINE):
                raise
            print(f"{name} is experimental, and is left out since it failed: {error!r}", flush=True)
        if speaks and name == BASELINE:  # Now, in case the experimental contender hangs.
            print(f"\n{title}, on {os.environ['WORLD_SIZE']} ranks of {platform}")
            print(f"{'':<38}  tokens/s  first token (ms)  differs by  eager calls by route")
            _print_rows(OURS, results)
        if speaks and name != OURS and name in results:
            _print_rows(name, results)
    if speaks:
        _conclude(results, platform)


def _print_rows(name: str, results: dict[str, dict[str, Result]]) -> None:
    for mode, result in results[name].items():
        figures = f"{result.tokens_per_second:>9.1f} {result.first_token_seconds * 1e3:>17.1f}"
        error = difference(result, results[BASELINE][mode])
        print(f"{f'{name}, {mode}':<38} {figures} {error:>11.4f}  {result.routes}", flush=True)


def _conclude(results: dict[str, dict[str, Result]], platform: str) -> None:
    if "stand-in" in platform:
        print("This is the stand-in, which computes on the CPU: the times mean nothing.")
    for mode, baseline in results[BASELINE].items():
        if not all(difference(each[mode], baseline) <= TOLERANCE for each in results.values()):
            sys.exit(
                f"The outputs DISAGREE: a step differs from dist's by over {TOLERANCE} of its norm."
            )
    print(f"The outputs agree: no step differs from dist's by over {TOLERANCE} of its norm.")
    print("\nThe verdict for this machine")
    for mode in results[BASELINE]:
        rates = {name: each[mode].tokens_per_second for name, each in results.items()}
        print(f"{mode}: {verdict(rates)}")


def verdict(rates: dict[str, float]) -> str:
    """Who made the most tokens a second, and how to get that."""
    winner, second, *_ = sorted(rates, key=rates.__getitem__, reverse=True)
    beaten = second if winner == OURS else OURS
    text = f"{winner} won, with {rates[winner] / rates[beaten]:.2f}x the speed of {beaten}."
    if winner == OURS:
        return f"{text} Keep the defaults."
    settings = CONTENDERS[winner].items()
    words = (f"{name}={shlex.quote(value)}" for name, value in settings if value != "0")
    return f"{text} Set {' '.join(words)}"


def _run(name: str, measure: Measure, repo: str | None) -> tuple[str, dict[str, Result]]:
    from torch_neuronx.utils import get_platform_target

    store, rank, size = next(dist.rendezvous("env://"))
    ar, device = hub.load(repo, store=dist.PrefixStore(name, store), rank=rank, world_size=size)
    result = measure(ar, device)
    warnings.filterwarnings("ignore", "barrier")  # Its advice would land inside the table.
    dist.barrier()
    dist.destroy_process_group()
    return str(get_platform_target()), result


def difference(ours: Result, theirs: Result) -> float:
    """Rounding may tip a choice between two tokens, after which the inputs differ too."""
    pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=True))
    steps = next((step + 1 for step, (a, b) in pairs if a != b), None)
    a, b = ours.outputs[:steps].float(), theirs.outputs[:steps].float()
    return float(((a - b).norm(dim=1) / b.norm(dim=1)).max())
