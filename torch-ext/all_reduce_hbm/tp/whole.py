"""Operations that must see a sharded model as a whole. All ranks call them."""

import torch
from torch import Tensor, nn

from ..collectives import all_reduce
from ..core.group import Members, members_of
from .shards import ShardedModule, gather_spans


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the unsharded model's state dict on every rank, in CPU memory. Ties stay ties."""
    shards = _shards(model)
    gathered: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if id(tensor) not in gathered:
            whole = tensor.detach()
            if id(tensor) in shards:
                module, dim = shards[id(tensor)]
                whole = gather_spans(whole, module.spans, module.ranks, dim)
            gathered[id(tensor)] = whole.to("cpu", copy=id(tensor) not in shards)
        state[name] = gathered[id(tensor)]
    return state


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scale the gradients so that the whole model's have a 2-norm of at most `max_norm`.

    Returns the norm before clipping, equal on all ranks.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"pass the model itself, not a {type(model).__name__} of its parameters")
    shards = _shards(model)
    total = torch.zeros(())
    by_group: dict[Members, tuple[ShardedModule, Tensor]] = {}
    for parameter in model.parameters():
        if parameter.grad is None:
            continue
        wide = torch.promote_types(parameter.dtype, torch.float32)
        square = torch.linalg.vector_norm(parameter.grad, dtype=wide).square()
        if id(parameter) not in shards:
            total = square + total.to(square.device)
            continue
        module, _ = shards[id(parameter)]
        if module.spans.index(module.spans[module.rank]) != module.rank:
            square = torch.zeros_like(square)  # An earlier rank counts this shared span.
        group = members_of(module.ranks)
        by_group[group] = module, square + by_group[group][1] if group in by_group else square
    for module, squares in by_group.values():
        total = all_reduce(squares, module.ranks) + total.to(squares.device)
    norm = total.sqrt()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, norm)
    return norm


def _shards(model: nn.Module) -> dict[int, tuple[ShardedModule, int]]:
    """For the id of each sharded parameter, its module and the dimension that is divided."""
    return {
        id(getattr(module, name)): (module, dim)
        for module in model.modules()
        if isinstance(module, ShardedModule)
        for name, dim in module.sharded.items()
        if getattr(module, name) is not None
    }
