"""Finds what stands between a block's column and row layers, by running copies of the block.

One copy runs whole, and one more for each rank on that rank's features. In the copies the sharded
layers multiply nothing and send nothing: they note their inputs, and return fixed random numbers.
The block may be split if

- each rank's copy gives the row layers its slice of what the whole copy gives them,
- all copies return and store the same values, and
- the gradient of a row layer's input reaches only column layers, and parameters whose gradients the
  plan has summed.

Every rank runs all the copies, so all ranks come to the same verdict.
"""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge, saved_tensors_hooks

from .._torch.modules import state_without_hooks, unobserved
from .._torch.sharding import tree_leaves, tree_map_only
from .contents import layer_in
from .linear import Column, Projection
from .region import Region, shadowed
from .rng import has_dropout
from .shares import Arguments, Boundary, Shares

_Value = TypeVar("_Value")


class Verdict(NamedTuple):
    reason: str  # Why the block must gather. It is empty if the block may be split.
    outside: tuple[str, ...] = ()  # The modules that run before the columns or after the rows.


class _Unfit(Exception):
    """The block cannot be split, for the reason in the message."""


@dataclasses.dataclass(frozen=True)
class Subject:
    block: nn.Module
    region: Region
    shares: Shares
    boundary: Boundary


def verdict_on(subject: Subject, arguments: Arguments) -> Verdict:
    """The block and its arguments are left as they are."""
    try:
        with unobserved():
            numbers = _Numbers()
            whole = _Run(subject, arguments, None, numbers)
            outside = whole.check_gradients()
            for rank in range(len(subject.shares.layout.members)):
                part = _Run(subject, arguments, rank, numbers)
                part.check_against(whole)
                outside = [path for path in outside if part.shapes[path] == whole.shapes[path]]
    except _Unfit as error:
        return Verdict(str(error))
    except Exception as error:  # Gathering is right whatever the block does, and raises if it must.
        return Verdict(f"it cannot run on a part of its features ({error!r})")
    return Verdict("", tuple(outside))


class _Numbers:
    """What the sharded layers return. Each run's first layer gets the same, and so on."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.drawn: dict[tuple[int, torch.Size], Tensor] = {}

    def of_call(
        self, index: int, shape: torch.Size, dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Its scale grows along the features, so no two ranks' parts have the same statistics."""
        if (index, shape) not in self.drawn:
            x = torch.randn(shape, generator=self.generator, device="cpu")
            x *= torch.linspace(0.25, 2, shape[-1], device="cpu")
            self.drawn[index, shape] = x.to(device, dtype)
        return self.drawn[index, shape].detach().requires_grad_()


