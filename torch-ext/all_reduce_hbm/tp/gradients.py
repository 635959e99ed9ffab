"""Checks the way out of a sharded model: the ranks' backwards must agree.

Each rank's shards learn from the gradient that enters the model on that rank. If those differ, as
with rewards that are not deterministic, the model learns a mixture. So each backward ends with one
exchange, which compares the gradients of the outputs and of the replicated parameters.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.compiler import is_compiling

from .._torch.calls import are_transforms_active, base_of, is_legacy_batched
from .._torch.compiler import constant_when_compiled, opaque
from .._torch.sharding import after_backward, current_backward, tree_map_only
from ..core.compile import is_traced
from ..core.group import Members, Ranks, members_of
from . import replicas
from .digests import SKETCH_LENGTH, quick_checksums, sketch, text_checksum
from .exchange import differ, gathered, meet, name_first, name_odd

_Result = TypeVar("_Result")
_LEAST_TOLERANCE = 1e-4
_PROBE_ROWS = 64
_SAME_LOSS = (
    "The ranks of a tensor-parallel group must compute the same loss from the model's outputs, "
    "with the same labels, masks and rewards; broadcast those that are not deterministic. The "
    "gradients of this backward are wrong, so do not step with them."
)


class _Thread(threading.local):
    model: nn.Module | None = None  # The sharded model whose forward is running.
    has_watched = False  # That forward has already watched a layer's result.


_thread = _Thread()
# Only autograd keeps a backward's record alive, so one that raises leaves nothing behind.
_running: "weakref.WeakValueDictionary[tuple[int | None, Members], _Backward]"
_running = weakref.WeakValueDictionary()
_probes: "weakref.WeakValueDictionary[int, Probe]" = weakref.WeakValueDictionary()
_probe_numbers = itertools.count()


@contextlib.contextmanager
def inside(model: nn.Module) -> Iterator[None]:
    """Marks the forward of a model, which watches its outputs itself."""
    before = _thread.model, _thread.has_watched
    _thread.model, _thread.has_watched = model, False
    try:
        yield
    finally:
        _thread.model, _thread.has_watched = before


def watch(y: Tensor, ranks: Ranks) -> Tensor:
    """Return `y`, a layer's result that all ranks hold alike, and have its gradient compared.

    In a model's forward only the first such result is watched. A loss that passes by the model's
    outputs, as one on a hook's activations does, reaches that one through the residuals.
    """
    if is_compiling() or not y.requires_grad or _thread.has_watched:
        return y
    if current_backward() is None:
        _thread.has_watched = _thread.model is not None
        watch_outputs([y], _thread.model, ranks)
    return y


def watch_outputs(outputs: Iterable[Tensor], model: nn.Module | None, ranks: Ranks) -> None:
    """Have the backward compare their gradients, and those of `model`'s replicated parameters."""
    for output in outputs:
        # An edit in place, such as `logits /= temperature`, would drop a hook on a view.
        y = base if (base := base_of(output)).grad_fn else output
        if y.grad_fn and not (is_traced(y) or are_transforms_active()):
            tolerance = _tolerance_for(y)
            y.register_hook(functools.partial(_note, sketch(y), tolerance, model, ranks))


@constant_when_compiled
def _has_autocast(device: str) -> bool:
    """Dynamo 2.10 cannot trace this question."""
    return torch.amp.is_autocast_available(device)


