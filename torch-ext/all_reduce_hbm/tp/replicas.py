"""The parameters that all ranks hold whole: their values and gradients must stay equal.

Until a parameter has been trained, the first rank's value counts, as for a new head that each rank
drew by itself. After that, a difference shows that the ranks took different steps, which their
shards then took too, so it is an error. Only differences in the last bits are mended.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.sharding import local_of
from ..core.group import Ranks
from .digests import checksum, quick_checksums, text_checksum
from .exchange import differ, from_first, gathered_numbers, has_values, meet, name_first, name_odd
from .tensor import ShardedTensor

_TRAINED = "was_trained_in_a_group"  # A parameter's attribute. It has none before it is compared.
_SAMPLED_ROWS = 8
_SAME_STEPS = (
    "The ranks of a group must take the same steps: give them the same optimiser, learning rate "
    "and seed, and make any later change to the weights on all of them."
)
_SAME_MATHS = (
    "The ranks must compute the same loss, and draw no random numbers in another thread. If a "
    "parameter is used on a rank's own heads or features, add it to the model before parallelize. "
    "The gradients of this backward are wrong, so do not step with them."
)


def is_replicated(parameter: Tensor) -> bool:
    return not isinstance(parameter, ShardedTensor) or parameter.placements[-1].is_replicate()


def replicated(parameters: Iterable[Tensor]) -> list[Tensor]:
    """The memory of those that all ranks of the group hold alike."""
    return [_memory(p) for p in parameters if isinstance(p, nn.Parameter) and is_replicated(p)]


def _memory(x: Tensor) -> Tensor:
    return local_of(x) if isinstance(x, DTensor) else x


def among(parameters: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The replicated ones of these named parameters."""
    found = ((name, p) for name, p in parameters if isinstance(p, nn.Parameter))
    return {name: p for name, p in found if is_replicated(p) and has_values(_memory(p))}


@torch.no_grad()
def keep_equal(parameters: Mapping[str, Tensor], ranks: Ranks) -> None:
    """Compare those that learn or are new. Where all are equal, it costs one exchange."""
    learning = [_sample(p) for p in parameters.values() if p.requires_grad]
    has_new = not all(hasattr(p, _TRAINED) for p in parameters.values())
    described = text_checksum([(name, *p.shape) for name, p in parameters.items()])
    values = 0 if has_new else text_checksum(quick_checksums(learning))
    names, sums, new = meet(ranks, "compare its weights", described, values, has_new)
    if differ(names):
        raise ValueError(
            f"{name_odd(names, ranks)} has other parameters than {name_first(ranks)}; make each "
            "change to a sharded model on all its ranks"
        )
    if not (differ(sums) or any(new)):
        return
    table = gathered_numbers([checksum(_memory(p)) for p in parameters.values()], ranks)
    for (name, parameter), checksums in zip(parameters.items(), table, strict=True):
        if differ(checksums):
            own = _memory(parameter).detach()
            first = from_first(own, ranks)
            is_apart = getattr(parameter, _TRAINED, False) and not _is_rounded(own, first)
            (verdicts,) = gathered_numbers([is_apart], ranks)
            if any(verdicts):
                raise ValueError(
                    f"{name} has been trained, and is no longer the same on "
                    f"{name_odd(verdicts, ranks)} as on {name_first(ranks)}. {_SAME_STEPS}"
                )
            own.copy_(first)
        vars(parameter).setdefault(_TRAINED, False)


def _sample(parameter: Tensor) -> Tensor:
    """All of it, or some rows of a sharded layer's weight that is kept whole and being trained.

    Such weights can be a fifth of a model, and a step that differs shows in every row.
    """
    x = _memory(parameter)
    is_sampled = isinstance(parameter, ShardedTensor) and getattr(parameter, _TRAINED, False)
    return x[:_SAMPLED_ROWS] if is_sampled else x


def _is_rounded(own: Tensor, first: Tensor) -> bool:
    tolerance = min(8 * torch.finfo(own.dtype).eps, 2e-3)
    return is_close(own, first, tolerance * size_of(first))


def size_of(x: Tensor) -> float:
    """The 2-norm of its finite elements."""
    return float(torch.linalg.vector_norm(_widened(x).nan_to_num(0, 0, 0)))


def is_close(x: Tensor, y: Tensor, distance: float) -> bool:
    """Tensors that have both overflowed count as close: a GradScaler skips that step."""
    x, y = _widened(x), _widened(y)
    finite = [bool(each.isfinite().all()) for each in (x, y)]
    return size_of(x - y) <= distance if all(finite) else not any(finite)


def _widened(x: Tensor) -> Tensor:
    return x.detach().cpu().to(torch.complex128 if x.is_complex() else torch.float64)


def gradients_of(parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients to compare. From now on their parameters count as trained.

    A sharded layer's weight that is kept whole is left out: a sum over the ranks made its gradient.
    """
    found = {}
    for name, parameter in parameters.items():
        if parameter.requires_grad and (grad := parameter.grad) is not None:
            if hasattr(parameter, _TRAINED):
                setattr(parameter, _TRAINED, True)
            if not isinstance(parameter, ShardedTensor) and has_values(_memory(grad)):
                found[name] = _memory(grad)
    return found


@torch.no_grad()
def settle_gradients(gradients: Mapping[str, Tensor], tolerance: float, ranks: Ranks) -> None:
    """Name the gradients that differ. If only rounding parts them, take the first rank's."""
    table = gathered_numbers(quick_checksums(list(gradients.values())), ranks)
    differing = [name for name, sums in zip(gradients, table, strict=True) if differ(sums)]
    firsts = {name: from_first(gradients[name].detach(), ranks) for name in differing}
    floor = 1e-2 * max(map(size_of, gradients.values()))  # One whose terms cancel is all rounding.
    is_apart = [
        not is_close(gradients[name], first, tolerance * max(size_of(first), floor))
        for name, first in firsts.items()
    ]
    verdicts = dict(zip(differing, gathered_numbers(is_apart, ranks), strict=True))
    if wrong := [name for name in differing if any(verdicts[name])]:
        last = wrong[-1]  # A difference spreads to the parameters before it.
        others = f", as do {len(wrong) - 1} more before it" if wrong[1:] else ""
        raise ValueError(
            f"{last} has another gradient on {name_odd(verdicts[last], ranks)} than on "
            f"{name_first(ranks)}{others}. {_SAME_MATHS}"
        )
    for name, first in firsts.items():
        gradients[name].copy_(first)
