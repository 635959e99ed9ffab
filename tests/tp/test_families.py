"""The families whose plans are ours."""

import copy

import pytest
import torch
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import EVEN, gradients, randomised, tiny, tokens, whole_gradients, with_lora
from support import device, taking

SLOW = pytest.mark.slow
OLD_FALCON = {"new_decoder_architecture": False}
VARIANTS = {
    "gpt_oss": ("gpt_oss", {}),
    "llama4": ("llama4_text", {}),
    "falcon": ("falcon", {}),
    "falcon_7b": ("falcon", {**OLD_FALCON, "multi_query": True}),
    "falcon_alibi": (
        "falcon",
        {
            **OLD_FALCON,
            "multi_query": False,
            "alibi": True,
            "parallel_attn": False,
            "num_kv_heads": None,
        },
    ),
    "opt": ("opt", {}),
    "opt_post_norm": ("opt", {"do_layer_norm_before": False}),
    "bloom": ("bloom", {}),
    "bert": ("bert", {}),
    "t5": ("t5", {}),
    "t5_gated": ("t5", {"feed_forward_proj": "gated-gelu"}),
}


def built(variant, sizes=None, **changes):
    from transformers import AutoModelForSeq2SeqLM, T5Config

    family, options = VARIANTS[variant]
    if family != "t5":
        return tiny(family, **(sizes or {}), **options, **changes)
    shape = {"num_heads": 4, "d_ff": 32} if sizes else {"num_heads": 5, "d_ff": 31}
    shape |= {"d_model": 24, "d_kv": 4, "num_layers": 2, "vocab_size": 104 if sizes else 101}
    config = T5Config(**shape, **options, **changes, dropout_rate=0.0, decoder_start_token_id=0)
    return randomised(config, AutoModelForSeq2SeqLM)


def padded(where="cpu"):
    mask = torch.ones_like(tokens(0))
    mask[1, :3] = 0
    return {"input_ids": tokens(0).to(where), "attention_mask": mask.to(where)}


def assert_alike(sharded, whole):
    found = []
    for model in (sharded, whole):
        model.zero_grad()
        output = model(**padded(), labels=tokens(1).masked_fill(tokens(0) % 5 == 0, -100))
        output.loss.backward()
        found.append((output.logits, whole_gradients(model)))
    assert_close(*found, atol=1e-4, rtol=1e-3)
    generated = [model.generate(**padded(), max_new_tokens=3) for model in (sharded, whole)]
    assert torch.equal(*generated)


def gathering(model):
    return {part.name.rpartition(".")[2] for part in ar.describe(model).parts if part.reason}


def matches(variant, sizes):
    whole = built(variant, sizes)
    sharded = ar.parallelize(copy.deepcopy(whole))
    with taking("shm"):
        assert_alike(sharded, whole)
    assert gathering(sharded) - {"lm_head"} == ({"self_attention"} if "7b" in variant else set())
    division = ar.describe(sharded)
    assert not sizes or division.held_bytes < 0.75 * division.whole_bytes


@pytest.mark.parametrize("variant", [pytest.param(name, marks=SLOW) for name in VARIANTS])
def test_a_family_is_split_at_even_sizes(on, variant):
    on("shm", 2, matches, variant, EVEN)


@pytest.mark.parametrize(
    "variant",
    [pytest.param(name, marks=[SLOW] * (name not in ("gpt_oss", "t5"))) for name in VARIANTS],
)
def test_a_family_is_split_at_uneven_sizes(on, variant):
    on("shm", 2, matches, variant, {})


MAIN = ["gpt_oss", "llama4", "falcon", "opt", "bloom", "bert", "t5"]


def with_more_ranks_than_kv_heads(variant):
    whole = with_lora(built(variant), exclude_modules=["router"])
    assert_alike(ar.parallelize(copy.deepcopy(whole)), whole)


@SLOW
@pytest.mark.parametrize("variant", MAIN)
def test_a_family_with_lora_on_four_ranks(on, variant):
    on("shm", 4, with_more_ranks_than_kv_heads, variant)


