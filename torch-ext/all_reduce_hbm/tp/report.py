"""Tells how a model was divided."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.sharding import local_of
from .contents import layer_in
from .experts import Experts
from .linear import Column, Projection, Row
from .modules import Sharded

State = Literal["split", "gathers", "untried"]


class Part(NamedTuple):
    """A block of a sharded model, or a sharded module outside any block, such as the embedding."""

    name: str  # The module's, as in `named_modules`.
    state: State
    reason: str  # Why it is not split. It is empty if it is.
    held_bytes: int  # Of its sharded layers' parameters, on this rank.
    whole_bytes: int  # Of the same parameters in the whole model.


@dataclasses.dataclass(frozen=True)
class Division:
    """How a model is divided at this moment. Print it for a table."""

    parts: tuple[Part, ...]
    held_bytes: int  # Of all the model's parameters, on this rank.
    whole_bytes: int

    def __str__(self) -> str:
        rows = [("module", "state", "MiB held", "MiB whole", "why")]
        for name, state, reason, held, whole in self.parts:
            rows.append((name or "(the model)", state, _mib(held), _mib(whole), reason))
        rows.append(("all parameters", "", _mib(self.held_bytes), _mib(self.whole_bytes), ""))
        width = max(len(name) for name, *_ in rows)
        return "\n".join(
            f"{name:{width}}  {state:7}  {held:>9}  {whole:>9}  {reason}".rstrip()
            for name, state, held, whole, reason in rows
        )


def describe(model: nn.Module) -> Division:
    """Return how `model`, or any module of a sharded model, is divided over its group.

    Each of the result's `parts` has a `name`, a `state`, the `reason` if it is not "split", and the
    `held_bytes` of this rank beside the `whole_bytes`. The state is that of the next call, so a
    block "gathers" only while a hook stands between its layers. A block of a plan of your own is
    "untried" until its first call. Nothing is sent, so one rank may call alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"describe takes an nn.Module, not {type(model).__name__}")
    layers = dict(_layers(model))
    blocks = {
        vars(module)["split_block"].region: (name, vars(module)["split_block"].reason())
        for name, module in model.named_modules()
        if "split_block" in vars(module)
    }
    groups: dict[tuple[str, str | None], list[Tensor]] = {}
    for name, layer in layers.items():
        if isinstance(layer, Projection) and layer.region in blocks:
            key = blocks[layer.region]
        else:
            key = _by_itself(name, layer, layers)
        groups.setdefault(key, []).extend(layer.parameters())
    parts = [
        Part(name, _state(reason), _UNTRIED if reason is None else reason, *_bytes(parameters))
        for (name, reason), parameters in groups.items()
    ]
    return Division(tuple(parts), *_bytes(model.parameters()))


_UNTRIED = "its first call will show what stands between its layers"


def _layers(model: nn.Module) -> Iterator[tuple[str, Sharded]]:
    """The sharded modules, each under the name of its adapter if it has one."""
    inside: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if not name.startswith(inside) and (layer := layer_in(module)) is not None:
            inside = (f"{name}.",)
            yield name, layer


def _by_itself(name: str, layer: Sharded, layers: dict[str, Sharded]) -> tuple[str, str]:
    """The name and reason for a module that is in no block that can be split.

    Layers that always gather are listed under their parent, if that has columns and rows.
    """
    if isinstance(layer, Experts):
        return name, layer.reason()
    gathers = isinstance(layer, Column) and layer.gather_output
    if not (gathers or (isinstance(layer, Row) and layer.split_input)):
        return name, ""
    parent = name.rpartition(".")[0]
    siblings = [each for path, each in layers.items() if path.rpartition(".")[0] == parent]
    is_block = all(any(isinstance(each, end) for each in siblings) for end in (Column, Row))
    return parent if is_block else name, vars(layer).get("reason", "it has gather_output=True")


def _state(reason: str | None) -> State:
    return "untried" if reason is None else "gathers" if reason else "split"


def _bytes(parameters: Iterable[Tensor]) -> tuple[int, int]:
    held = whole = 0
    for x in parameters:
        held += (local_of(x) if isinstance(x, DTensor) else x).numel() * x.element_size()
        whole += x.numel() * x.element_size()
    return held, whole


def _mib(count: int) -> str:
    return f"{count / 2**20:.2f}"
