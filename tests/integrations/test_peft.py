"""peft's adapters on a sharded model."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import all_reduce_hbm as ar
from families import (
    adam,
    assert_same_gradients,
    assert_same_logits,
    assert_same_weights,
    pair,
    tiny,
    tokens,
    train,
    with_lora,
)
from support import taking


def lora_works(sizes, family, options, folder):
    from peft import PeftModel

    whole = with_lora(tiny(family, **sizes), **options)
    before = ar.parallelize(with_lora(tiny(family, **sizes), **options))
    after = with_lora(ar.parallelize(tiny(family, **sizes)), **options)
    train(whole, adam(whole), [0, 1])
    for name, model in [("before", before), ("after", after)]:
        with taking("shm"):
            train(model, adam(model), [0, 1])
        assert_same_weights(model, whole)
        model.save_pretrained(folder / name, is_main_process=dist.get_rank() == 0)
        dist.barrier()
        for base in (tiny(family, **sizes), ar.parallelize(tiny(family, **sizes))):
            assert_same_logits(PeftModel.from_pretrained(base, folder / name), whole)
    merged = whole.merge_and_unload()
    assert_same_weights(before.merge_and_unload(), merged)
    assert_same_weights(after.merge_and_unload(safe_merge=True), merged)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"lora_bias": True}),
        pytest.param("gpt2", {}, marks=pytest.mark.slow),
        pytest.param("phi3", {}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {"target_modules": ["k_proj", "o_proj"]}, marks=pytest.mark.slow),
        pytest.param(
            "qwen2",
            {"target_modules": ["embed_tokens", "k_proj", "lm_head"], "bias": "all"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_lora_before_or_after_trains_saves_loads_and_merges(both, tmp_path, family, options):
    both(lora_works, family, options, tmp_path)


def other_adapters(folder):
    from peft import IA3Config, LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model

    prefix = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model in (
        get_peft_model(ar.parallelize(tiny("llama")), prefix),
        ar.parallelize(get_peft_model(tiny("llama"), prefix)),
    ):
        with pytest.raises(ValueError, match=r"prefix tuning .* use prompt tuning or LoRA"):
            model(tokens(0))
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    whole, sharded = with_lora(tiny("llama")), with_lora(ar.parallelize(tiny("llama"), mesh))
    assert_same_gradients(sharded, whole)

    with pytest.raises(ValueError, match="DoraLinearVariant"):
        ar.parallelize(with_lora(tiny("llama"), use_dora=True))
    with pytest.raises(ValueError, match=r"ia3\.layer\.Linear"):
        get_peft_model(ar.parallelize(tiny("llama")), IA3Config())

    experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    with pytest.raises(ValueError, match="ParamWrapper"):
        with_lora(ar.parallelize(tiny("mixtral")), **experts)
    whole, sharded = (with_lora(tiny("mixtral"), **experts) for _ in range(2))
    assert_same_gradients(ar.parallelize(sharded), whole)

    whole, sharded = (with_lora(m, modules_to_save=["lm_head"]) for m in pair("mistral"))
    for model in (whole, sharded):
        torch.manual_seed(dist.get_rank() if model is sharded else 0)
        model.add_adapter("new", LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["new"])
    assert_same_gradients(sharded, whole)
    for model in (whole, sharded):
        model.set_adapter("default")
        train(model, adam(model), [0])
    sharded.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    assert_same_logits(PeftModel.from_pretrained(tiny("mistral"), folder), whole)


@pytest.mark.slow
def test_later_adapters_and_saved_modules_work_and_other_kinds_are_refused(on, tmp_path):
    on("shm", 2, other_adapters, tmp_path)
