"""Tiny models of transformers' families, and their comparison with the sharded model."""

import copy
import io

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import all_reduce_hbm as ar

OPTIONS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {"pad_token_id": 60},
    "qwen3": {"tie_word_embeddings": True, "attn_implementation": "eager"},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "n_positions": 16},
    "gpt_oss": {
        "intermediate_size": 44,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 4,
    },
    "llama4_text": {
        **{"num_local_experts": 3, "intermediate_size_mlp": 59, "interleave_moe_layer_step": 2},
        "pad_token_id": 0,
    },
    "opt": {
        "max_position_embeddings": 16,
        "ffn_dim": 61,
        "word_embed_proj_dim": 40,
        "dropout": 0.0,
    },
    "bert": {"is_decoder": True, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "falcon": {"new_decoder_architecture": True, "bias": True},
    "phi3": {"pad_token_id": 0},
    "smollm3": {"pad_token_id": 0},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 40},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
}
FIXED_HEADS = ("bert", "bloom", "falcon", "opt")  # A head is hidden_size / heads wide.
EVEN = {
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 64},
    **{"intermediate_size": 64, "vocab_size": 104},
}


def tiny(family, **changes):
    """Nothing in it divides evenly, unless the changes are EVEN."""
    from transformers import AutoConfig

    sizes = {"hidden_size": 48, "intermediate_size": 61, "vocab_size": 101, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8}
    if family in ("llama", "gpt2", "phi3", "gemma2", "gemma3_text", *FIXED_HEADS):
        sizes["hidden_size"] = 72
    ends = {"bos_token_id": None, "eos_token_id": None}
    options = {**sizes, **heads, **OPTIONS.get(family, {}), **ends, **changes}
    if family in FIXED_HEADS:
        del options["head_dim"]
        options.setdefault("num_kv_heads", options.pop("num_key_value_heads"))
    return randomised(AutoConfig.for_model(family, **options))


def randomised(config, auto=None):
    """Its biases and norms are random too."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = (auto or AutoModelForCausalLM).from_config(config)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def pair(family, **changes):
    whole = tiny(family, **changes)
    return whole, ar.parallelize(copy.deepcopy(whole))


def tokens(seed, length=9):
    return torch.randint(101, (2, length), generator=torch.Generator().manual_seed(seed))


def loss(model, seed=0):
    return model(tokens(seed), labels=tokens(seed), use_cache=False).loss


def full(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def whole_gradients(model):
    return {name: full(grad) for name, grad in gradients(model).items()}


def gradients(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}


def assert_same_weights(sharded, whole):
    assert_close(ar.full_state_dict(sharded), whole.state_dict(), atol=1e-4, rtol=1e-4)


def assert_same_logits(sharded, whole):
    with torch.no_grad():
        assert_close(sharded(tokens(9)).logits, whole(tokens(9)).logits, atol=1e-4, rtol=1e-4)


def assert_same_gradients(sharded, whole):
    for model in (sharded, whole):
        model.zero_grad()
        loss(model).backward()
    assert_close(whole_gradients(sharded), gradients(whole), atol=1e-5, rtol=1e-3)


def train(model, optimiser, seeds):
    for seed in seeds:
        optimiser.zero_grad()
        loss(model, seed).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()


def adam(model):
    """Its eps is large, so that it does not blow up rounding errors in gradients near zero."""
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)


def from_rank(value, rank):
    """Through torch.save and torch.load, as a file would come."""
    file, files = io.BytesIO(), [None] * dist.get_world_size()
    torch.save(value, file)
    dist.all_gather_object(files, file.getvalue())
    return torch.load(io.BytesIO(files[rank]))


def scrambled(model):
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
    return model


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    conv = model.config.model_type == "gpt2"
    options = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": conv, **options}
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **options))
