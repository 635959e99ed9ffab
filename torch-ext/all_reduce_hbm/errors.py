"""The errors that a collective raises when its group fails, and warnings that are given once."""

import warnings
from collections.abc import Iterable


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


def repeated(kind: type[CollectiveError], message: str) -> CollectiveError:
    """The error for a call on a group that has already failed."""
    return kind(
        "this group has failed; destroy the process group and make it anew. The cause: " + message
    )


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 1, 3"."""
    numbers = [str(rank) for rank in ranks]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(numbers)}"


_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"all_reduce_hbm: {message}", RuntimeWarning, stacklevel=2)
