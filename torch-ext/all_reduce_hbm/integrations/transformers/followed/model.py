"""The model that the caller holds. It has the real one's class and modules, but not its weights.

So transformers' own `generate` and pipelines run on it, in the caller, and only forwards are sent.
"""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache, PreTrainedConfig, PreTrainedModel, logging
from transformers.dynamic_module_utils import init_hf_modules

from ....followers.caller import Followers, Handle
from ....routes.shm import native
from ..loading import Loaded
from . import caches, ranks
from .hollow import Absent, Hollow, refuse


def load(followers: Followers, read: Callable[[], Loaded], remote_code: bool) -> Loaded:
    """Have every follower call `read`, and return the caller's model for what they have read."""
    noise = logging.get_verbosity(), logging.is_progress_bar_enabled()
    handle = followers.keep(ranks.load, read, torch.get_rng_state(), *noise)
    if remote_code:
        init_hf_modules()  # The model's class is then found where the ranks have stored its code.
    outline = followers.call(ranks.outline, handle)
    with torch.device("meta"):
        model = outline.kind(outline.config)
    if outline.generation_config is not None:
        model.generation_config = outline.generation_config
    _hollow_out(model.eval(), outline.dtype, _Link(followers, handle, model.config))
    return Loaded(model, outline.report)


def _hollow_out(model: PreTrainedModel, dtype: torch.dtype, link: "_Link") -> None:
    absent = {x: Absent.like(x, dtype) for x in (*model.parameters(), *model.buffers())}
    ends = [model.get_output_embeddings()]
    with contextlib.suppress(NotImplementedError):
        ends.append(model.get_input_embeddings())
    for path, module in model.named_modules():
        own = {"recurse": False, "remove_duplicate": False}
        for name, x in [*module.named_parameters(**own), *module.named_buffers(**own)]:
            setattr(module, name, absent[x])
        # These take and give whole tensors. Any other module might give one rank's part.
        mixin = (
            _Model if isinstance(module, PreTrainedModel) else _Whole if module in ends else Hollow
        )
        kind: type = type(module)
        module.__class__ = _mixed(mixin, kind)
        vars(module).update(link=link, path=path)
        if module is model:
            module.settable = "generation_config", "name_or_path", "forward", "generate"
        module.freeze()


@functools.cache
def _mixed(mixin: type[Hollow], kind: Any) -> type:
    """transformers reads a model's name, its source file and the signature of its forward."""

    @functools.wraps(kind.forward)
    def forward(self: Hollow, /, *args: object, **kwargs: object) -> object:
        return mixin.forward(self, *args, **kwargs)

    members = {"__module__": kind.__module__, "forward": forward}
    return type(kind.__name__, (mixin, kind), members)


class _Link:
    """A model's way to its ranks. It keeps their config equal to the caller's."""

    def __init__(self, followers: Followers, handle: Handle, config: PreTrainedConfig) -> None:
        self.followers, self._handle, self._config = followers, handle, config
        self._sent = copy.deepcopy(vars(config))

    def call(self, function: Callable[..., object], *args: object) -> object:
        if vars(self._config) != self._sent:
            now, self._sent = copy.deepcopy(vars(self._config)), {}  # Empty, if interrupted.
            self.followers.call(ranks.configure, self._handle, self._config)
            self._sent = now
        return self.followers.call(function, self._handle, *args)


class _Whole(Hollow):
    link: _Link
    path: str

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        followers, given = self.link.followers, {}

        def sent(x: object) -> object:
            if not isinstance(x, Cache):
                return x
            handle = caches.handle_of(x, followers)
            given[handle.number] = x
            return handle

        spare = followers.handle()
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        named = {name: sent(x) for name, x in kwargs.items()}
        call = ranks.Forward(self.path, (*map(sent, args),), named, autocast, spare.number)
        return _received(self.link.call(ranks.forward, call), given, spare)


def _received(x: object, given: dict[int, object], spare: Handle) -> object:
    """`given` has the caches that went into the forward, by the numbers of their handles."""
    if isinstance(x, Tensor) and torch.is_grad_enabled() and x.is_floating_point():
        return _NoBackward.apply(x.clone(), torch.empty(0, requires_grad=True))
    if isinstance(x, ranks.Returned):
        return caches.held(spare, x.description) if x.description else given[x.number]
    if isinstance(x, ranks.Output):
        return x.kind(**{name: _received(each, given, spare) for name, each in x.fields.items()})
    if isinstance(x, (tuple, list)):
        return type(x)(_received(each, given, spare) for each in x)
    return x


class _NoBackward(torch.autograd.Function):
    """A forward may run with gradients on, as on a plain model. Only its backward is refused."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        refuse("training, or any other backward")


class _Model(_Whole):
    device = torch.device("cpu")  # `generate` asks at every step, and would walk the modules.

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        with _one_thread():
            return super().generate(*args, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self, save_directory: os.PathLike[str] | str, *args: Any, **kwargs: Any
    ) -> Any:
        if self.path:
            refuse("saving a part of it", "save the whole model")
        folder = os.path.abspath(save_directory)  # The caller may have changed its folder.
        generation = getattr(self, "generation_config", None)
        return self.link.call(ranks.save, generation, (folder, *args), kwargs)

    def _refuse_adapters(self, *args: object, **kwargs: object) -> NoReturn:
        refuse("a change of adapters", "load the adapter's folder")

    load_adapter = add_adapter = set_adapter = delete_adapter = _refuse_adapters
    enable_adapters = disable_adapters = _refuse_adapters

    def generate_batch(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            "a sharded model has no continuous batching; pad the prompts and call generate"
        )

    init_continuous_batching = generate_batch

    def _get_static_cache_init_shape(self) -> None:
        """Each rank's cache takes the shape of its own heads at the first step."""

    def _supports_mm_encoder_outputs(self) -> bool:
        """Images then go to the forward, and are not encoded by a module here first."""
        return False


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """After picking a token, the caller's other threads would spin on the ranks' cores.

    OpenMP's setting holds for this thread alone, where torch's would also reach new threads.
    """
    before, choose = torch.get_num_threads(), native.openmp("omp_set_num_threads") or int
    choose(1)
    try:
        yield
    finally:
        choose(before)
