"""Whether all ranks were given the same inputs."""

import dataclasses
import enum
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.calls import are_transforms_active
from .._torch.compiler import constant_when_compiled
from .._torch.sharding import outside_transforms, version_of
from ..collectives import all_gather
from ..core.group import Ranks
from .digests import checksum, text_checksum
from .exchange import differ, from_first, gathered_numbers, meet, name_first, name_odd

SAME_BATCH = (
    "The ranks of a tensor-parallel group each compute a part of the same batch. Give them the "
    "same one: a DistributedSampler takes the rank and size of the data-parallel group only. Make "
    "the calls from one thread, since threads come in another order on each rank."
)
OTHER_INPUTS = "{odd} got other inputs than {first}. " + SAME_BATCH

_SCALARS = (bool, int, float, complex, str, bytes, enum.Enum, torch.dtype)
_NOT_DATA = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH = 8
_TOLERANCE = 1e-4  # Float inputs may differ in their last bits.
_PRIME = 16777213  # The largest that a float32 holds exactly.
_MADE = "made_by_a_sharded_model"

Leaf = tuple[str, object]  # Where in the arguments it is, and a tensor or a scalar.


def leaves(
    value: Any, opaque: tuple[type, ...], path: str = "", scalars: bool = True
) -> Iterator[Leaf]:
    """The tensors and scalars in `value`, but for those in objects of the `opaque` classes.

    Of an object of an unknown class only the tensors count, since it may well hold its rank.
    """
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_meta or hasattr(value, "placements")):
            yield path, value
    elif value is None or isinstance(value, opaque) or path.count(".") > _DEPTH:
        return
    elif isinstance(value, _SCALARS):
        if scalars:
            yield path, value
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            yield from leaves(value[name], opaque, f"{path}.{name}", scalars)
    elif isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(item, opaque, f"{path}.{index}", scalars)
    elif hasattr(value, "__array_interface__"):
        yield from leaves(value.tolist(), opaque, path, scalars)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            item = getattr(value, field.name, None)
            yield from leaves(item, opaque, f"{path}.{field.name}", scalars)
    elif not isinstance(value, _NOT_DATA) and hasattr(value, "__dict__"):
        known = scalars and isinstance(value, types.SimpleNamespace)
        for name, item in vars(value).items():
            if known or isinstance(item, (Tensor, list, tuple, dict)):
                yield from leaves(item, opaque, f"{path}.{name}", known)


def tensors(value: object, opaque: tuple[type, ...]) -> list[Tensor]:
    return [x for _, x in leaves(value, opaque, scalars=False) if isinstance(x, Tensor)]


def stamps(found: list[Leaf]) -> dict[int, int | None]:
    """By each float tensor's id, a number that changes when it is written to."""
    return {id(x): _stamp(x) for x in _floats(found)}


def exempt_new(found: list[Leaf], before: dict[int, int | None]) -> None:
    """What a forward returned or wrote may be a cache of this rank's heads, and come back."""
    for x in _floats(found):
        if id(x) not in before or before[id(x)] != _stamp(x):
            setattr(x, _MADE, True)


def _floats(found: list[Leaf]) -> list[Tensor]:
    return [_unwrapped(x) for _, x in found if isinstance(x, Tensor) and x.is_floating_point()]


def _unwrapped(x: Tensor) -> Tensor:
    """Under `vmap`, the whole batch."""
    return torch.func.debug_unwrap(x) if are_transforms_active() else x


def _stamp(x: Tensor) -> int | None:
    version = version_of(x)
    return checksum(x) if version is None and x.is_cpu else version


def require_same(found: list[Leaf], ranks: Ranks, purpose: str, message: str) -> None:
    """Raise on all ranks if some differ. `message` names them as `{odd}` and `{first}`."""
    if any(odd := differing(found, ranks, purpose)):
        raise ValueError(message.format(odd=name_odd(odd, ranks), first=name_first(ranks)))


def differing(found: list[Leaf], ranks: Ranks, purpose: str = "compare inputs") -> list[bool]:
    """For each rank, whether its leaves are not the first rank's. `purpose` is as for `meet`."""
    if are_transforms_active():
        found = [(path, _unwrapped(x) if isinstance(x, Tensor) else x) for path, x in found]
        with outside_transforms():
            return differing(found, ranks, purpose)
    exact: list[object] = []
    floats = []
    for path, x in found:
        if not isinstance(x, Tensor):
            exact.append((path, x))
        elif not (x.is_floating_point() or x.is_complex()):
            exact.append((path, x.shape, checksum(x.cpu().long())))
        elif not hasattr(x, _MADE):
            host = x.detach().cpu()
            if host.any():  # An empty cache has this rank's shape.
                exact.append((path, x.shape, x.dtype))
                floats.append(host)
    numbers = text_checksum(exact), text_checksum([checksum(x) for x in floats])
    verdicts, bits = meet(ranks, purpose, *numbers)
    if differ(bits) and not differ(verdicts):
        close = [_is_close(x, from_first(x, ranks)) for x in floats]
        (verdicts,) = gathered_numbers([all(close)], ranks)
    return [each != verdicts[0] for each in verdicts]


def _is_close(x: Tensor, first: Tensor) -> bool:
    tolerance = max(_TOLERANCE, 2 * torch.finfo(x.dtype).eps)
    usual = first.abs().nan_to_num(0, 0, 0).flatten().median().item()  # A mask's may be huge.
    return torch.allclose(x, first, tolerance, tolerance * min(usual, 1), equal_nan=True)


@constant_when_compiled
def is_exporting() -> bool:
    """Asked directly, Dynamo 2.10 always says yes."""
    return torch.compiler.is_exporting()


def differing_in_graph(found: list[Leaf], ranks: Ranks) -> Tensor:
    """Which ranks' CPU tensors differ, by a hash of the integers and a sketch of the floats.

    A graph cannot tell which tensors the model made, so it knows a cache of heads by its name.
    """
    integers = torch.zeros(1, dtype=torch.int64, device="cpu")
    floats = torch.zeros(2, dtype=torch.float32, device="cpu")
    for index, (path, x) in enumerate(found):
        if not isinstance(x, (Tensor, bool, int, float)):
            continue
        x = x if isinstance(x, Tensor) else torch.ones((), device="cpu") * x
        first = 1009 * index + (x.shape[0] if x.ndim else 1)
        if x.is_floating_point() or x.is_complex():
            if x.ndim > 2 and ("cache" in path or "past" in path):
                continue
            values = (x.real if x.is_complex() else x).detach().flatten().float()
            x = ~(values.abs() < 1e15)  # Where a mask hides, which would swamp the rest.
            values = values.masked_fill(x, 0)
            wave = (2.4 * torch.arange(first, first + len(x), device=x.device).float()).sin()
            norm = torch.linalg.vector_norm(values)
            sketch = torch.stack([(values * wave).sum() / norm, norm.log()])
            floats += sketch.nan_to_num(0, 0, 0).cpu()
        weights = torch.arange(first, first + x.numel(), device="cpu") ** 3
        integers += (weights * x.cpu().flatten().long() + weights).sum()
    table = all_gather(torch.cat([integers % _PRIME, floats])[None], ranks)
    return ((table - table[0]).abs() > _TOLERANCE).any(1)