def _tolerance_for(y: Tensor) -> float:
    """Ranks may round differently, as when they have other numbers of threads."""
    kind = y.device.type
    autocasts = _has_autocast(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if autocasts else y.dtype
    return max(_LEAST_TOLERANCE, 2 * torch.finfo(dtype).eps)


@opaque
def _note(
    value: Tensor, tolerance: float, model: nn.Module | None, ranks: Ranks, grad: Tensor | None
) -> None:
    if grad is None or grad.layout != torch.strided or is_traced(grad):
        return
    if not (are_transforms_active() or is_legacy_batched(grad)):
        _Backward.of(ranks).add(torch.stack([value, sketch(grad)])[None], tolerance, model)


class _Backward:
    """What has entered a group's models during one backward."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.tolerance = ranks, 0.0
        self.sketches: list[Tensor] = []  # Each is [outputs, (value, gradient), SKETCH_LENGTH].
        self.models: dict[nn.Module, None] = {}

    @classmethod
    def of(cls, ranks: Ranks) -> "_Backward":
        key = current_backward(), members_of(ranks)
        if (found := _running.get(key)) is None:
            meet(ranks, "start a backward")  # A rank that is logging a weight alone is met here.
            found = _running[key] = cls(ranks)
            after_backward(found.compare)
        return found

    def add(self, sketches: Tensor, tolerance: float, model: nn.Module | None) -> None:
        self.sketches.append(sketches)
        self.tolerance = max(self.tolerance, tolerance)
        if model is not None:
            self.models[model] = None

    @torch.no_grad()
    def compare(self) -> None:
        ranks, sketches = self.ranks, torch.cat([x.cpu() for x in self.sketches])
        gradients: dict[str, Tensor] = {}
        for index, model in enumerate(self.models):
            found = replicas.gradients_of(replicas.among(model.named_parameters()))
            gradients |= {
                f"{name} of model {index + 1}" if index else name: x for name, x in found.items()
            }
        entering, *checksums = quick_checksums([sketches, *gradients.values()])
        described = text_checksum([len(sketches), *gradients])
        used, outputs, parameters = meet(
            ranks, "finish a backward", described, entering, text_checksum(checksums)
        )
        if differ(used):
            raise ValueError(
                f"the loss of {name_odd(used, ranks)} depends on other outputs or parameters than "
                f"that of {name_first(ranks)}. {_SAME_LOSS}"
            )
        if differ(outputs):
            self._compare_outputs(gathered(sketches, ranks))
        if differ(parameters):
            replicas.settle_gradients(gradients, self.tolerance, ranks)

    def _compare_outputs(self, table: Tensor) -> None:
        """An output whose values differ, such as a rank's own heads, has a gradient of its own."""
        sums, sizes = table[..., :-1], table[..., -1].amax(0)
        distances = (sums - sums[0]).abs().amax(-1)
        finite = table.isfinite().all(-1)
        apart = (finite != finite[0]) | (distances > self.tolerance * sizes / 4)
        values, gradients = apart.unbind(-1)  # Each is [ranks, outputs].
        verdicts = (gradients & ~values.any(0)).any(1).tolist()
        if any(verdicts):
            raise ValueError(
                f"{name_odd(verdicts, self.ranks)} sent another gradient into the sharded model "
                f"than {name_first(self.ranks)}. {_SAME_LOSS}"
            )


class Probe:
    """Does the same for a compiled forward, which can neither add hooks nor visit the host.

    The graph takes one more leaf tensor, and its backward gives the sketches as that leaf's
    gradient. The leaf's hook then runs outside the graph.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.number = ranks, next(_probe_numbers)
        self.leaves: dict[str, Tensor] = {}  # By the type of device.
        self.model: nn.Module | None = None
        self.tolerance = _LEAST_TOLERANCE
        _probes[self.number] = self

    def watched(self, result: _Result, model: nn.Module) -> _Result:
        """`result`, with stand-ins for the tensors that need a gradient."""
        done: list[tuple[Tensor, Tensor]] = []

        def watched(y: Tensor) -> Tensor:
            if not y.requires_grad or hasattr(y, "placements"):
                return y
            _make_leaf(self.number, y.device.type)
            self.model, self.tolerance = model, _tolerance_for(y)
            row = self.leaves[y.device.type][len(done) % _PROBE_ROWS]
            done.append((y, _Sketching.apply(y, row)))
            return done[-1][1]

        return tree_map_only(Tensor, watched, result)


@constant_when_compiled
def _make_leaf(number: int, device: str) -> bool:
    if device not in (leaves := _probes[number].leaves):
        leaves[device] = torch.zeros(_PROBE_ROWS, 2, SKETCH_LENGTH).to(device).requires_grad_()
        leaves[device].register_post_accumulate_grad_hook(functools.partial(_read_leaf, number))
    return True


@opaque
def _read_leaf(number: int, leaf: Tensor) -> None:
    sketches, leaf.grad = leaf.grad, None
    if (probe := _probes.get(number)) and probe.model is not None and sketches is not None:
        _Backward.of(probe.ranks).add(sketches.detach(), probe.tolerance, probe.model)
        # A compiled forward compares no weights.
        parameters = replicas.among(probe.model.named_parameters())
        after_backward(functools.partial(replicas.keep_equal, parameters, probe.ranks))


class _Sketching(Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, row: Tensor) -> Tensor:
        ctx.save_for_backward(sketch(y))
        return y.clone()  # A view could not be edited in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, torch.stack([ctx.saved_tensors[0], sketch(grad)])
