"""The base class of modules that hold shards.

Sharding changes a module's class instead of replacing the module, so its hooks and ties stay.
"""

import functools
from typing import SupportsIndex

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._torch.modules import ModuleWithEvents
from .._torch.sharding import is_localised_by_ddp, local_of, parameters_of
from ..collectives import all_reduce, copy_to_group
from ..core.checks import needs_grad
from ..core.group import Ranks
from ..core.settings import read_settings
from . import files, stored
from .layout import Layout
from .replaced import Replaced, current, replace
from .state import mend_broadcast_loading
from .tensor import ShardedTensor, View, adopt

_ORDINARY = (Tensor, nn.Parameter, DTensor, ShardedTensor, View, Replaced)


class Sharded(ModuleWithEvents):
    """Its forward works on this rank's span of each parameter in `layouts`."""

    layout: Layout
    layouts: dict[str, Layout]
    retile = False

    @property
    def ranks(self) -> Ranks:
        return self.layout.ranks

    def use(self, layouts: dict[str, Layout]) -> None:
        """Divide the work. The parameters stay whole until `divide`."""
        self.layouts, self.layout = layouts, next(iter(layouts.values()))
        self.start, self.stop = self.layout.spans[self.layout.rank]
        self.placed = {name: (layout.placement,) for name, layout in layouts.items()}

    def divide(self, mesh: DeviceMesh) -> None:
        """Replace each whole parameter by this rank's shard of it."""
        for name, layout in self.layouts.items():
            # A tied weight may already have been sharded through its other module.
            parameter = current(parameters_of(self).get(name))
            if isinstance(parameter, nn.Parameter) and _is_plain(parameter):
                parameter = replace(parameter, ShardedTensor.of(parameter, mesh, self.placed[name]))
            if parameter is not None:
                setattr(self, name, parameter)
            if layout.packed > 1:
                mend_broadcast_loading()

    def own(self, name: str) -> Tensor:
        """This rank's span of a parameter, or of what pruning or the like has put in its place.

        A parameter that is absent, as a bias may be, stays None.
        """
        x, layout = getattr(self, name), self.layouts.get(name)
        if x is None or layout is None:
            return x
        if isinstance(x, DTensor):
            if x.placements != self.placed[name]:
                x = x.full_tensor()
            elif x.placements[0].is_replicate():
                x = x.to_local()
            else:
                return x.to_local()
        elif isinstance(x, View):
            x = x.clone()
        return layout.take(copy_to_group(x, self.ranks, retile=self.retile))

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if layout := vars(self).get("layouts", {}).get(name):
            if isinstance(value, Tensor) and is_localised_by_ddp(value):
                return self._keep_from_ddp(name)
            if isinstance(value, Tensor):
                value = _checked(name, current(value), layout)
        elif name == "qconfig":
            raise TypeError(_QUANTISED)
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self).get("layouts", {}):
            vars(self)["removed"] = dict(parameters_of(self))
        super().__delattr__(name)

    def _keep_from_ddp(self, name: str) -> None:
        """Given a `device_mesh`, DDP swaps DTensors for local tensors, which would look whole."""
        parameters = parameters_of(self)
        parameters.clear()
        parameters.update(vars(self).pop("removed"))
        local_of(parameters[name]).requires_grad_(False)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        return _blank, (getattr(self, "made_of", (type(self),)),), self.__getstate__()

    def __setstate__(self, state: dict[str, object]) -> None:
        layout = state["layout"]
        assert isinstance(layout, Layout)
        if not dist.is_initialized() or layout.members[layout.rank] != dist.get_rank():
            raise RuntimeError(
                f"this pickled module holds the shard of {layout.describe()}, and opens only "
                "there. Save ar.full_state_dict(model), or use save_pretrained or "
                "torch.distributed.checkpoint"
            )
        super().__setstate__(state)
        self.after_conversion()

    def after_conversion(self) -> None:
        """torch may have rebuilt the parameters as plain DTensors, so make them ours again."""
        for name, layout in self.layouts.items():
            if isinstance(parameter := parameters_of(self).get(name), DTensor):
                _checked(name, parameter, layout)

    def before_loading(self, state: dict[str, object], prefix: str) -> None:
        for name, parameter in parameters_of(self).items():
            given = state.get(prefix + name)
            is_ours = name in self.layouts and isinstance(parameter, ShardedTensor)
            if is_ours and isinstance(given, Tensor):
                state[prefix + name] = stored.fitted(given, parameter, prefix + name)


def sum_of_own(y: Tensor, ranks: Ranks, retile: bool) -> Tensor:
    """The sum over the ranks of a tensor that nobody else holds, in place if that saves a copy."""
    in_place = y.is_cpu or not (torch.compiler.is_compiling() or _kernel_may_sum(y.device.type))
    return all_reduce(y, ranks, retile=retile, out=y if in_place and not needs_grad(y) else None)


@functools.cache
def _kernel_may_sum(device: str) -> bool:
    """Trainium's kernel always makes a new tensor."""
    return device == "neuron" and read_settings().fast


_QUANTISED = (
    "a sharded layer cannot be quantised. Load ar.full_state_dict(model) into an unsharded model, "
    "and quantise that"
)


@functools.cache
def combined(*bases: type) -> type:
    """The class that inherits from these, under the name of the one that is not ours."""
    if len(bases) == 1:
        return bases[0]
    name = next(base.__name__ for base in bases if not issubclass(base, Sharded))
    return type(name, bases, {"made_of": bases})


def _blank(bases: tuple[type, ...]) -> object:
    return object.__new__(combined(*bases))


def _is_plain(x: Tensor) -> bool:
    """Whether it is an ordinary tensor. A device written in Python has its own subclass."""
    return type(x) in (nn.Parameter, type(torch.empty(0, device=x.device)))


def _checked(name: str, value: Tensor, layout: Layout) -> Tensor:
    """Check what replaces a sharded weight: a whole tensor, or a loader's or FSDP2's DTensor."""
    if value.shape[layout.dim : layout.dim + 1] != (layout.length,):
        raise ValueError(
            f"{name} is sharded, and must have its whole length of {layout.length} in dimension "
            f"{layout.dim}, but its shape is {list(value.shape)}; give it the whole tensor, or "
            "resize before sharding"
        )
    kind = type(value)
    is_ordinary = kind in _ORDINARY or kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    if not (is_ordinary or torch.compiler.is_compiling()):
        raise TypeError(f"{name} cannot be a {type(value).__name__}: {_QUANTISED}")
    if isinstance(value, DTensor) and value.placements[-1] == layout.placement:
        files.check_own(value)
        vars(value).pop("shard_cuts", None)
        adopt(value).layout_in_use = layout
    return value
