"""The decode step in the core's kernels, against the unsharded model running its own code."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.decode import matvec, step
from all_reduce_hbm.tp.modules import Sharded
from decoders import FAMILIES, PADDING, PROMPTS, models, stepped, steps_in_kernels
from families import EVEN
from support import taking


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


def sums_natively(family, sizes):
    """After its first step, a layer's sums are the replay's, which `stats` counts."""
    whole, sharded = models(family, **sizes)
    assert sharded.model.layers[0].self_attn.o_proj.weight.placements[0].is_shard() == bool(sizes)
    stepped(sharded)
    before = ar.stats()["shm"]
    spy = mock.patch.object(matvec, "linear", wraps=matvec.linear)
    owns = mock.patch.object(Sharded, "own", autospec=True, side_effect=Sharded.own)
    unused = mock.patch.object(step, "all_reduce", None)
    with unused, spy as linear, owns as own, steps_in_kernels(10):
        ours = stepped(sharded)
    assert linear.call_count == 5  # The head's.
    asked = {call.args[0] for call in own.call_args_list}
    assert asked == {sharded.model.embed_tokens, sharded.lm_head}
    natively, before = ar.stats()["shm"] - before, ar.stats()["shm"]
    for layer in sharded.model.layers:  # A hook outside its blocks leaves them split.
        layer.input_layernorm.register_forward_hook(lambda *_: None)
    with steps_in_kernels(0):
        stepped(sharded)
    assert natively == ar.stats()["shm"] - before
    assert_close(ours, stepped(whole), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", [EVEN, {}], ids=["even", "uneven"])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_weights_and_sums_skip_python_and_the_sums_are_counted(on, family, sizes):
    on("shm", 2, sums_natively, family, sizes)


def weights_change(sizes):
    whole, sharded = models("llama", num_hidden_layers=1, **sizes)

    def new_data(model):
        for parameter in model.model.layers.parameters():
            parameter.data = parameter.data * 1.25

    def assigned(model):
        model.load_state_dict({name: -x for name, x in model.state_dict().items()}, assign=True)

    def in_place(model):
        model.model.layers[0].self_attn.o_proj.weight.detach()[3] = 1

    def no_bias(model):
        model.model.layers[0].self_attn.v_proj.bias = None

    def plain(model):
        model.model.layers[0].mlp.up_proj.weight = nn.Parameter(replacement)

    replacement = whole.model.layers[0].mlp.gate_proj.weight.detach().clone()
    stepped(sharded)
    for change in (new_data, assigned, in_place, no_bias, lambda m: m.half().float(), plain):
        change(whole)
        change(sharded)
        with steps_in_kernels(0 if change is plain else 5):
            assert_close(stepped(sharded), stepped(whole), atol=1e-4, rtol=1e-4)

    sharded = models("llama", **sizes)[1]
    stepped(sharded)
    with torch.no_grad():
        local = sharded.model.layers[0].self_attn.q_proj.weight.to_local()
    memory = weakref.ref(local.untyped_storage())
    del local
    sharded.half()
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("sizes", [EVEN, {}], ids=["even", "uneven"])
def test_a_step_reads_the_weights_as_they_are_now_and_keeps_none_alive(on, sizes):
    on("shm", 2, weights_change, sizes)


def one_rank_steps_aside(hidden_size):
    """Returns each layer's output, at payloads of one step and of several."""
    results = []
    for dtype in (torch.float32, torch.bfloat16):
        whole, sharded = models("llama", dtype, hidden_size=hidden_size)
        for layer in sharded.model.layers:
            layer.register_forward_hook(lambda _, __, y: results.append(y.float().tolist()))
        for name in ("input_layernorm", "mlp"):
            module = sharded.model.layers[0].get_submodule(name)
            for prompts in (PROMPTS[:1, :2], PROMPTS.view(-1, 1).expand(-1, 2)):
                with module.register_forward_hook(lambda *_: None) as hook, taking("shm"):
                    if dist.get_rank() != 0:
                        hook.remove()
                    ours = stepped(sharded, [None] * 2, prompts)
                theirs = stepped(whole, [None] * 2, prompts)
                assert (ours - theirs).norm() < 50 * torch.finfo(dtype).eps * theirs.norm()
    return results


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_rank_that_steps_aside_meets_the_others_with_equal_bits(on, size):
    first, *others = on("shm", size, one_rank_steps_aside, 576)
    assert all(first == other for other in others)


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


@pytest.mark.slow
def test_other_layers_copies_and_modes(on):
    on("shm", 2, other_layers)
