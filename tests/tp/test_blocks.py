"""A block is split only while all that stands between its layers is known. Otherwise it gathers."""

import contextlib
import copy
import functools
import gc
import io
import random
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import all_reduce_hbm as ar
from families import (
    EVEN,
    assert_same_gradients,
    assert_same_logits,
    gradients,
    loss,
    pair,
    tiny,
    tokens,
    whole_gradients,
    with_lora,
)
from oracle import data
from support import taking

PLAN = {"up": "colwise", "down": "rowwise"}
WIDTH, HEAD = 6, 2


def states(model):
    return {part.name: part.state for part in ar.describe(model).parts}


def reason(model, name=""):
    return next(part.reason for part in ar.describe(model).parts if part.name == name)


def assert_alike(sharded, whole, *more):
    results = []
    for model in (sharded, whole):
        model.zero_grad()
        x = data(0, (2, 3, WIDTH)).requires_grad_()
        y = model(x, *more)
        (y * data(1, y.shape)).sum().backward()
        results.append((y, x.grad, whole_gradients(model)))
    assert_close(*results, atol=1e-4, rtol=1e-3)


class Scale(nn.Module):
    def __init__(self, size, learns=True):
        super().__init__()
        values = torch.rand(size) + 0.5
        self.values = nn.Parameter(values) if learns else nn.Buffer(values)

    def forward(self, x):
        return x * self.values


class PerHead(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.unflatten(-1, (-1, HEAD))).flatten(-2)


# For a size, a module. Those in the first list treat each feature by itself, with no parameter.
KNOWN = [lambda _: nn.Tanh(), lambda _: nn.Identity(), lambda _: nn.SiLU(inplace=True)]
UNKNOWN = [
    nn.LayerNorm,
    Scale,
    lambda _: nn.PReLU(),
    lambda _: Scale(1),
    lambda size: Scale(size, learns=False),
    lambda size: nn.RMSNorm(size).requires_grad_(False),
    lambda size: nn.LayerNorm(size, elementwise_affine=False),
    lambda size: nn.Linear(size, size),
    lambda _: nn.Softmax(-1),
    lambda _: PerHead(nn.LayerNorm(HEAD)),
]
# What the block's own code may do between its layers, to `h`, given its input `x`.
CODE = [
    lambda self, h, x: h * self.side(x),
    lambda self, h, x: h + x.mean(-1, keepdim=True),
    lambda self, h, x: F.normalize(h, dim=-1),
    lambda self, h, x: h.flip(-1),
]


class Drawn(nn.Module):
    """A block with random modules before, between and after its layers, in a random order."""

    def __init__(self, rng):
        super().__init__()
        self.inner, self.code = HEAD * rng.choice([3, 4, 7]), None
        parts = {"up": nn.Linear(WIDTH, self.inner), "down": nn.Linear(self.inner, WIDTH)}
        inside = rng.choice(rng.choice([KNOWN, KNOWN, UNKNOWN]))
        parts["inside"] = inside(self.inner)
        for name in ("before", "after"):
            parts[name] = rng.choice(KNOWN[:2] + UNKNOWN)(WIDTH)
        if rng.random() < 0.2:
            self.code = rng.choice(CODE)
            parts["side"] = nn.Linear(WIDTH, 1)
        self.is_known = inside in KNOWN and not self.code
        for name in rng.sample(sorted(parts), len(parts)):
            self.add_module(name, parts[name])

    def forward(self, x):
        h = self.inside(self.up(self.before(x)))
        return self.after(x + self.down(self.code(self, h, x) if self.code else h))


def edited(x):
    return x.index_fill(-1, torch.tensor([1]), 0.5)


def with_parameter(module):
    module.added = nn.Parameter(torch.tensor(1.5))
    return module.register_forward_hook(lambda self, _, y: y * self.added)


HOOKS = [
    lambda module: module.register_forward_hook(lambda _, x, y: edited(y)),
    lambda module: module.register_forward_pre_hook(lambda _, x: edited(x[0])),
    lambda module: module.register_full_backward_pre_hook(lambda _, grads: (edited(grads[0]),)),
    with_parameter,
]


