"""Has transformers' own loader read only this rank's slices.

It does that for any parameter that is a DTensor when the weights are read, so the model must be
sharded after it is built and before it is read. A subclass of the model's class, made for one call,
overrides the method that reads. Nothing in transformers changes, so other loads are not affected.
"""

import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...tp.layout import Layout
from ...tp.modules import Sharded
from ...tp.trimming import trim
from ...versions import require

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.modeling_utils import LoadStateDictConfig

_OWN_PARALLELISM = "distributed_config", "tp_plan", "tp_size", "device_mesh"
_SPREADING = "auto", "balanced", "balanced_low_0", "sequential", "disk"

_reading = ContextVar("reading", default=False)


class Loaded(NamedTuple):
    model: "PreTrainedModel"
    report: dict[str, object] | None  # What `output_loading_info=True` asks for.


def check(options: Mapping[str, object]) -> torch.device | None:
    """Refuse what a sharded model cannot follow, and return the device that `device_map` names."""
    require("transformers", "from_pretrained")
    for name in _OWN_PARALLELISM:
        if options.get(name) is not None:
            raise ValueError(f"from_pretrained shards the model itself, so leave out {name}")
    if "device" in options:
        raise TypeError(
            "from_pretrained has no `device`; as in transformers, name it with "
            f"device_map={str(options['device'])!r}"
        )
    if (given := options.get("device_map")) is None:
        return None
    named: list[Any] = list(given.values()) if isinstance(given, Mapping) else [given]
    if len({*map(str, named)}) != 1 or named[0] in _SPREADING:
        raise ValueError(
            f"device_map={given!r} would spread the model over devices, but each rank keeps its "
            "slices on one; name that one, as in device_map='neuron', or leave out device_map"
        )
    return torch.device(named[0])


def load(
    auto_class: type | None,
    name: str | PathLike[str] | None,
    options: Mapping[str, object],
    shard: Callable[[nn.Module], object],
) -> Loaded:
    """Call `auto_class.from_pretrained(name, **options)`, and `shard` on the model it builds."""
    from transformers import AutoModelForCausalLM

    sharded = False

    def shard_once(model: nn.Module) -> None:
        nonlocal sharded
        if not sharded:
            shard(model)
        sharded = True

    result = _loader(auto_class or AutoModelForCausalLM, shard_once).from_pretrained(
        name, **options
    )
    loaded = Loaded(*result) if isinstance(result, tuple) else Loaded(result, None)
    shard_once(loaded.model)  # Remote code and distributed checkpoints have been read whole.
    return loaded


def _loader(kind: Any, shard: Callable[[nn.Module], None]) -> Any:
    """A subclass of an auto class or a model's class, whose `from_pretrained` reads slices."""
    from transformers import PreTrainedModel

    members: dict[str, object] = {"__module__": kind.__module__}
    if not issubclass(kind, PreTrainedModel):
        members["_model_mapping"] = _Loaders(_member(kind, "_model_mapping"), shard)
        return type(kind.__name__, (kind,), members)
    read = _member(kind, "_load_pretrained_model")

    def build(_: type, /, *args: object, **kwargs: object) -> object:
        return kind(*args, **kwargs)  # The model itself is of the ordinary class.

    def shard_and_read(
        model: nn.Module, state: object, files: object, config: "LoadStateDictConfig"
    ) -> object:
        shard(model)
        return _read_slices(model, config, lambda: read(model, state, files, config))

    members |= {"__new__": build, "_load_pretrained_model": staticmethod(shard_and_read)}
    return type(kind.__name__, (kind,), members)


def _member(kind: type, name: str) -> Any:
    if not hasattr(kind, name):
        raise TypeError(
            f"from_pretrained needs {kind.__name__}.{name}, which is missing. auto_class must be "
            "an auto class or a model's class of transformers; if it is, this release has changed "
            "its loader, so load the model whole and call parallelize"
        )
    return getattr(kind, name)


class _Loaders:
    """An auto class's table from configs to model classes, with a loader in place of each class."""

    def __init__(self, table: Any, shard: Callable[[nn.Module], None]) -> None:
        self._table, self._shard, self.register = table, shard, table.register

    def __contains__(self, config: type) -> bool:
        return config in self._table

    def __iter__(self) -> object:
        return iter(self._table)

    def __getitem__(self, config: type) -> list[type]:
        found = self._table[config]
        kinds = found if isinstance(found, (list, tuple)) else [found]
        return [_loader(kind, self._shard) for kind in kinds]


def _read_slices(
    model: nn.Module, config: "LoadStateDictConfig", read: Callable[[], object]
) -> object:
    """A weight that cannot be read in slices is read whole, and divided afterwards."""
    late = {}
    for path, module in model.named_modules():
        for key, layout in module.layouts.items() if isinstance(module, Sharded) else ():
            weight = getattr(module, key)
            if weight is not None and not _is_sliceable(f"{path}.{key}", layout, config):
                late[module] = weight.device_mesh
                whole = weight.new_empty(weight.shape)
                setattr(module, key, nn.Parameter(whole, weight.requires_grad))
    token = _reading.set(True)
    try:
        result = read()
    finally:
        _reading.reset(token)
    for module, mesh in late.items():
        module.divide(mesh)
    return result


def _is_sliceable(name: str, layout: Layout, config: "LoadStateDictConfig") -> bool:
    """The loader slices a file's tensors before it converts them. Some conversions need them whole.

    Stacking the experts commutes with slicing, and so does joining the pieces of a packed weight.
    """
    from transformers.core_model_loading import Concatenate, MergeModulelist

    if layout.placement.is_replicate():
        return True
    for converter in config.weight_mapping or ():
        steps = getattr(converter, "operations", ())
        if steps and any(re.search(pattern, name) for pattern in converter.target_patterns):
            found = [(type(step), getattr(step, "dim", None)) for step in steps]
            safe = [(MergeModulelist, 0), *[(Concatenate, layout.dim)] * (layout.packed > 1)]
            if found != safe or len(converter.source_patterns) != layout.packed:
                return False
    return True


def _give_back_memory(*_: object) -> None:
    """glibc would keep the pieces that the loader has joined into a weight, such as the experts."""
    if _reading.get():
        trim()


register_module_parameter_registration_hook(_give_back_memory)
