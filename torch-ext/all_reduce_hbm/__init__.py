"""Fast collectives for tensor-parallel PyTorch, on Trainium and on CPUs."""

from importlib import import_module as _import
from typing import TYPE_CHECKING as _TYPING

from .autograd import NkiAllReduce
from .backend import register as _register_backend
from .buffers import empty
from .collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    copy_to_group,
    explain,
    gather_from_group,
    reduce_scatter,
    stats,
)
from .errors import CollectiveError, CollectiveTimeoutError, MismatchError, PeerLostError
from .fused.matmul import all_gather_matmul, matmul_reduce_scatter
from .fused.rmsnorm import all_reduce_rmsnorm
from .integrations.trl.configs import watch as _watch_trl_configs

if _TYPING:
    from . import layers
    from .integrations.transformers.styles import accelerate_transformers
    from .launch import init_process_group
    from .models import ColumnParallelLinear, RowParallelLinear, describe, parallelize
    from .pretrained import from_pretrained
    from .tp.loss import linear_cross_entropy
    from .tp.state import clip_grad_norm_, full_state_dict

__all__ = [
    "CollectiveError",
    "CollectiveTimeoutError",
    "ColumnParallelLinear",
    "MismatchError",
    "NkiAllReduce",
    "PeerLostError",
    "RowParallelLinear",
    "accelerate_transformers",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rmsnorm",
    "all_to_all",
    "broadcast",
    "clip_grad_norm_",
    "copy_to_group",
    "describe",
    "empty",
    "explain",
    "from_pretrained",
    "full_state_dict",
    "gather_from_group",
    "init_process_group",
    "layers",
    "linear_cross_entropy",
    "matmul_reduce_scatter",
    "parallelize",
    "reduce_scatter",
    "stats",
]

_ON_FIRST_USE = {
    "accelerate_transformers": ".integrations.transformers.styles",
    "init_process_group": ".launch",
    "ColumnParallelLinear": ".models",
    "RowParallelLinear": ".models",
    "describe": ".models",
    "parallelize": ".models",
    "from_pretrained": ".pretrained",
    "linear_cross_entropy": ".tp.loss",
    "clip_grad_norm_": ".tp.state",
    "full_state_dict": ".tp.state",
}


def __getattr__(name: str) -> object:
    if name == "layers":
        return _import(".layers", __name__)
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import(_ON_FIRST_USE[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_register_backend()
_watch_trl_configs()