def drawn_blocks(seeds):
    seen = set()
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        whole = Drawn(rng)
        sharded = copy.deepcopy(whole)
        name, hook = rng.choice(["before", "up", "inside", "down", "after"]), rng.choice(HOOKS)
        if getattr(whole.inside, "inplace", False) and hook is HOOKS[2]:
            hook = HOOKS[0]  # torch forbids an edit in place after a backward hook.
        if hooks_first := rng.random() < 0.3:
            handles = [hook(getattr(model, name)) for model in (whole, sharded)]
        ar.parallelize(sharded, plan=PLAN)
        try:
            if not hooks_first:
                assert_alike(sharded, whole)
                assert states(sharded) == {"": "split" if whole.is_known else "gathers"}
                handles = [hook(getattr(model, name)) for model in (whole, sharded)]
            assert_alike(sharded, whole)
            seen.add(states(sharded)[""])
            for handle in handles:
                handle.remove()
            assert_alike(sharded, whole)
            if whole.is_known and hook is not with_parameter:
                assert states(sharded) == {"": "split"}
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {name}: {whole}\n{ar.describe(sharded)}") from error
    assert seen == {"split", "gathers"}


@pytest.mark.parametrize(
    ("size", "seeds"), [(2, range(40)), pytest.param(3, range(40, 300), marks=pytest.mark.slow)]
)
def test_drawn_blocks_give_the_whole_blocks_outputs_and_gradients(on, size, seeds):
    on("shm", size, drawn_blocks, seeds)


class Coded(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.up, self.down, self.code = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), code
        self.mixes = False

    def forward(self, x, scale=None):
        return self.code(self, x, scale)


def coded(code):
    torch.manual_seed(0)
    whole = Coded(code)
    return whole, ar.parallelize(copy.deepcopy(whole), plan=PLAN)


def stores(self, x, _):
    self.kept = self.up(x)
    return self.down(self.kept)


CODES = {
    "returns or stores": stores,
    "under a checkpoint": lambda self, x, _: checkpoint(
        lambda x: self.down(self.up(x).tanh()), x, use_reentrant=False
    ),
    "does not call both": lambda self, x, _: F.linear(self.up(x), self.down.weight, self.down.bias),
    "each head or feature": lambda self, x, _: self.down(self.up(x).cumsum(-1)),
    "cannot run on a part": lambda self, x, _: self.down(self.up(x).view(2, 3, 8)),
}


def gathers_because(why):
    whole, sharded = coded(CODES[why])
    assert states(sharded) == {"": "untried"}
    assert_alike(sharded, whole)
    assert why in reason(sharded)


@pytest.mark.parametrize("why", CODES)
def test_code_that_needs_all_features_gathers_and_says_why(on, why):
    on("shm", 2, gathers_because, why)


def optional_code(self, x, scale):
    h = self.up(x) if scale is None else self.up(x) * scale
    return self.down(h.softmax(-1) if self.mixes else h)


def options():
    whole, sharded = coded(optional_code)
    for mixes in (False, True, False):
        whole.mixes = sharded.mixes = mixes
        assert_alike(sharded, whole)
        assert states(sharded) == {"": "gathers" if mixes else "split"}
    scales = [torch.tensor(2.0, requires_grad=True) for _ in range(2)]
    for model, scale in zip((sharded, whole), scales, strict=True):
        model(data(0, (2, WIDTH)), scale).square().sum().backward()
    assert_close(scales[0].grad, scales[1].grad)


def test_another_option_or_argument_is_tried_anew(on):
    on("shm", 2, options)


def counting(self, x, calls):
    calls.append(1)
    return self.down(self.up(self.norm(x.flatten(0, 1))))


def leaves_no_trace():
    whole, sharded = coded(counting)
    seen = []
    for model in (whole, sharded):
        model.norm, calls = nn.BatchNorm1d(WIDTH), []
        model.norm.register_forward_hook(lambda *_, calls=calls: calls.append(2))
        torch.manual_seed(0)
        model(data(0, (2, 3, WIDTH)), calls)
        seen.append((calls, model.norm.state_dict(), torch.get_rng_state()))
    assert_close(*seen)
    assert states(sharded) == {"": "split"}


def test_a_trial_leaves_no_trace(on):
    on("shm", 2, leaves_no_trace)


def first_call(how):
    x = data(0, (2, 3, WIDTH))
    for mixes in (False, True):
        whole, sharded = coded(optional_code)
        whole.mixes = sharded.mixes = mixes
        torch.compiler.reset()
        if how == "inference":
            with torch.inference_mode():
                assert_close(sharded(x.clone()), whole(x))
        elif how == "transforms":
            found = [
                torch.func.vmap(torch.func.grad(lambda x, m=m: m(x).square().sum()))(x)
                for m in (sharded, whole)
            ]
            assert_close(*found)
        elif how == "checkpoint":
            checkpoint(sharded, x, use_reentrant=False).square().sum().backward()
            whole(x).square().sum().backward()
            assert_close(whole_gradients(sharded), gradients(whole))
        else:
            sharded.compile(fullgraph=True, backend="aot_eager")
            assert_alike(sharded, whole)
        assert states(sharded) == {"": "gathers" if mixes else "split"}, reason(sharded)


