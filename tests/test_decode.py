"""The decode step in the core's kernels, against the unsharded model running its own code."""

import contextlib
import copy
import functools
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.tp import decode
from families import tiny
from support import taking

FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]
PROMPTS = torch.randint(101, (3, 5), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(5) >= torch.tensor([[0], [2], [4]])).long()


def models(family, dtype=torch.float32, **changes):
    whole = tiny(family, **{"attn_implementation": "sdpa", **changes}).eval().to(dtype)
    return whole, ar.parallelize(copy.deepcopy(whole))


@contextlib.contextmanager
def steps_in_kernels(count):
    taken, step = [], decode._step
    with mock.patch.object(decode, "_step", lambda *a: taken.append(step(*a)) or taken[-1]):
        yield
    assert sum(y is not None for y in taken) == count


def generated(model, prompts=PROMPTS, **options):
    """Three one-token steps, of two layers each."""
    torch.manual_seed(0)
    options |= {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 4}
    result = model.generate(prompts, **options)
    return result.sequences, result.logits


def assert_alike(sharded, whole, steps, **options):
    with steps_in_kernels(steps):
        ours = generated(sharded, **options)
    assert_close(ours, generated(whole, **options), atol=1e-4, rtol=1e-4)


def generates_alike(family, route):
    whole, sharded = models(family)
    with taking(route):
        assert_alike(sharded, whole, 6 * (route == "shm"), attention_mask=PADDING)
    if route == "shm":
        assert_alike(sharded, whole, 6, prompts=PROMPTS[:1])
        assert_alike(sharded, whole, 8, prompts=PROMPTS[:, :1], do_sample=True)
        assert_alike(sharded, whole, 6, attention_mask=PADDING, num_beams=2)
        assert_alike(sharded, whole, 6, cache_implementation="static", disable_compile=True)
        assert_alike(sharded, whole, 0, use_cache=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_whole_models_tokens_and_logits(on, family):
    on("shm", 2, generates_alike, family, "shm")


@pytest.mark.slow
def test_with_shared_kv_heads_and_on_the_dist_route(on):
    on("shm", 4, generates_alike, "qwen3", "shm")
    on("dist", 2, generates_alike, "mistral", "dist")


def stepped(model, masks=(None,) * 5, prompts=PROMPTS):
    """The logits for given tokens, a step at a time."""
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)
    with torch.inference_mode():
        steps = zip(prompts.split(1, 1), masks, strict=True)
        return torch.cat([model(token, mask, None, cache).logits for token, mask in steps], 1)


def in_16_bits():
    for family in ("llama", "qwen3"):
        for dtype in (torch.bfloat16, torch.float16):
            whole, sharded = models(family, dtype)
            with steps_in_kernels(10):
                ours = stepped(sharded)
            theirs, exact = stepped(whole), stepped(whole.float())
            assert ours.dtype == dtype
            assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()


def test_in_16_bits_it_is_as_near_to_fp32_as_the_whole_model(on):
    on("shm", 2, in_16_bits)


def partly_declined():
    whole, sharded = models("qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=1)
    additive = [torch.linspace(-2, 0, 3 * n).view(3, 1, 1, n) for n in (1, 2, 3)]
    for arguments in [(), (additive, PROMPTS[:, :3])]:
        with steps_in_kernels(6 if arguments else 10):
            ours = stepped(sharded, *arguments)
        assert_close(ours, stepped(whole, *arguments), atol=1e-4, rtol=1e-4)
    for layer in sharded.model.layers:
        layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.data.T.contiguous().T
    assert_alike(sharded, whole, 6)
    for model in (whole, sharded):
        norm = model.model.layers[0].input_layernorm
        parametrize.register_parametrization(norm, "weight", nn.Tanh())
    assert_alike(sharded, whole, 3)
    assert_alike(sharded.double(), whole.double(), 0)


def test_what_a_kernel_declines_is_left_to_the_model(on):
    on("shm", 2, partly_declined)


def doubled(function):
    """A change that keeps the function's name, as a careful patch does."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def changes_of(module):
    """Ways to change what a module does, each a context."""

    def double_result(called, _, result):
        return doubled(lambda: result)() if called is module else None

    yield lambda: module.register_forward_hook(double_result)
    yield lambda: module.register_forward_pre_hook(lambda _, args: tuple(x + 1 for x in args))
    yield lambda: nn.modules.module.register_module_forward_hook(double_result)
    yield lambda: mock.patch.object(module, "forward", doubled(module.forward))


def changed():
    whole, sharded = models("qwen3", num_hidden_layers=1)

    def agree():
        ours, theirs = (stepped(model, [None] * 2, PROMPTS[:, :2]) for model in (sharded, whole))
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    for name, _ in whole.model.layers[0].named_modules(prefix="model.layers.0"):
        modules = whole.get_submodule(name), sharded.get_submodule(name)
        for theirs, ours in zip(*map(changes_of, modules), strict=True):
            with theirs(), ours():
                agree()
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


def other_layers():
    for changes in ({"hidden_act": "gelu"}, {"attn_implementation": "eager"}):
        assert_alike(*models("llama", **changes)[::-1], 0)
    assert_alike(*models("gemma", pad_token_id=0)[::-1], 0)
    whole, sharded = models("mistral", attention_dropout=0.5)
    for twin in (copy.deepcopy(sharded), pickle.loads(pickle.dumps(sharded))):
        for model in (twin, other := copy.deepcopy(whole)):
            model.model.layers[0].input_layernorm.weight.data *= 2
        assert_alike(twin, other, 6)
    with steps_in_kernels(0):
        assert sharded(PROMPTS[:, :1]).logits.requires_grad
        generated(sharded.train())
        with torch.no_grad():
            compiled = torch.compile(sharded.eval(), backend="eager", fullgraph=True)
            assert_close(compiled(PROMPTS[:, :1]).logits, whole(PROMPTS[:, :1]).logits)


def test_other_layers_copies_and_modes(on):
    on("shm", 2, other_layers)
