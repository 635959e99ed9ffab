from . import autocast, backend, device  # noqa: F401
from .distributed import mesh_registry  # noqa: F401
from .nki_hop import wrap_nki  # noqa: F401


def autoload():
    """`import torch` calls this, as it does for the real package. Importing was all the work."""
