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

Turn = Callable[[int], list[float]]  # Makes that many calls, and returns the seconds of each.


class Timing(NamedTuple):
    """In seconds. A turn's time is its slowest rank's."""

    turns: list[float]  # The mean time of a call in each turn.
    p99: float  # Over single calls.

    @property
    def median(self) -> float:
        return statistics.median(self.turns)


def race(
    turns: Mapping[_Name, Turn], rounds: int, referee: dist.ProcessGroup
) -> dict[_Name, Timing]:
    """All ranks call this. `referee` is a gloo group of theirs that is not being timed."""
    calls = {}
    for name, turn in turns.items():
        (seconds,) = _slowest([min(turn(3))], referee)
        calls[name] = max(1, min(2000, round(TURN_SECONDS / seconds)))
    taken: dict[_Name, list[list[float]]] = {name: [] for name in turns}
    for index in range(rounds):
        for name in list(turns)[:: -1 if index % 2 else 1]:
            taken[name].append(turns[name](calls[name]))
    timings = {}
    for name, times in taken.items():
        singles = sorted(itertools.chain(*times))
        *means, p99 = _slowest(
            [*map(statistics.fmean, times), singles[len(singles) * 99 // 100]], referee
        )
        timings[name] = Timing(means, p99)
    return timings


def turn_of(call: Callable[[], object], device: torch.device | None = None) -> Turn:
    def waited_for() -> None:
        call()
        synchronize()

    run = call
    if device is not None and device.type != "cpu":
        run, synchronize = waited_for, torch.get_device_module(device).synchronize

    def turn(calls: int) -> list[float]:
        run()  # Compiles, brings the ranks together, and its buffers into the caches.
        clock = time.perf_counter
        stamps = [clock()]
        for _ in range(calls):
            run()
            stamps.append(clock())
        return [end - start for start, end in itertools.pairwise(stamps)]

    return turn


def _slowest(seconds: list[float], referee: dist.ProcessGroup) -> list[float]:
    values = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX, referee)
    return values.tolist()
