"""A sharded model's weights, gradients and optimiser state, seen as those of the whole model."""

import contextlib
import functools
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer

from .._torch.sharding import before_spreading_full_tensors, tree_map_only
from ..errors import CollectiveError
from . import stored, vectors
from .replaced import Replaced, current
from .tensor import ShardedTensor, whole

PATIENCE = 15.0  # Seconds.


def is_sharded(model: object) -> bool:
    found = model.parameters() if isinstance(model, nn.Module) else ()
    return any(isinstance(parameter, ShardedTensor) for parameter in found)


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the unsharded model's state dict on every rank, in CPU memory. Ties stay ties.

    Args:
        model: A model that may be sharded. All its ranks call.
    """
    return gather_state(model.state_dict(keep_vars=True))


def gather_state(state: Mapping[str, object], keep: bool = True) -> Any:
    """`state` with whole copies on the CPU. A rank that does not `keep` them only takes part."""
    done: dict[int, Tensor | None] = {}

    def copied(x: Tensor) -> Tensor | None:
        if id(x) not in done:
            full = whole(x).detach()
            is_new = isinstance(x, ShardedTensor) and bool(x.cuts)
            done[id(x)] = full.to("cpu", copy=not is_new) if keep else None
        return done[id(x)]

    return tree_map_only(Tensor, copied, state)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the whole model's have a 2-norm of at most `max_norm`.

    Returns the norm before clipping, which is computed in at least fp32 and equal on all ranks.

    Args:
        model: A model that may be sharded. All its ranks call.
        max_norm: The largest norm that is left as it is.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model itself, not a {type(model).__name__} of its parameters")
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    if not grads:
        return torch.zeros(())
    wide = functools.reduce(torch.promote_types, [x.dtype for x in grads], torch.float32)
    norms = [whole(torch.linalg.vector_norm(x, dtype=wide)).to(grads[0].device) for x in grads]
    norm = torch.linalg.vector_norm(torch.stack(norms))
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def check_state(model: nn.Module, state: Mapping[str, object], prefix: str, *_: object) -> None:
    """Refuse another rank's state dict before any of it is loaded."""
    for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
        if isinstance(parameter, ShardedTensor) and hasattr(parameter, "layout_in_use"):
            stored.check(state.get(name), parameter, name)


def before_step(optimiser: Optimizer, *_: object) -> None:
    """Shard the state that an optimiser loaded from a file, or made before the sharding."""
    stepping = (p for group in optimiser.param_groups for p in group["params"])
    vectors.check_all(stepping, will_change=True)
    for group in optimiser.param_groups:
        for index, parameter in enumerate(group["params"]):
            if type(parameter) is Replaced:
                old, parameter = parameter, current(parameter)
                group["params"][index] = parameter
                if old in optimiser.state:
                    optimiser.state[parameter] = optimiser.state.pop(old)
            if type(parameter) is ShardedTensor and hasattr(parameter, "layout_in_use"):
                _fit_state(optimiser.state.get(parameter, {}), parameter)


def _fit_state(state: dict[str, Any], parameter: ShardedTensor) -> None:
    found = {key: x for key, x in state.items() if getattr(x, "ndim", None) == parameter.ndim}
    # Factored state, such as Adafactor's, has other shapes than its weight, so it is not sharded.
    is_factored = len({x.shape for x in found.values()}) > 1
    for key, x in found.items():
        if type(x) in (Tensor, DTensor) and (x.shape == parameter.shape or not is_factored):
            state[key] = stored.fitted(x, parameter, f"the optimiser's {key}")


@contextlib.contextmanager
def whole_state_dicts(owners: Iterable[nn.Module | Optimizer], keep: bool = True) -> Iterator[None]:
    """Meanwhile the `state_dict()` of these modules and optimisers is gathered. All ranks call."""

    def gather(owner: nn.Module | Optimizer, state: dict[str, object], *_: object) -> None:
        if isinstance(owner, nn.Module):
            state.update(with_ties(owner, state))
        state.update(gather_state(state, keep))

    with contextlib.ExitStack() as hooks:
        for owner in owners:
            hooks.enter_context(owner.register_state_dict_post_hook(gather))
        yield


def with_ties(model: nn.Module, state: Mapping[str, object]) -> dict[str, object]:
    """`state` with the parameters themselves, so that tied ones are gathered once, and stay so."""
    found = dict(model.named_parameters(remove_duplicate=False))
    return OrderedDict((name, found.get(name, x)) for name, x in state.items())


@contextlib.contextmanager
def all_ranks_call(call: str) -> Iterator[None]:
    """Names `call` where the others do not come: most scripts save on their first rank alone."""
    cure = f"{call} on a sharded model gathers its weights, so every rank must call it"
    text = f"all_reduce_hbm: rank {dist.get_rank()} has spent {PATIENCE:.0f} s saving. {cure}."
    timer = threading.Timer(PATIENCE, lambda: print(text, file=sys.stderr, flush=True))
    timer.daemon = True
    timer.start()
    try:
        yield
    except CollectiveError as error:
        raise RuntimeError(f"{cure}; on rank {dist.get_rank()}: {error}") from error
    finally:
        timer.cancel()


@functools.cache
def mend_broadcast_loading() -> None:
    """With `broadcast_from_rank0`, `set_state_dict` gives a packed shard one contiguous span.

    That is silently wrong, and torch has no hook there, so its function is wrapped.
    """

    def spread(entry: object, full: Tensor) -> Tensor | None:
        if not isinstance(entry, ShardedTensor):
            return None
        return entry.holding(entry.part_of(full).contiguous().clone())

    if not before_spreading_full_tensors(spread):
        raise RuntimeError(
            f"packed weights, such as gate_up_proj, cannot be sharded on torch {torch.__version__}"
            ", whose set_state_dict might then load them wrongly; install an earlier torch, or a "
            "later all_reduce_hbm"
        )