@pytest.mark.parametrize(
    "how",
    ["inference", "transforms", "checkpoint", pytest.param("compiled", marks=pytest.mark.slow)],
)
def test_the_first_call_may_be_of_any_kind(on, how):
    on("shm", 2, first_call, how)


def zero_one(module, args, y):
    """Zeroes the last feature, or the last head of a norm over each head."""
    return y.index_fill(2, torch.tensor([y.shape[2] - 1]), 0)


def hooked(sizes, family, names):
    whole, sharded = pair(family, **sizes)
    generate = {"max_new_tokens": 3, "do_sample": False}
    before = states(sharded)
    for name in names:
        first, second = (m.model.layers[1].get_submodule(name) for m in (whole, sharded))
        hook = (lambda _, x, y: edited(y)) if "experts" in name else zero_one
        with first.register_forward_hook(hook), second.register_forward_hook(hook), taking("shm"):
            assert_same_gradients(sharded, whole)
            assert torch.equal(*(m.generate(tokens(0), **generate) for m in (sharded, whole)))
            (part,) = (each for each in ar.describe(sharded).parts if "hook" in each.reason)
            assert f"model.layers.1.{name}".startswith(part.name)
        assert states(sharded) == before


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("qwen3", ["self_attn.v_proj", "self_attn.k_norm", "mlp.act_fn"]),
        pytest.param("mixtral", ["mlp.experts.act_fn", "self_attn.q_proj"], marks=pytest.mark.slow),
    ],
)
def test_a_hook_edits_the_whole_models_head_or_neuron(both, family, names):
    both(hooked, family, names)


def hook_on_an_adapter():
    whole, sharded = (with_lora(model) for model in pair("llama"))
    assert "gathers" not in [states(sharded)[name] for name in states(sharded) if "layers" in name]
    for model in (whole, sharded):
        layer = model.get_base_model().model.layers[0]
        layer.self_attn.k_proj.lora_B["default"].register_forward_hook(zero_one)
        layer.mlp.up_proj.register_forward_hook(zero_one)
    assert_same_gradients(sharded, whole)


def test_a_hook_on_an_adapter_sees_all_features(on):
    on("shm", 2, hook_on_an_adapter)


def changes_mid_cache(sizes):
    found = []
    for model in pair("llama", **sizes):
        with torch.no_grad():
            cache = model(tokens(0)).past_key_values
            with model.model.layers[0].self_attn.k_proj.register_forward_hook(zero_one):
                first = model(tokens(1, 1), past_key_values=cache).logits
            found.append((first, model(tokens(2, 1), past_key_values=cache).logits))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_cache_outlives_a_hook(both):
    both(changes_mid_cache)


def added_later():
    whole, sharded = pair("llama", **EVEN)
    for model in (whole, sharded):
        torch.manual_seed(0)
        first, second = model.model.layers
        first.mlp.act_fn = nn.PReLU()
        first.self_attn.v_proj = nn.Sequential(first.self_attn.v_proj, Scale(1))
        second.mlp.act_fn = nn.GELU()
        second.self_attn.k_proj = first.self_attn.k_proj
    assert_same_gradients(sharded, whole)
    assert "act_fn.weight acts between" in reason(sharded, "model.layers.0.mlp")
    assert states(sharded)["model.layers.1.mlp"] == "split"


def test_modules_that_are_added_after_sharding_get_whole_gradients(on):
    on("shm", 2, added_later)


def patched(when):
    def mixing(self, x):
        return self.down_proj(self.gate_proj(x).softmax(-1) * self.up_proj(x))

    whole = tiny("llama")
    kind = type(whole.model.layers[0].mlp)
    with contextlib.ExitStack() as patches:
        if when == "a module before":
            whole.model.layers[0].mlp.act_fn = nn.Softmax(-1)
        if when == "the class before":
            patches.enter_context(mock.patch.object(kind, "forward", mixing))
        sharded = ar.parallelize(copy.deepcopy(whole))
        if when == "the class after":
            patches.enter_context(mock.patch.object(kind, "forward", mixing))
        assert_same_gradients(sharded, whole)
        assert "each head or feature" in reason(sharded, "model.layers.0.mlp")


