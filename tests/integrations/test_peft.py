"""peft's adapters on a sharded model."""

import copy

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


def tunes_a_prefix():
    from peft import PrefixTuningConfig, get_peft_model

    prefix = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model in (
        get_peft_model(ar.parallelize(tiny("llama")), prefix),
        ar.parallelize(get_peft_model(tiny("llama"), prefix)),
    ):
        with pytest.raises(ValueError, match=r"prefix tuning .* use prompt tuning or LoRA"):
            model(tokens(0))


def adapts_on_a_mesh():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    whole, sharded = with_lora(tiny("llama")), with_lora(ar.parallelize(tiny("llama"), mesh))
    assert_same_gradients(sharded, whole)


def asks_for_other_kinds():
    from peft import IA3Config, get_peft_model

    with pytest.raises(ValueError, match="DoraLinearVariant"):
        ar.parallelize(with_lora(tiny("llama"), use_dora=True))
    with pytest.raises(ValueError, match=r"ia3\.layer\.Linear"):
        get_peft_model(ar.parallelize(tiny("llama")), IA3Config())


def adapts_experts():
    experts = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    with pytest.raises(ValueError, match="ParamWrapper"):
        with_lora(ar.parallelize(tiny("mixtral")), **experts)
    whole, sharded = (with_lora(tiny("mixtral"), **experts) for _ in range(2))
    assert_same_gradients(ar.parallelize(sharded), whole)


@pytest.mark.slow
def test_prefix_tuning_is_refused(on):
    on("shm", 2, tunes_a_prefix)


@pytest.mark.slow
def test_lora_works_on_a_mesh(on):
    on("shm", 2, adapts_on_a_mesh)


@pytest.mark.slow
def test_adapters_other_than_plain_lora_are_refused(on):
    on("shm", 2, asks_for_other_kinds)


@pytest.mark.slow
def test_experts_take_lora_only_before_sharding(on):
    on("shm", 2, adapts_experts)


def adds_an_adapter(folder):
    from peft import LoraConfig, PeftModel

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
def test_a_later_adapter_and_saved_modules_work(on, tmp_path):
    on("shm", 2, adds_an_adapter, tmp_path)


def starts_from_an_svd(sizes, method):
    from peft import LoraConfig, get_peft_model

    whole, sharded = pair("llama", **sizes, num_hidden_layers=1)
    config = {"r": 4, "target_modules": "all-linear", "init_lora_weights": method}
    torch.manual_seed(dist.get_rank())
    adapted = get_peft_model(sharded, LoraConfig(**config))
    assert_same_logits(adapted, whole)
    torch.manual_seed(0)
    assert_same_weights(adapted, get_peft_model(whole, LoraConfig(**config)))


def test_lora_from_a_randomised_svd_keeps_the_models_function_whatever_the_seeds(both):
    both(starts_from_an_svd, "pissa_niter_1")


def lacks_a_name():
    import peft

    sharded = ar.parallelize(tiny("llama", num_hidden_layers=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(peft.PeftModel, "get_prompt")
        with pytest.raises(RuntimeError, match=r"needs PeftModel\.get_prompt"):
            with_lora(copy.deepcopy(sharded))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peft, "__version__", "0.1.0")
        with pytest.raises(ImportError, match=r"0\.1\.0"):
            with_lora(sharded)


def test_a_peft_that_lacks_a_method_or_is_too_old_is_an_error(on):
    on("shm", 2, lacks_a_name)
