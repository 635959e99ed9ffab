"""`sequence_parallel=True` for whole models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import EVEN, assert_same_gradients, loss, tiny, tokens, whole_gradients, with_lora
from support import device, taking

SLOW = pytest.mark.slow


def pair(family, **changes):
    whole = tiny(family, **changes)
    return whole, ar.parallelize(copy.deepcopy(whole), sequence_parallel=True)


def assert_alike(sharded, whole, length=9, where="cpu"):
    found = []
    for model, place in [(sharded, where), (whole, "cpu")]:
        model.zero_grad()
        logits = model(tokens(0, length).to(place), use_cache=False).logits
        logits.logsumexp(-1).mean().backward()
        found.append([x.cpu() for x in (logits, *whole_gradients(model).values())])
    assert_close(*found, atol=1e-4, rtol=1e-3)


def saved_bytes(model, length=64):
    """What autograd keeps of the activations, without the output head's."""
    weights = {x.untyped_storage().data_ptr() for x in map(local, model.parameters())}
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        output = model.get_decoder()(tokens(0, length), use_cache=False)
    assert output.last_hidden_state.requires_grad
    return sum(size for address, size in saved.items() if address not in weights)


def local(x):
    return x.detach().to_local() if hasattr(x, "to_local") else x


def any_length(sizes, family):
    whole, sharded = pair(family, **sizes)
    with taking("shm"):
        for length in (1, 3, 8, 9):
            assert_alike(sharded, whole, length)


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(name, marks=SLOW) for name in ("qwen3", "gpt2", "mixtral", "bloom"))],
)
def test_any_length_gives_the_whole_models_logits_and_gradients(both, family):
    both(any_length, family)


def long_sequence():
    whole, sharded = pair("llama", **EVEN, num_hidden_layers=1)
    assert_alike(sharded, whole, 601)


@SLOW
def test_a_sequence_that_is_long_enough_for_the_fused_matmuls(on):
    on("shm", 2, long_sequence)


def halves(adapted):
    whole, sharded = pair("llama", **EVEN, num_hidden_layers=6)
    plain = ar.parallelize(copy.deepcopy(whole))
    models = [with_lora(model) if adapted else model for model in (sharded, plain, whole)]
    ours, without, everything = map(saved_bytes, models)
    assert ours < 0.55 * everything, ours / everything
    assert ours < 0.85 * without


@pytest.mark.parametrize("adapted", [False, pytest.param(True, marks=SLOW)])
def test_a_rank_saves_half_of_the_activations(on, adapted):
    on("shm", 2, halves, adapted)


def adapters(sizes):
    whole = with_lora(tiny("llama", **sizes), lora_bias=True)
    before = ar.parallelize(copy.deepcopy(whole), sequence_parallel=True)
    after = with_lora(pair("llama", **sizes)[1], lora_bias=True)
    for sharded in (before, after):
        assert_alike(sharded, whole)


def test_lora_before_or_after(both):
    both(adapters)


def checkpoints(reentrant):
    whole, sharded = pair("qwen3", num_hidden_layers=6)
    sharded.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(sharded, whole)
    plain = ar.parallelize(copy.deepcopy(whole))
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert saved_bytes(sharded) < 0.8 * saved_bytes(plain)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=SLOW)])
def test_a_checkpoint_keeps_only_the_ranks_tokens(on, reentrant):
    on("shm", 2, checkpoints, reentrant)


def drops_out():
    sharded = pair("gpt2", resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3)[1]
    sharded = with_lora(sharded, lora_dropout=0.3).train()
    again = copy.deepcopy(sharded)
    again.gradient_checkpointing_enable()
    for model in (sharded, again):
        torch.manual_seed(0)
        loss(model).backward()
    assert_close(whole_gradients(again), whole_gradients(sharded))

    # With the MLP as its only change, a layer's output shows the mask of each token.
    layer = pair("gpt2", resid_pdrop=0.5)[1].transformer.h[0]
    layer.attn.c_proj.requires_grad_(False).weight.zero_()
    layer.attn.c_proj.bias.zero_()
    x = torch.ones(1, 8, 72)
    masks = (layer(x) == x).flatten(0, -2)
    assert len({str(mask.tolist()) for mask in masks}) == 8


@SLOW
def test_dropout_differs_between_tokens_and_repeats_under_a_checkpoint(on):
    on("shm", 2, drops_out)


def generates():
    whole, sharded = (model.eval() for model in pair("llama"))
    for model in (sharded, pickle.loads(pickle.dumps(sharded))):
        for cache in (None, "static"):
            options = {"max_new_tokens": 3, "cache_implementation": cache}
            assert torch.equal(*(each.generate(tokens(0), **options) for each in (model, whole)))


def test_the_model_still_generates(on):
    on("shm", 2, generates)


def hooks():
    whole, sharded = pair("llama", attn_implementation="eager")
    asked = {"output_hidden_states": True, "output_attentions": True, "use_cache": False}
    assert_close(*(dict(m(tokens(0), **asked)) for m in (sharded, whole)), atol=1e-4, rtol=1e-4)
    for model in (whole, sharded):
        first, second = model.model.layers
        for module in (first, second.input_layernorm, second.mlp):
            module.register_forward_hook(lambda _, x, y: y.roll(1, 1))
    assert_alike(sharded, whole)


def test_hooks_and_hidden_states_see_all_tokens(on):
    on("shm", 2, hooks)


def changed_parts():
    whole, sharded = pair("llama", **EVEN, num_hidden_layers=6)
    usual = saved_bytes(sharded)
    for model in (whole, sharded):
        first = model.model.layers[0]
        first.mlp.act_fn.register_forward_hook(lambda _, x, y: y.roll((1, 1), (1, 2)))
        first.input_layernorm = nn.Softmax(1)
    assert_alike(sharded, whole)
    assert saved_bytes(sharded) < 1.1 * usual


def test_a_part_that_was_changed_gets_all_tokens_and_the_others_do_not(on):
    on("shm", 2, changed_parts)


def on_route(route):
    whole, sharded = pair("qwen3")
    before = ar.stats()[route]
    for length in (9, 128):
        assert_alike(sharded.to(device()), whole, length, device())
    assert ar.stats()[route] > before


@SLOW
@pytest.mark.parametrize(("route", "size"), [("dist", 2), ("nki", 2), ("staged", 4)])
def test_the_other_routes(on, route, size):
    on(route, size, on_route, route)


def compiles(checkpointing):
    whole, sharded = pair("gpt2" if checkpointing else "qwen3", num_hidden_layers=1)
    sharded.loss_type = "ForCausalLM"  # Without one, GPT-2 logs a warning.
    if checkpointing:
        sharded.gradient_checkpointing_enable()
    torch.compiler.reset()
    sharded.compile(fullgraph=True, backend="aot_eager")
    assert_same_gradients(sharded, whole)


@SLOW
@pytest.mark.parametrize("checkpointing", [False, True])
def test_it_compiles_to_one_graph(on, checkpointing):
    on("shm", 2, compiles, checkpointing)


def refuses():
    own = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for model, plan, message in [
        (tiny("opt"), None, "OPTForCausalLM: sequence_parallel=True does not fit the family 'opt'"),
        (own, {"0": "colwise", "1": "rowwise"}, "Sequential: .* is for transformers' models"),
    ]:
        with pytest.raises(ValueError, match=message):
            ar.parallelize(model, plan=plan, sequence_parallel=True)
        assert not ar.describe(model).parts


def test_a_family_that_does_not_fit_is_refused_by_name(on):
    on("shm", 2, refuses)