@pytest.mark.parametrize("when", ["a module before", "the class before", "the class after"])
def test_a_published_plan_does_not_vouch_for_patched_code(on, when):
    on("shm", 2, patched, when)


def hook_goes_before_the_backward():
    whole, sharded = pair("llama")
    for model in (whole, sharded):
        model.gradient_checkpointing_enable()
        with model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None):
            found = loss(model)
        found.backward()
    assert_close(whole_gradients(sharded), gradients(whole), atol=1e-5, rtol=1e-3)


def test_a_checkpoint_repeats_a_forward_whose_hook_has_gone(on):
    on("shm", 2, hook_goes_before_the_backward)


def removed_hook():
    sharded = pair("llama")[1]

    def calls():
        before = ar.stats()["shm"]
        loss(sharded).backward()
        return ar.stats()["shm"] - before

    calls()
    usual = calls()
    with sharded.model.layers[0].mlp.down_proj.register_forward_hook(lambda *_: None):
        assert calls() > usual
    sharded(tokens(0), output_hidden_states=True)  # It leaves hooks of transformers' own.
    assert calls() == usual


def test_a_removed_hook_costs_nothing(on):
    on("shm", 2, removed_hook)


def hook_on_one_rank():
    sharded = ar.parallelize(tiny("llama"), dist.new_group())
    if dist.get_rank() == 0:
        sharded.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    told = "up_proj has a hook.* on all ranks" if dist.get_rank() == 0 else None
    with pytest.raises(ar.MismatchError, match=told):
        sharded(tokens(0))


def test_a_hook_on_one_rank_is_an_error_that_names_it(on):
    on("shm", 2, hook_on_one_rank)


def layers_by_themselves():
    whole, sharded = pair("gpt2", attn_pdrop=0.5)
    ours, theirs = (model.transformer.h[0].attn for model in (sharded, whole))
    x, state = data(0, (2, 72)).requires_grad_(), torch.get_rng_state()
    assert_close(ours.c_attn(x), theirs.c_attn(x))
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(ours.c_proj(x), theirs.c_proj(x))
    kept = weakref.ref(x)
    del x
    gc.collect()
    assert kept() is None


def test_a_layer_called_by_itself_is_the_whole_layer_and_keeps_nothing(on):
    on("shm", 2, layers_by_themselves)


def gradient_of_each_sample():
    def sample_loss(model, weight, ids):
        changed = {"model.norm.weight": weight}
        return torch.func.functional_call(model, changed, ids[None]).logits.square().mean()

    found = []
    for model in pair("llama", attn_implementation="eager", use_cache=False):
        gradient = torch.func.grad(functools.partial(sample_loss, model))
        weight = model.model.norm.weight.detach()
        found.append(torch.func.vmap(gradient, (None, 0))(weight, tokens(0)))
    assert_close(*found, atol=1e-5, rtol=1e-3)


def test_vmap_of_grad_over_token_ids(on):
    on("shm", 2, gradient_of_each_sample)


def saves_with_a_group():
    whole, file = tiny("llama"), io.BytesIO()
    torch.save(ar.parallelize(copy.deepcopy(whole), dist.new_group()), file)
    file.seek(0)
    with taking("shm"):
        assert_same_logits(torch.load(file, weights_only=False), whole)


def test_torch_save_takes_a_model_whose_ranks_are_a_process_group(on):
    on("shm", 2, saves_with_a_group)


def described():
    whole, sharded = pair("phi3", **EVEN)
    with taking():
        division = ar.describe(sharded)
    norms = sum(x.nbytes for name, x in whole.named_parameters() if "norm" in name)
    assert division.whole_bytes == sum(x.nbytes for x in whole.parameters())
    assert division.held_bytes == (division.whole_bytes + norms) // 2
    mlp = sum(x.nbytes for x in whole.model.layers[0].mlp.parameters())
    assert (
        "model.layers.0.mlp",
        "gathers",
        "the plan asks for that",
        mlp // 2,
        mlp,
    ) in division.parts
    assert states(sharded)["model.embed_tokens"] == "split"
    assert len(str(division).splitlines()) == len(division.parts) + 2 == 8
    assert not ar.describe(whole).parts


def test_describe_gives_each_blocks_state_and_bytes(on):
    on("shm", 2, described)
