"""Notices when a library has renamed something that sharded models depend on."""

from collections.abc import Iterable


def require_attributes(owner: object, names: Iterable[str], feature: str) -> None:
    """Going on without one of them could give a wrong result."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        title = getattr(owner, "__name__", type(owner).__name__)
        raise RuntimeError(
            f"{feature} needs {title}.{missing[0]}, which this version of its library lacks; "
            "install an earlier version of that library, or a later one of all_reduce_hbm"
        )
