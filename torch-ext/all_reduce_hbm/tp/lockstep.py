"""Keeps equal what must be equal on all ranks: replicated weights, inputs and random state."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._torch.calls import are_transforms_active
from .._torch.sharding import assert_in_graph, local_of
from ..core.group import Ranks, members_of
from ..errors import name_ranks
from . import checks, rng
from .exchange import equalise
from .tensor import ShardedTensor, sharing_locals

_CURE = (
    "The ranks of a tensor-parallel group each compute a part of the same batch. Give them the "
    "same one: a DistributedSampler takes the rank and size of the data-parallel group only."
)
_SEEDS = (
    "the ranks are seeded differently, so a compiled model would drop other values on each; call "
    "torch.manual_seed with the same seed on all ranks of a tensor-parallel group"
)


class Lockstep:
    """Stands before the `forward` of a sharded model, and of the models in it.

    `caches` are the classes whose objects hold each rank's own heads.
    """

    def __init__(self, ranks: Ranks, caches: tuple[type, ...]) -> None:
        self.ranks, self.caches = ranks, caches
        self.members, self.inside, self.has_run = members_of(ranks).ranks, False, False

    def __deepcopy__(self, memo: Any) -> "Lockstep":
        return Lockstep(self.ranks, self.caches)

    def join(self, model: nn.Module) -> None:
        """Stand before the `forward` that `model` has now."""
        vars(model)["lockstep"] = self
        stand_before(model, "forward", self.forward)

    def forward(self, model: nn.Module, forward: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if self.inside:
            return forward(*args, **kwargs)
        inputs = list(checks.leaves([args, kwargs], self.caches))
        if torch.compiler.is_compiling():
            return self._compiled(model, forward, inputs, args, kwargs)
        learns = torch.is_grad_enabled()
        if not (learns or model.training) and self._is_device_step(inputs, args, kwargs):
            with self._marked_inside():
                return forward(*args, **kwargs)
        is_plain = not are_transforms_active()
        before = checks.stamps(inputs) if is_plain else None
        named = model.named_parameters(remove_duplicate=False) if learns and is_plain else ()
        with (
            self.entered(model, inputs, learns, model.training),
            sharing_locals(x for _, x in named),
        ):
            result = forward(*args, **kwargs)
        if before is not None:
            checks.exempt_new(list(checks.leaves([args, kwargs, result], self.caches)), before)
        return result

    def _is_device_step(self, inputs: list[checks.Leaf], args: Any, kwargs: Any) -> bool:
        """One more token for a cache on an accelerator, for which a check would have to wait."""
        cached = any(isinstance(x, self.caches) for x in (*args, *kwargs.values()))
        on_device = any(
            isinstance(x, Tensor) and x.shape[1:2] == (1,) and not x.is_cpu for _, x in inputs
        )
        return self.has_run and cached and on_device

    def _compiled(
        self, model: nn.Module, forward: Callable, inputs: Any, args: Any, kwargs: Any
    ) -> Any:
        tensors = [x for _, x in inputs if isinstance(x, Tensor)]
        if not tensors or not all(x.is_cpu for x in tensors):
            return forward(*args, **kwargs)
        differing = checks.differing_in_graph(inputs, self.ranks)
        assert_in_graph(~differing.any(), f"the ranks' inputs differ. {_CURE}")
        if not model.training:
            return forward(*args, **kwargs)
        before = rng.random_state(differing)
        result = forward(*args, **kwargs)
        made = [x for _, x in checks.leaves(result, self.caches) if isinstance(x, Tensor)]
        after = rng.random_state(made[0].detach() if made else before)
        assert_in_graph(~rng.drew_apart(before, after, rng.has_dropout(model), self.ranks), _SEEDS)
        return result

    @contextlib.contextmanager
    def entered(self, model: nn.Module, inputs: Any, weights: bool, draws: bool) -> Iterator[None]:
        """Compare the inputs, and if asked, take the first rank's weights and random state."""
        self.check(inputs, "got other inputs", _CURE)
        if (weights or not self.has_run) and not are_transforms_active():
            # For what was added or initialised after the sharding.
            chosen = [p for p in model.parameters() if p.requires_grad or not self.has_run]
            equalise(replicated(chosen), self.ranks)
            self.has_run = True
        with rng.first_ranks_state(self.ranks) if draws else contextlib.nullcontext():
            if draws and rng.has_dropout(model):
                rng.seed_device(next(model.parameters()).device)
            with self._marked_inside():
                yield

    @contextlib.contextmanager
    def _marked_inside(self) -> Iterator[None]:
        self.inside, before = True, self.inside
        try:
            yield
        finally:
            self.inside = before

    def check(self, found: list[checks.Leaf], what: str, cure: str) -> None:
        differing = checks.differing(found, self.ranks)
        if differing.any():
            odd = name_ranks([rank for i, rank in enumerate(self.members) if differing[i]])
            raise ValueError(f"{odd} {what} than rank {self.members[0]}. {cure}")


def lockstep_of(model: nn.Module) -> Lockstep:
    """That of a model which `parallelize` has sharded, or of the first such model in it."""
    return next(vars(each)["lockstep"] for each in model.modules() if "lockstep" in vars(each))


def replicated(parameters: list[Any]) -> list[Tensor]:
    """The memory of those that all ranks of the group hold alike."""
    return [
        local_of(p) if isinstance(p, DTensor) else p
        for p in parameters
        if isinstance(p, nn.Parameter)
        if not isinstance(p, ShardedTensor) or p.placements[-1].is_replicate()
    ]


def stand_before(model: nn.Module, name: str, function: Callable) -> None:
    """Have `model.name(...)` call `function(model, the method, ...)`. Copies keep to themselves."""
    method = getattr(model, name)
    bound = functools.partial(function, model, method)
    vars(model)[name] = functools.update_wrapper(bound, method, ("__name__", "__doc__"), ())
