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
    bloom falcon gpt2 gpt_oss llama llama4_text mistral mixtral qwen2 qwen3 phi3
"""
SEQUENCE_PARALLEL = frozenset(_SEQUENCE_PARALLEL.split())
