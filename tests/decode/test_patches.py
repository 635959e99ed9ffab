"""A model decodes with the code that it trains with, however that has been changed."""

import contextlib
import copy
import functools
import inspect
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import all_reduce_hbm as ar
from decoders import FAMILIES, PROMPTS, models, stepped, steps_in_kernels
from support import TORCHRUN, command


def logits(model):
    return stepped(model, [None] * 2, PROMPTS[:, :2])


def assert_agree(sharded, whole):
    assert_close(logits(sharded), logits(whole), atol=1e-4, rtol=1e-4)


def doubled(function):
    """A change that keeps the function's name, as a careful patch does."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


@contextlib.contextmanager
def subclassed(module, name):
    kind = type(module)
    module.__class__ = type(kind.__name__, (kind,), {name: doubled(getattr(kind, name))})
    yield
    module.__class__ = kind


def changes_of(module):
    """Ways to change what a module does, each a context."""

    def double_result(called, _, result):
        return doubled(lambda: result)() if called is module else None

    yield lambda: module.register_forward_hook(double_result)
    yield lambda: module.register_forward_pre_hook(lambda _, args: tuple(x + 1 for x in args))
    yield lambda: nn.modules.module.register_module_forward_hook(double_result)
    yield lambda: mock.patch.object(module, "forward", doubled(module.forward))
    yield lambda: mock.patch.object(module, "_call_impl", doubled(module._call_impl))
    yield lambda: mock.patch.object(module, "_compiled_call_impl", doubled(module._call_impl))
    yield lambda: mock.patch.object(module, "_forward_hooks", {-1: double_result})
    for name in ("__call__", "_call_impl", "forward"):
        yield functools.partial(subclassed, module, name)


def changed():
    whole, sharded = models("qwen3", num_hidden_layers=1)
    agree = functools.partial(assert_agree, sharded, whole)
    for name, _ in whole.model.layers[0].named_modules(prefix="model.layers.0"):
        modules = whole.get_submodule(name), sharded.get_submodule(name)
        for theirs, ours in zip(*map(changes_of, modules), strict=True):
            with theirs(), ours():
                agree()
            with steps_in_kernels(2):
                logits(sharded)
        if not name.endswith("proj"):
            kind = type(modules[0])
            with mock.patch.object(kind, "forward", doubled(kind.forward)), steps_in_kernels(0):
                agree()
    source = sys.modules[type(whole).__module__]
    for name in ("apply_rotary_pos_emb", "rotate_half"):
        with mock.patch.object(source, name, doubled(getattr(source, name))):
            agree()
    functions = source.ALL_ATTENTION_FUNCTIONS
    functions["sdpa"] = doubled(functions["sdpa"])
    agree()
    del functions["sdpa"]
    with steps_in_kernels(2):
        agree()


def test_no_hook_or_patch_is_bypassed(on):
    on("shm", 2, changed)


@contextlib.contextmanager
def another_kernel():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("silu", torch.tanh, "CPU")
        yield


@contextlib.contextmanager
def rewritten(source, kind):
    """As patches do that edit a method's text, and run it among its module's names."""
    text = inspect.getsource(kind.forward).strip().replace("(variance +", "(2 * variance +")
    exec(text, vars(source), made := {})
    with mock.patch.object(kind, "forward", made["forward"]):
        yield


@contextlib.contextmanager
def other_code(function, other):
    code, function.__code__ = function.__code__, other.__code__
    yield
    function.__code__ = code


def patches_of(whole):
    from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

    source, norm = sys.modules[type(whole).__module__], type(whole.model.norm)
    for owner, *names in [
        (F, "silu", "linear", "scaled_dot_product_attention"),
        (torch, "rsqrt"),
        (torch._C._nn, "silu"),
        (Tensor, "mean", "pow", "__neg__"),
        (nn.Parameter, "__mul__"),
        (nn.Linear, "forward"),
        (norm, "__call__"),
        (type(whole.model.layers[0].mlp), "__call__", "_call_impl"),
    ]:
        yield from (mock.patch.object(owner, name, doubled(getattr(owner, name))) for name in names)
    yield mock.patch.object(F, "silu", F.relu)
    yield mock.patch.object(torch, "rsqrt", torch.sqrt)
    yield mock.patch.object(Tensor, "mean", Tensor.sum)
    proxy = types.SimpleNamespace(**{**vars(torch), "rsqrt": torch.sqrt})
    yield mock.patch.object(source, "torch", proxy)
    yield mock.patch.object(norm, "weight", property(lambda _: 2.0), create=True)
    with mock.patch.multiple(norm, create=True, eps=0.1, _norm=GemmaRMSNorm._norm):
        yield mock.patch.object(norm, "forward", GemmaRMSNorm.forward)
    yield rewritten(source, norm)
    yield other_code(source.rotate_half, lambda x: x)
    yield another_kernel()


def patched():
    whole, sharded = models("mistral", num_hidden_layers=1)
    usual = logits(whole)
    for patch in patches_of(whole):
        with patch:
            assert not torch.allclose(logits(whole), usual, atol=1e-3), patch
            with steps_in_kernels(0):
                assert_agree(sharded, whole)
            later = ar.parallelize(copy.deepcopy(whole))
            assert_agree(later, whole)
        with steps_in_kernels(4):
            assert_agree(sharded, whole)
            assert_agree(later, whole)


def test_a_patch_before_or_after_parallelize_gives_the_patched_models_logits(on):
    on("shm", 2, patched)


def settings():
    whole, sharded = models("llama", num_hidden_layers=1)
    for path, name, value in [
        ("self_attn", "scaling", 2.0),
        ("input_layernorm", "variance_epsilon", 0.5),
        ("post_attention_layernorm", "weight", nn.Parameter(torch.linspace(0, 1, 72))),
        ("mlp", "act_fn", nn.Tanh()),
    ]:
        before = logits(sharded)
        for model in (whole, sharded):
            setattr(model.model.layers[0].get_submodule(path), name, value)
        assert not torch.equal(logits(sharded), before)
        assert_agree(sharded, whole)


def test_a_changed_setting_takes_effect_at_once(on):
    on("shm", 2, settings)


LIBRARIES = ("torch", "transformers")


def reachable_from(run):
    """Each function that the Python code of `run` could find, under a name which that code uses."""
    owners, names = {torch, F, Tensor, nn.Parameter, torch._C._nn}, {"__call__", "__getitem__"}
    names |= {"__add__", "__mul__", "__neg__", "__getattr__"}

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith(LIBRARIES):
            names.update(frame.f_code.co_names)
            owners.add(sys.modules[frame.f_globals["__name__"]])
            kinds = type(frame.f_locals.get("self")).__mro__
            owners.update(kind for kind in kinds if kind.__module__.startswith(LIBRARIES))

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    for owner in sorted(owners, key=str):
        for name in sorted(names):
            found = inspect.getattr_static(owner, name, None)
            binds = inspect.isfunction(found) or isinstance(
                found, (types.MethodDescriptorType, types.WrapperDescriptorType)
            )
            mutable = inspect.ismodule(owner) or not owner.__flags__ & 1 << 8
            if mutable and (binds or (inspect.ismodule(owner) and inspect.isbuiltin(found))):
                yield owner, name, found


# They only ask about torch's state, or read the configuration.
QUERIES = ("is_", "has_torch_function", "__getattribute__", "_get_tracing_state")


def every_function(family):
    whole, sharded = models(family, num_hidden_layers=1)
    x = torch.ones(2, 1, whole.config.hidden_size)
    given = {"position_embeddings": whole.model.rotary_emb(x, torch.ones(2, 1)), "cache": None}
    given |= {"position_ids": None, "use_cache": False}
    checked, unnoticed = set(), set()
    for mask in (None, torch.ones(2, 1, 1, 1, dtype=torch.bool)):
        theirs, ours = (
            functools.partial(model.model.layers[0], x, attention_mask=mask, **given)
            for model in (whole, sharded)
        )
        with torch.no_grad():
            for owner, name, found in reachable_from(theirs):
                calls = []

                def spy(*args, found=found, calls=calls, **kwargs):
                    calls.append(None)
                    return found(*args, **kwargs)

                with mock.patch.object(owner, name, functools.wraps(found)(spy)):
                    calls.clear()
                    theirs()
                    if (wanted := len(calls)) and not name.startswith(QUERIES):
                        checked.add(name)
                        with steps_in_kernels(None) as taken:
                            ours()
                        if taken != [None] and len(calls) != 2 * wanted:
                            unnoticed.add((owner, name))
            with steps_in_kernels(1):
                ours()
    assert not unnoticed, unnoticed
    assert checked > {"silu", "linear", "cat", "mean", "forward", "_call_impl", "rotate_half"}


@pytest.mark.parametrize(
    "family", [*(pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES[:3]), "qwen3"]
)
def test_no_function_that_the_layer_calls_can_be_patched_unnoticed(on, family):
    on("shm", 2, every_function, family)


EARLY = """
import torch, torch.nn.functional as F
{}
import all_reduce_hbm as ar
from decode.test_patches import assert_agree, models, steps_in_kernels

ar.init_process_group()
whole, sharded = models("llama")
with steps_in_kernels(0):
    assert_agree(sharded, whole)
"""


def run_early(folder, patch):
    (folder / "early.py").write_text(EARLY.format(patch))
    paths = {"PYTHONPATH": ":".join([str(folder), *sys.path])}
    command(*TORCHRUN, "--nproc-per-node=2", folder / "early.py", env=paths)


@pytest.mark.slow
def test_a_patch_from_before_the_import(tmp_path):
    run_early(tmp_path, "F.linear = lambda x, *rest, linear=F.linear: linear(x.tanh(), *rest)")
