from . import backend, device  # noqa: F401
from .distributed import mesh_registry  # noqa: F401
from .nki_hop import wrap_nki  # noqa: F401
