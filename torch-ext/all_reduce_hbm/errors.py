"""The errors that a collective raises when its group fails, and what is said only once."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Sequence

LONG_WAIT_SECONDS = 30.0  # Read it from this module at each use: tests lower it.


class CollectiveError(RuntimeError):
    """A group has failed. Its later calls repeat the error until it is destroyed and made anew."""


class PeerLostError(CollectiveError):
    """A rank of the group has exited, was killed or has given up."""


class CollectiveTimeoutError(CollectiveError):
    """A rank of the group did not arrive in time."""


class MismatchError(CollectiveError):
    """The ranks of the group made different calls."""


class AbsentError(PeerLostError, CollectiveTimeoutError):
    """A rank did not finish a group's set-up. Until then a dead rank and a late one look alike."""


class FirstFailure:
    """Keeps a group's first error as text: its traceback would keep tensors and groups alive."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._kept: tuple[type[CollectiveError], str] | None = None

    def keep(self, error: BaseException) -> None:
        if self._kept is None and isinstance(error, CollectiveError):
            self._kept = type(error), str(error)
        elif self._kept is None:
            self._kept = PeerLostError, f"rank {self._rank} left a call half way, with {error!r}"

    def repeat(self) -> None:
        if self._kept is not None:
            kind, cause = self._kept
            raise kind(
                f"this group has failed; destroy the process group and make it anew. Cause: {cause}"
            )


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 1, 3"."""
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"


def by_rank(ranks: Sequence[int], values: Sequence[object]) -> str:
    """Return "ranks 0, 1: this; rank 2: that", without the ranks whose value is None."""
    holders: dict[object, list[int]] = {}
    for rank, value in zip(ranks, values, strict=True):
        if value is not None:
            holders.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(holder)}: {value}" for value, holder in holders.items())


def say_long_wait(where: str, late: Iterable[int], timeout: float) -> None:
    """Once for a wait that has lasted LONG_WAIT_SECONDS. `where` is as in an error: "rank 0, in
    call 7 of group [0, 1], all_reduce(...)". `late` holds the global ranks that may be the cause.
    """
    say(
        f"{where}: has waited {LONG_WAIT_SECONDS:g} s for {name_ranks(late)}, and gives up after "
        f"{timeout:g} s. Check that every member makes this call."
    )


def say(message: str) -> None:
    """Write a line to stderr, from any thread."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no stderr.
        sys.stderr.write(f"all_reduce_hbm: {message}\n")
        sys.stderr.flush()


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"all_reduce_hbm: {message}", RuntimeWarning, stacklevel=2)


def warn_of_fallback(reason: str) -> None:
    """For a reason that the user could mend."""
    warn_once(f"calls go through torch.distributed, which is slower: {reason}")
