"""Every causal language model of transformers, and T5, is sharded rightly or refused."""

import collections
import copy
import re
import warnings
from typing import NamedTuple

import pytest
import torch

import all_reduce_hbm as ar
from families import randomised, tokens, whole_gradients
from ranks import ROOT

# On 2 ranks the KV heads divide unevenly. On 4, two ranks share one.
SIZES = {
    r"(num_hidden_|num_|n_|(en|de)coder_)layers?": 4,
    r"hidden_size|d_model|n_embd|embed(ding)?_(dim|size)|word_embed_proj_dim": 96,
    r"(swa_)?(num_attention_|num_|n_|(en|de)coder_attention_)heads?": 6,
    r"(swa_)?num_(global_)?(key_value|kv)_heads": 3,
    r"(swa_|global_|swa_v_|v_)?head_dim|kv_channels": 16,
    r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input": 8,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|dff|block_ff_dim": 40,
    r"(q|kv|o)_lora_rank": 24,
    r"vocab_size(_per_layer_input)?": 101,
    r"(moe_)?(num_|n_)(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_expert_group|mamba_n_groups": 1,
    r"(mamba_)?(d_state|chunk_size)|(ssm_)?state_size|linear_(key|value)_head_dim": 8,
    r"mamba_(n_heads|num_heads)": 12,
    r"mamba_(d_head|head_dim)": 16,
    r"mamba_d_ssm": 192,
    r"linear_num_(key_|value_)?heads|index_num_heads": 2,
    r"linear_head_dim|indexer_budget": 8,
    r"indexer_(n_heads|compress_ratio)": 2,
    r"indexer_kv_heads": 1,
    r"indexer_head_dim": 16,
    r"n_shared_experts|n_groups": 1,
    r"num_kv_shared_layers": 0,
    r"(pad|bos|eos)_token_id": 0,
    r"max_position_embeddings|n_positions": 64,
}
SWITCHES = r".*(qk_norm|qk_layernorm|attention_bias|qkv_bias|mlp_bias)"

ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
SPECIAL = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE}},
    "dots3_note_text": {"swa_kv_lora_rank": 24, "swa_q_lora_rank": 24, "index_head_dim": 16},
    "gemma3n_text": {**SHARING, "activation_sparsity_pattern": [0.9, 0.0] * 2},
    "gemma4_text": SHARING,
    "bert": {"is_decoder": True},
    "falcon": {"new_decoder_architecture": True},
    "t5": {"d_kv": 16, "d_ff": 40, "num_decoder_layers": 4, "decoder_start_token_id": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


class Verdict(NamedTuple):
    result: str
    detail: str = ""
    takes_sequence_parallel: bool = False


def shrunk(config, switches):
    """The arguments that make a tiny config, found from the names of the default one's."""
    import transformers

    options = {}
    for name, value in vars(config).items():
        size = next((size for key, size in SIZES.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = type(value)(**shrunk(value, switches))
        elif size is not None and (type(value) is int or (value is None and "lora" not in name)):
            options[name] = size
        elif re.search("drop|jitter", name) and type(value) is float:
            options[name] = 0.0
        elif re.fullmatch(SWITCHES, name) and type(value) is bool:
            options[name] = switches
    if "kv_lora_rank" in options:  # Latent attention has as many KV heads as heads.
        options |= {"num_key_value_heads": 6, "head_dim": 8}
    return options


def built(family, switches):
    import transformers

    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**shrunk(kind(), switches) | SPECIAL.get(family, {}))
    auto = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > 2e7:
        raise MemoryError(f"{count} parameters")
    return randomised(config, auto).eval()


def unbuilt(family, error):
    """With no tiny model to run, see whether the default one is refused."""
    import transformers

    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.CONFIG_MAPPING[family]()
            )
    except Exception:
        return Verdict("not built", repr(error))
    try:
        ar.parallelize(model)
    except ValueError as refusal:
        return Verdict("refused", str(refusal))
    return Verdict("untested", repr(error))


def results(model, generates):
    """The logits, each gradient and, if it `generates`, the tokens."""
    model.zero_grad()
    output = model(tokens(0), labels=tokens(0), use_cache=False)
    output.loss.backward()
    found = {"logits": output.logits.detach(), **whole_gradients(model)}
    if generates:
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
        found["generated"] = model.generate(tokens(1), **options)
    return {name: x for name, x in found.items() if x.numel()}


def faults(sharded, expected):
    """The names of the results that are not the expected ones, or the error."""
    try:
        found = results(sharded, "generated" in expected)
    except Exception as error:
        return [repr(error)]
    grads = [x for name, x in expected.items() if name not in ("logits", "generated")]
    floor = 1e-3 * max(grad.abs().max() for grad in grads)
    return [
        name
        for name, x in expected.items()
        if found[name].shape != x.shape
        or not (found[name] - x).abs().max() <= 2e-3 * (x.abs().max() + floor)
    ]


def watch_some_layers(sharded):
    """Some blocks then gather, and hand their cache or shared keys to others that do not."""
    blocks = [module for module in sharded.modules() if "split_block" in vars(module)]
    for block in blocks[:2] + blocks[-1:] + blocks[4:5]:
        layer = next(each for each in block.modules() if getattr(each, "region", None))
        layer.register_forward_hook(lambda *_: None)


def verdict(family, switches):
    import transformers

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        whole = built(family, switches)
    except Exception as error:
        return unbuilt(family, error)
    sharded, by_tokens = copy.deepcopy(whole), copy.deepcopy(whole)
    try:
        ar.parallelize(sharded)
    except ValueError as error:
        assert [(type(m), *m.state_dict()) for m in sharded.children()] == [
            (type(m), *m.state_dict()) for m in whole.children()
        ]
        return Verdict("refused" if "cannot parallelize" in str(error) else "wrong", str(error))
    try:
        try:
            expected = results(whole, generates=not switches)
        except Exception:
            expected = results(whole, generates=False)
        assert expected["logits"].isfinite().all()
    except Exception as error:
        return Verdict("untested", repr(error))

    wrong = {"plain": faults(sharded, expected)}
    gathers = any(getattr(module, "split_input", False) for module in sharded.modules())
    if not switches:
        watch_some_layers(sharded)
        wrong["hooked"] = faults(sharded, expected)
    try:
        ar.parallelize(by_tokens, sequence_parallel=True)
    except ValueError as error:
        if "sequence_parallel=True does not fit the family" not in str(error):
            raise
    else:
        wrong["sequence_parallel"] = faults(by_tokens, expected)
    result = "wrong" if any(wrong.values()) else "gathers" if gathers else "right"
    return Verdict(result, str(wrong), "sequence_parallel" in wrong)


def names():
    from transformers.models.auto import modeling_auto

    return [*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "t5"]


def listed(heading):
    section = (ROOT / "docs" / "families.md").read_text().split(f"## {heading}\n")[1]
    return set(re.findall(r"`([\w-]+)`", section.split("\n## ")[0].strip().split("\n\n")[-1]))


@pytest.mark.slow
def test_every_family_is_right_or_refused_and_the_docs_list_them(on):
    found = collections.defaultdict(set)
    for family in on("shm", 2, names)[0]:
        verdicts = on("shm", 2, verdict, family, False)
        result = verdicts[0].result
        if result in ("right", "gathers"):
            if not verdicts[0].takes_sequence_parallel:
                found["not by tokens"].add(family)
            verdicts += on("shm", 4, verdict, family, True)
        assert "wrong" not in [each.result for each in verdicts], (family, verdicts)
        found[result].add(family)
    assert len(found["right"]) >= 30
    assert found["right"] == listed("Divided by heads and features")
    assert found["gathers"] == listed("With some blocks that gather")
    assert found["not by tokens"] == listed("Without sequence parallelism")
    assert found["untested"] == listed("Accepted, but not tested")
