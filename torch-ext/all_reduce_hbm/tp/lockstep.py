"""Stands round a sharded model's forward, and has the ranks agree on all that they share.

On the way in: the inputs (checks.py), the replicated weights (replicas.py) and the random state
(rng.py). On the way out: the random state again, and the gradients (gradients.py).
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._torch.calls import are_transforms_active
from .._torch.sharding import assert_in_graph
from ..core.group import Ranks, members_of
from . import checks, gradients, pages, replicas, rng, trainium, vectors
from .digests import text_checksum
from .exchange import differ, equalise, gathered_numbers, meet, name_first, name_odd
from .layout import picklable
from .replicas import replicated
from .tensor import ShardedTensor, next_number, sharing_locals
from .threads import threads_of

__all__ = ["Lockstep", "lockstep_of", "replicated", "stand_before"]

_SEEDS = (
    "the ranks are seeded differently, so a compiled model would drop other values on each; call "
    "torch.manual_seed with the same seed on all ranks of a tensor-parallel group"
)


class Lockstep:
    """Stands before the `forward` of a sharded model, and of the models in it.

    `caches` are the classes whose objects hold each rank's own heads. `number` tells this model's
    weights from those of the group's other models. `rate_names` is for `rng.has_dropout`.
    """

    def __init__(
        self,
        ranks: Ranks,
        caches: tuple[type, ...],
        number: int | None = None,
        rate_names: tuple[str, ...] = (),
    ) -> None:
        members = members_of(ranks)
        self.ranks, self.caches, self.members = ranks, caches, members.ranks
        self.number = number or next_number(members.ranks)
        self.rate_names = rate_names
        self.threads = threads_of(ranks)
        self.probe = gradients.Probe(ranks)
        self.inside = False  # The checks have been made, by the thread `self.thread`.
        self.thread = 0
        self.has_run = False
        self.draws_on_trainium: bool | None = None  # Unknown until it has learnt there.

    def __deepcopy__(self, memo: object) -> "Lockstep":
        return Lockstep(self.ranks, self.caches, self.number, self.rate_names)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Lockstep, (picklable(self.ranks), self.caches, self.number, self.rate_names)

    def join(self, model: nn.Module) -> None:
        """Stand before the `forward` that `model` has now."""
        vars(model)["lockstep"] = self
        stand_before(model, "forward", self.forward)
        self.rate_names = tuple(sorted({*self.rate_names, *rng.rate_names(model)}))
        self._label(model)

    def _label(self, model: nn.Module) -> list[tuple[str, Tensor]]:
        """Name the sharded weights for messages. Returns all parameters, under all their names."""
        named: list[tuple[str, Tensor]] = list(model.named_parameters(remove_duplicate=False))
        for name, parameter in named:
            if isinstance(parameter, ShardedTensor):
                parameter.label = f"{name} (model {self.number})"
        return named

    def forward(self, model: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        if self.inside and (is_compiling or self.thread == threading.get_ident()):
            return forward(*args, **kwargs)
        inputs = list(checks.leaves([args, kwargs], self.caches))
        if is_compiling:
            return self._compiled(model, functools.partial(forward, *args, **kwargs), inputs)
        learns = torch.is_grad_enabled()
        if not (learns or model.training) and self._is_device_step(
            inputs, [*args, *kwargs.values()]
        ):
            with self._alone(may_wait=False):
                return forward(*args, **kwargs)
        before = checks.stamps(inputs)
        result = self._checked(model, functools.partial(forward, *args, **kwargs), inputs)
        checks.exempt_new(list(checks.leaves([args, kwargs, result], self.caches)), before)
        return result

    def _checked(self, model: nn.Module, run: Callable[[], Any], inputs: list[checks.Leaf]) -> Any:
        learns = torch.is_grad_enabled()
        with self.entered(model, inputs, learns, model.training) as drops:
            watching = self._watching_dropout(model, drops) if learns else contextlib.nullcontext()
            with watching, gradients.inside(model):
                result = run()
            if drops:
                self._check_same_masks()
        if learns:
            gradients.watch_outputs(checks.tensors(result, self.caches), model, self.ranks)
        return result

    def _is_device_step(self, inputs: list[checks.Leaf], arguments: list[object]) -> bool:
        """One more token for a cache on an accelerator, for which a check would have to wait."""
        cached = any(isinstance(x, self.caches) for x in arguments)
        on_device = any(
            isinstance(x, Tensor) and x.shape[1:2] == (1,) and not x.is_cpu for _, x in inputs
        )
        return self.has_run and cached and on_device

    def _compiled(self, model: nn.Module, run: Callable[[], Any], inputs: list[checks.Leaf]) -> Any:
        devices = {x.device.type for _, x in inputs if isinstance(x, Tensor)}
        drops = model.training and rng.has_dropout(model, self.rate_names)
        if drops and trainium.DEVICE in devices:  # Seeding and watching it need the host.
            return torch.compiler.disable(self._checked)(model, run, inputs)
        if devices != {"cpu"}:
            return self._probed(run(), model)
        differing = checks.differing_in_graph(inputs, self.ranks)
        assert_in_graph(~differing.any(), f"the ranks' inputs differ. {checks.SAME_BATCH}")
        if not model.training:
            return self._probed(run(), model)
        before = rng.random_state(differing)
        result = run()
        made = checks.tensors(result, self.caches)
        after = rng.random_state(made[0].detach() if made else before)
        assert_in_graph(~rng.drew_apart(before, after, drops, self.ranks), _SEEDS)
        return self._probed(result, model)

    def _probed(self, result: object, model: nn.Module) -> object:
        if torch.is_grad_enabled() and not checks.is_exporting():
            return self.probe.watched(result, model)
        return result

    @contextlib.contextmanager
    def entered(
        self, model: nn.Module, inputs: list[checks.Leaf], weights: bool, draws: bool
    ) -> Iterator[bool]:
        """Compare the inputs, and if asked, the weights and the random state.

        Yields whether the model has dropout.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._alone(may_wait=True))
            checks.require_same(inputs, self.ranks, "run a model", checks.OTHER_INPUTS)
            vectors.check_all(model.parameters())
            if (weights or not self.has_run) and not are_transforms_active():
                named = self._label(model)
                replicas.keep_equal(replicas.among(named), self.ranks)
                if not self.has_run:
                    self._equalise_buffers(model)
                    pages.collapse(model.parameters())  # By now they have their device and dtype.
                self.has_run = True
                stack.enter_context(sharing_locals(x for _, x in named))
            drops = draws and (
                rng.has_dropout(model) or bool(self.draws_on_trainium and model.training)
            )
            if draws:
                stack.enter_context(rng.first_ranks_state(self.ranks))
            if drops:
                rng.seed_device(_device_of(model))
            yield drops

    def _equalise_buffers(self, model: nn.Module) -> None:
        """For those made after the sharding. Later on, one may be a cache of this rank's heads."""
        buffers = dict(model.named_buffers())
        (names,) = meet(self.ranks, "compare its buffers", text_checksum([*buffers]))
        if buffers and not differ(names):
            shapes = gathered_numbers(
                [text_checksum(x.shape) for x in buffers.values()], self.ranks
            )
            pairs = zip(buffers.values(), shapes, strict=True)
            alike = [x for x, found in pairs if not (differ(found) or hasattr(x, "placements"))]
            equalise(alike, self.ranks)

    @contextlib.contextmanager
    def _alone(self, may_wait: bool) -> Iterator[None]:
        """Keep other threads out of the group's models, and let inner models skip the checks."""
        with self.threads.alone(may_wait):
            before, self.thread, self.inside = self.inside, threading.get_ident(), True
            try:
                yield
            finally:
                self.inside = before

    @contextlib.contextmanager
    def _watching_dropout(self, model: nn.Module, drops: bool) -> Iterator[None]:
        """On Trainium. The first forward shows whether there is dropout that no rate declares."""
        may_drop = drops or (model.training and self.draws_on_trainium is None)
        if may_drop and _device_of(model).type == trainium.DEVICE:
            watch = trainium.DropoutWatch()
            with watch:
                yield
            self.draws_on_trainium = watch.saw_dropout
        else:
            yield

    def _check_same_masks(self) -> None:
        (states,) = meet(self.ranks, "finish a forward with dropout", rng.state_checksum())
        if differ(states):
            raise RuntimeError(
                f"during this forward {name_odd(states, self.ranks)} drew other random numbers "
                f"than {name_first(self.ranks)}, so their dropout masks may differ. If another "
                "thread draws numbers, give it a torch.Generator of its own"
            )


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def lockstep_of(model: nn.Module) -> Lockstep:
    """That of a model which `parallelize` has sharded, or of the first such model in it."""
    return next(vars(each)["lockstep"] for each in model.modules() if "lockstep" in vars(each))


def stand_before(model: nn.Module, name: str, function: Callable) -> None:
    """Have `model.name(...)` call `function(model, the method, ...)`. Copies keep to themselves."""
    method = getattr(model, name)
    bound = functools.partial(function, model, method)
    vars(model)[name] = functools.update_wrapper(bound, method, ("__name__", "__doc__"), ())
