"""Which versions of Hugging Face's libraries the features that use them work with.

Check where a feature is used, never while a library is being imported: a program that does not use
the feature must keep running on any version.
"""

from importlib import import_module
from typing import Literal, NamedTuple

Library = Literal["transformers", "peft", "accelerate", "trl"]


class Range(NamedTuple):
    """The oldest release that the tests run on, and the next major one, which nobody has tried."""

    oldest: str
    below: str


SUPPORTED: dict[Library, Range] = {
    "transformers": Range("5.25.1", "6"),
    "peft": Range("0.22", "1"),
    "accelerate": Range("1.12", "2"),
    "trl": Range("1.20", "2"),
}


def works(library: Library) -> bool:
    """Import the library, and return whether its version is in the supported range."""
    return is_supported(library, import_module(library).__version__)


def is_supported(library: Library, version: str) -> bool:
    from packaging.version import Version  # Each of these libraries depends on it.

    release = Version(Version(version).base_version)  # A nightly counts as its coming release.
    return Version(SUPPORTED[library].oldest) <= release < Version(SUPPORTED[library].below)


def require(library: Library, feature: str) -> None:
    """Raise an ImportError, whose message starts with `feature`, unless the library works."""
    if not works(library):
        oldest, below = SUPPORTED[library]
        raise ImportError(
            f"{feature} needs {library} {oldest} or later, and older than {below}, but this is "
            f"{library} {import_module(library).__version__}; "
            f"run pip install '{library}>={oldest},<{below}'"
        )
