"""Times contenders in turns, so that a noisy machine treats them alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

_Name = TypeVar("_Name")

TURN_SECONDS = 0.01


class Timing(NamedTuple):
    """In seconds. A turn's time is its slowest rank's."""

    turns: list[float]  # The mean time of a call in each turn.
    p99: float  # Over single calls.

    @property
    def median(self) -> float:
        return statistics.median(self.turns)


def race(
    contenders: Mapping[_Name, Callable[[], object]],
    rounds: int,
    referee: dist.ProcessGroup,
    device: torch.device | None = None,
) -> dict[_Name, Timing]:
    """All ranks call this. `referee` is a gloo group of theirs that is not being timed."""
    runs = {name: _synchronised(run, device) for name, run in contenders.items()}
    calls = {}
    for name, run in runs.items():
        run()  # Compiles, and touches the buffers.
        seconds = _slowest([min(_turn(run, 3))], referee)[0]
        calls[name] = max(1, min(2000, round(TURN_SECONDS / seconds)))
    turns: dict[_Name, list[list[float]]] = {name: [] for name in runs}
    for index in range(rounds):
        for name in list(runs)[:: -1 if index % 2 else 1]:
            turns[name].append(_turn(runs[name], calls[name]))
    timings = {}
    for name, times in turns.items():
        singles = sorted(itertools.chain(*times))
        *means, p99 = _slowest(
            [*map(statistics.fmean, times), singles[len(singles) * 99 // 100]], referee
        )
        timings[name] = Timing(means, p99)
    return timings


def _turn(run: Callable[[], object], calls: int) -> list[float]:
    run()  # Brings the ranks together, and this contender's buffers into the caches.
    clock = time.perf_counter
    stamps = [clock()]
    for _ in range(calls):
        run()
        stamps.append(clock())
    return [end - start for start, end in itertools.pairwise(stamps)]


def _synchronised(run: Callable[[], object], device: torch.device | None) -> Callable[[], object]:
    if device is None or device.type == "cpu":
        return run
    synchronize = getattr(torch, device.type).synchronize
    return lambda: (run(), synchronize())


def _slowest(seconds: list[float], referee: dist.ProcessGroup) -> list[float]:
    values = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX, referee)
    return values.tolist()