class _Run:
    """One forward of a copy of the block, on the features of `rank`, or on all if that is None."""

    def __init__(
        self, subject: Subject, arguments: Arguments, rank: int | None, numbers: _Numbers
    ) -> None:
        self.subject, self.rank, self.numbers = subject, rank, numbers
        self.calls = 0  # Of sharded layers.
        self.saved = 0  # How many tensors autograd has saved by our hook.
        self.columns: list[Tensor] = []  # What the block's column layers returned.
        self.rows: list[tuple[Projection, Tensor]] = []  # What its row layers were given.
        self.whole_inputs: list[Tensor] = []  # What every other sharded layer was given.
        self.outputs: dict[str, list[Tensor]] = {}  # Of each module.
        self.shapes: dict[str, list[torch.Size]] = {}  # Of each module's inputs and outputs.
        self.modules: dict[str, nn.Module] = {}  # The copies, but for those of sharded layers.

        block, self.arguments = self._copy(arguments)
        own = [] if rank is None else subject.shares.attributes(block, rank, False)
        with torch.random.fork_rng(devices=[]), saved_tensors_hooks(self._save, lambda x: x):
            with shadowed(own):
                output = subject.boundary.call(block.forward, self.arguments, rank)
            self.output = subject.boundary.whole_part(output)
            if not (self.columns and self.rows):
                raise _Unfit("its forward does not call both its column and its row layers")
            # A checkpoint between the layers would run again here, with the whole head counts.
            given = [x for _, x in self.rows if x.requires_grad]
            torch.autograd.grad([x.sum() for x in given], self.columns, allow_unused=True)

    def _save(self, x: Tensor) -> Tensor:
        self.saved += 1
        return x.detach()

    def _copy(self, arguments: Arguments) -> tuple[nn.Module, Arguments]:
        originals = dict(_modules_of(self.subject.block))
        twins = {path: object.__new__(type(module)) for path, module in originals.items()}
        memo: dict[int, object] = {id(originals[path]): twin for path, twin in twins.items()}
        for path, module in originals.items():
            twin, state = twins[path], state_without_hooks(module)
            if (layer := layer_in(module)) is not None:
                vars(twin).update(state, forward=functools.partial(self._stub, path, layer))
                continue
            for name in ("split_block", "lockstep"):  # Neither has a part in the copy's forward.
                state.pop(name, None)
            vars(twin).update(_copied(state, memo))
            self.modules[path], self.outputs[path], self.shapes[path] = twin, [], []
            twin.register_forward_hook(functools.partial(self._note, path), with_kwargs=True)
        if has_dropout(self.subject.block):
            for twin in self.modules.values():
                _switch_dropout_off(twin)
        arguments = _copied(arguments, memo)
        floats = [x for x in _tensors(arguments) if x.is_floating_point()]
        for x in floats[:1]:  # The input may come to need a gradient, though it needs none today.
            x.requires_grad_()
        # Autograd refuses to edit a leaf in place, which the block may do to its input.
        return twins[""], tree_map_only(Tensor, Tensor.clone, arguments)

    def _note(self, path: str, _: nn.Module, args: object, kwargs: object, output: object) -> None:
        self.outputs[path] += _tensors(output)
        self.shapes[path] += [x.shape for x in _tensors((args, kwargs, output))]

    def _stub(self, path: str, layer: nn.Module, *args: object, **kwargs: object) -> Tensor:
        x, weight = _tensors((args, kwargs))[0], next(layer.parameters())
        dtype = x.dtype if x.is_floating_point() else weight.dtype
        if not isinstance(layer, Projection):  # An embedding, or experts.
            self.whole_inputs += _tensors((args, kwargs))
            shape = x.shape if x.is_floating_point() else (*x.shape, weight.shape[1])
            return self._random(shape, dtype, x.device).clone()
        outputs, inputs = layer.weight.shape[:: -1 if layer.transposed else 1]
        ours, is_column = layer.region is self.subject.region, isinstance(layer, Column)
        own = layer.layout.of(self.rank) if ours and self.rank is not None else None
        if x.shape[-1] != (own.own_length if own and not is_column else inputs):
            raise _Unfit(f"what it gives {path} does not have the size of that layer's input")
        saved, y = self.saved, self._random((*x.shape[:-1], outputs), dtype, x.device)
        y[..., :1].sin()  # Autograd saves a tensor for this, by our hook unless another is set.
        if ours and self.saved == saved:  # A checkpoint would call the layer outside the block.
            raise _Unfit(f"it calls {path} under a checkpoint, or without gradients")
        if ours and not is_column:
            self.rows.append((layer, x))
            return y.clone()
        self.whole_inputs.append(x)
        if ours:
            self.columns.append(y)
        return (own.take(y, -1) if own else y).clone(memory_format=torch.contiguous_format)

    def _random(self, shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        self.calls += 1
        return self.numbers.of_call(self.calls, torch.Size(shape), dtype, device)

    def check_gradients(self) -> list[str]:
        """Returns the paths of the modules that have no part in what the row layers are given."""
        between = _graph_of([x for _, x in self.rows])
        around = _graph_of([*_tensors(self.output), *self.whole_inputs])
        parameters = {
            get_gradient_edge(parameter).node: f"{path}.{name}".lstrip(".")
            for path, module in self.modules.items()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        shares = self.subject.shares
        allowed = _graph_of(self.columns)
        for node, name in parameters.items():
            if name in shares.by_head or name.startswith(tuple(f"{x}." for x in shares.summed)):
                allowed.add(node)
            elif node in between:
                raise _Unfit(f"the parameter {name} acts between its layers")
            elif node not in around:
                raise _Unfit(f"the parameter {name} was not used, so it may act between its layers")
        if any(hasattr(node, "variable") for node in between - allowed):
            raise _Unfit("a tensor that needs a gradient enters between its layers")
        nodes = {path: _nodes(outputs) for path, outputs in self.outputs.items()}
        return [path for path, own in nodes.items() if own & around and not own & between]

    def check_against(self, whole: "_Run") -> None:
        assert self.rank is not None
        wanted = [layer.layout.of(self.rank).take(x, -1) for layer, x in whole.rows]
        if not _are_close([x for _, x in self.rows], wanted):
            raise _Unfit(
                "the code between its layers does not treat each head or feature by itself"
            )
        if not _are_close(self._visible(), whole._visible()):
            raise _Unfit("it returns or stores values from between its layers")

    def _visible(self) -> list[Tensor]:
        states = [vars(module) for module in self.modules.values()]
        return [*self.whole_inputs, *_reachable([self.output, self.arguments, states], set())]


def _modules_of(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but without the parts of sharded layers, and with each module once."""
    inside: tuple[str, ...] = ()
    for path, each in module.named_modules():
        if not path.startswith(inside):
            yield path, each
            inside += (f"{path}.",) * (layer_in(each) is not None)


def _copied(value: _Value, memo: dict[int, object]) -> _Value:
    """A deep copy whose tensors have no history, and whose parameters all need gradients."""
    for x in _reachable(value, set()):
        if id(x) not in memo:
            learns = x.is_floating_point() and (x.requires_grad or isinstance(x, nn.Parameter))
            memo[id(x)] = x.detach().clone().requires_grad_(learns)
    return copy.deepcopy(value, memo)


def _switch_dropout_off(module: nn.Module) -> None:
    """Masks of different shapes cannot be compared. A split block draws its own on each rank."""
    for name, value in vars(module).items():
        if type(value) is float and (name == "p" or "drop" in name):
            vars(module)[name] = 0.0


def _tensors(value: object) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor)]


def _reachable(value: object, seen: set[int]) -> Iterator[Tensor]:
    """The tensors in containers and in the attributes of objects, such as a cache."""
    for x in tree_leaves(value):
        if isinstance(x, Tensor):
            yield x
        elif not callable(x) and id(x) not in seen and hasattr(x, "__dict__"):
            seen.add(id(x))
            yield from _reachable(vars(x), seen)


def _nodes(tensors: Iterable[Tensor]) -> set[Node]:
    return {get_gradient_edge(x).node for x in tensors if x.requires_grad}


def _graph_of(tensors: Iterable[Tensor]) -> set[Node]:
    """Every node that a gradient of these tensors would pass through."""
    found = _nodes(tensors)
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found


def _are_close(found: list[Tensor], wanted: list[Tensor]) -> bool:
    """The same arithmetic on the same numbers may still round differently in another shape."""
    if [x.shape for x in found] != [x.shape for x in wanted]:
        return False
    for x, y in zip(found, wanted, strict=True):
        x, y = x.detach().cpu(), y.detach().cpu()
        if not x.is_floating_point():
            if not torch.equal(x, y):
                return False
            continue
        tolerance = max(1e-4, 2 * torch.finfo(x.dtype).eps)
        x, y = x.float().nan_to_num(0, 0, 0), y.float().nan_to_num(0, 0, 0)
        if not torch.allclose(x, y, tolerance, tolerance * y.abs().mean().item()):
            return False
    return True
