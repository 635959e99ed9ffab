"""What a user can see of past calls: the counts behind `stats`, and profiler events."""

import contextlib
from collections.abc import Callable

from torch import Tensor
from torch.autograd import profiler

counts = dict.fromkeys(("nki", "shm", "staged", "dist", "local"), 0)

count_replays: Callable[[], int] = int  # Calls on `shm` that the core has counted for itself.

_NOTHING = contextlib.nullcontext()


def stats() -> dict[str, int]:
    """Return how many calls each route has been given in this process."""
    return {**counts, "shm": counts["shm"] + count_replays()}


def recorded(collective: str, route: str, x: Tensor) -> contextlib.AbstractContextManager[object]:
    counts[route] += 1
    if not profiler._is_profiler_enabled:
        return _NOTHING
    nbytes = x.numel() * x.element_size()
    return profiler.record_function(f"all_reduce_hbm::{collective} route={route} bytes={nbytes}")
