"""What we know about transformers' families beyond what they publish, by `config.model_type`."""


def _under(prefix: str, **styles: str) -> dict[str, str]:
    return {f"{prefix}.{name}": style for name, style in styles.items()}


_QKV = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise"}
_GATED = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_BLOOM = {
    "word_embeddings": "embedding_rowwise",
    **_under("h.*.self_attention", query_key_value="grouped_colwise", dense="rowwise"),
    **_under("h.*.mlp", dense_h_to_4h="colwise", dense_4h_to_h="rowwise"),
}
_BERT_OUTPUT = {
    "dense": "rowwise",
    "LayerNorm": "replicate_outside",
    "dropout": "replicate_outside",
}

# For the families whose published plan is missing, or leaves out their layers. The patterns start
# at the base model. Experts, `embed_tokens` and `lm_head` are found without a plan.
PLANS = {
    "bert": {
        "embeddings.word_embeddings": "embedding_rowwise",
        **_under(
            "encoder.layer.*.*attention.self", query="colwise", key="colwise", value="colwise"
        ),
        **_under("encoder.layer.*.*attention.output", **_BERT_OUTPUT),
        "encoder.layer.*.intermediate.dense": "colwise",
        **_under("encoder.layer.*.output", **_BERT_OUTPUT),
    },
    "bloom": _BLOOM,
    "falcon": _BLOOM,
    "gpt2": {
        **_under("h.*.attn", c_attn="packed_colwise", c_proj="rowwise"),
        **_under("h.*.mlp", c_fc="colwise", c_proj="rowwise"),
    },
    "gpt_oss": _under("layers.*.self_attn", **_QKV, o_proj="rowwise", sinks="by_head"),
    "llama4_text": {
        **_under("layers.*.self_attn", **_QKV, o_proj="rowwise"),
        **_under("layers.*.feed_forward", **_GATED, experts="moe_tp_experts"),
        **_under("layers.*.feed_forward.shared_expert", **_GATED),
    },
    "opt": {
        **_under("layers.*.self_attn", **_QKV, out_proj="rowwise"),
        **_under("layers.*", fc1="colwise", fc2="rowwise"),
        "layers.*.*_layer_norm": "replicate_outside",
    },
    "t5": {
        "shared": "embedding_rowwise",
        **_under("block.*.layer.*.*Attention", q="colwise", k="colwise", v="colwise", o="rowwise"),
        "block.*.layer.*.SelfAttention.relative_attention_bias.weight": "by_head",
        "block.*.layer.*.DenseReluDense.wi*": "colwise",
        "block.*.layer.*.DenseReluDense.wo": "rowwise",
    },
}

# The families whose decoder layers, outside their blocks, treat each token by itself. The sweep in
# the tests compares each of them with the whole model.
_SEQUENCE_PARALLEL = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bloom codegen
    cohere cohere2 cohere2_moe cohere_compass_text cwm deepseek_v2 deepseek_v3 deepseek_v32 doge
    dots1 dots3_note_text emu3_text_model ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon
    flex_olmo flint gemma gemma2 gemma3_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite
    glm_moe_dsa gpt2 gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_moe hy_v3 hyperclovax inkling_text
    internlm3 iquestcoder jais2 jamba kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe
    lfm3 llama llama4_text mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
    minimax_m3_vl_text ministral ministral3 mistral mixtral nanochat nemotron nemotron_h olmo olmo2
    olmo3 olmo_hybrid olmoe param2moe phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next sarvam_mla sarvam_moe seed_oss smollm3
    solar_open starcoder2 vaultgemma youtu
"""
SEQUENCE_PARALLEL = frozenset(_SEQUENCE_PARALLEL.split())