def maps_and_hooks(variant):
    whole = built(variant, attn_implementation="eager")
    sharded = ar.parallelize(copy.deepcopy(whole))
    more = {"decoder_input_ids": tokens(1)} if variant == "t5" else {}
    maps = [
        {key: x for key, x in m(**padded(), **more, output_attentions=True).items() if "att" in key}
        for m in (sharded, whole)
    ]
    assert maps[1]
    assert_close(*maps, atol=1e-4, rtol=1e-4)
    assert gathering(sharded) <= {"lm_head"}
    columns = [name for name, x in sharded.named_modules() if getattr(x, "region", None)]
    for name in columns[1::5]:
        for model in (sharded, whole):
            model.get_submodule(name).register_forward_hook(lambda _, x, y: y.roll(1, -1))
    assert_alike(sharded, whole)


@SLOW
@pytest.mark.parametrize("variant", MAIN)
def test_a_familys_attention_maps_and_hooks_are_the_whole_models(on, variant):
    on("shm", 2, maps_and_hooks, variant)


def loads(variant, folder):
    whole = built(variant, EVEN).eval()
    whole.save_pretrained(folder)
    torch.distributed.barrier()
    sharded = ar.from_pretrained(folder, auto_class=type(whole))
    assert_close(ar.full_state_dict(sharded), whole.state_dict())
    assert_alike(sharded, whole)


@SLOW
@pytest.mark.parametrize("variant", MAIN)
def test_a_family_loads_sharded(on, variant, tmp_path):
    on("shm", 2, loads, variant, tmp_path)


def on_route(variant, route):
    whole = built(variant, attn_implementation="eager")
    sharded = ar.parallelize(copy.deepcopy(whole)).to(device())
    before = ar.stats()[route]
    found = []
    for model, where in [(sharded, device()), (whole.to(device()), device())]:
        more = {"decoder_input_ids": tokens(1).to(where)} if variant == "t5" else {}
        model(**padded(where), **more).logits.square().mean().backward()
        found.append({name: x.cpu() for name, x in whole_gradients(model).items()})
    assert_close(*found, atol=1e-4, rtol=1e-3)
    assert ar.stats()[route] > before


@SLOW
@pytest.mark.parametrize("route", ["dist", "nki"])
@pytest.mark.parametrize("variant", MAIN)
def test_a_family_on_the_other_routes(on, variant, route):
    on(route, 2, on_route, variant, route)


def bert_heads(auto):
    import transformers

    config = tiny("bert", is_decoder=False).config
    whole = randomised(config, getattr(transformers, auto))
    sharded = ar.parallelize(copy.deepcopy(whole))
    for model in (sharded, whole):
        model(**padded()).logits.square().mean().backward()
    assert_close(whole_gradients(sharded), gradients(whole), atol=1e-4, rtol=1e-3)
    assert not gathering(sharded)


@SLOW
@pytest.mark.parametrize("auto", ["AutoModelForMaskedLM", "AutoModelForSequenceClassification"])
def test_bert_as_an_encoder(on, auto):
    on("shm", 2, bert_heads, auto)


def pairs(prefix, columns, row, style="colwise"):
    return {f"{prefix}.{name}": style for name in columns} | {f"{prefix}.{row}": "rowwise"}


# Plans that users write. Each leaves something out, or takes a fused layer's layout for another.
HAND_WRITTEN = {
    "gpt_oss": pairs("model.layers.*.self_attn", ["q_proj", "k_proj", "v_proj"], "o_proj"),
    "falcon": pairs("transformer.h.*.self_attention", ["query_key_value"], "dense"),
    "bloom": pairs(
        "transformer.h.*.self_attention", ["query_key_value"], "dense", "packed_colwise"
    ),
    "t5": pairs("*.block.*.layer.*.*Attention", "qkv", "o"),
    "opt": pairs("model.decoder.layers.*", ["fc1"], "fc2")
    | pairs("model.decoder.layers.*.self_attn", ["q_proj", "k_proj", "v_proj"], "out_proj"),
    "bert": pairs("bert.encoder.layer.*", ["intermediate.dense"], "output.dense")
    | pairs(
        "bert.encoder.layer.*.attention", ["self.query", "self.key", "self.value"], "output.dense"
    ),
}


def hand_written(variant):
    whole = built(variant, EVEN)
    sharded = ar.parallelize(copy.deepcopy(whole), plan=HAND_WRITTEN[variant])
    assert_alike(sharded, whole)
    assert bool(gathering(sharded)) == (variant not in ("opt", "bert")), str(ar.describe(sharded))


@SLOW
@pytest.mark.parametrize("variant", HAND_WRITTEN)
def test_a_hand_written_plan_gives_the_whole_models_results(on, variant):
    on("shm", 2, hand_written, variant)
