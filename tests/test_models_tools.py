"""Ordinary tools on a sharded model, against the same tools on the whole one."""

import copy
import io
import itertools
import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import (
    EVEN,
    adam,
    assert_same_gradients,
    assert_same_logits,
    assert_same_weights,
    loss,
    pair,
    tiny,
    tokens,
    train,
)
from support import taking

FILES = Path(__file__).parent / "files"


@pytest.fixture(params=[pytest.param("even", marks=pytest.mark.slow), "uneven"])
def both(request, on):
    """Runs function(sizes, ...) on 2 ranks that divide all, or on 4 that share KV heads."""
    size, sizes = (2, EVEN) if request.param == "even" else (4, {})
    return lambda function, *args: on("shm", size, function, sizes, *args)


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


def ddp_is_refused(sizes):
    whole, sharded = pair("llama", **sizes)
    for model in (sharded, nn.Sequential(sharded), ar.ColumnParallelLinear(4, 8)):
        with pytest.raises(ValueError, match=r"overwrite the shards of ranks \[0, 1"):
            nn.parallel.DistributedDataParallel(model)
    assert_same_weights(sharded, whole)


def test_ddp_over_the_shards_is_refused_before_any_weight_changes(both):
    both(ddp_is_refused)


def trainer_is_refused(sizes, folder):
    from transformers import Trainer, TrainingArguments

    whole, sharded = pair("llama", **sizes)
    rows = [{"input_ids": row, "labels": row} for row in torch.cat([tokens(0), tokens(1)])]
    arguments = TrainingArguments(folder, use_cpu=True, max_steps=1, report_to=[])
    with pytest.raises(ValueError, match="Trainer"):
        Trainer(sharded, arguments, train_dataset=rows).train()
    assert_same_weights(sharded, whole)


@pytest.mark.slow
def test_trainer_is_refused_before_any_weight_changes(both, tmp_path):
    both(trainer_is_refused, tmp_path)


def state_of(model, optimiser):
    return dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))


def saves_checkpoint(family, sizes, folder, asynchronous):
    sharded = ar.parallelize(tiny(family, **sizes))
    optimiser = adam(sharded)
    train(sharded, optimiser, [0, 1])
    if asynchronous:
        dcp.async_save(state_of(sharded, optimiser), checkpoint_id=folder).result()
    else:
        dcp.save(state_of(sharded, optimiser), checkpoint_id=folder)


def resume(model, optimiser, folder):
    state = state_of(model, optimiser)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
    )


def resumes_checkpoint(family, sizes, folder):
    whole, sharded = pair(family, **sizes)
    unsharded = scrambled(copy.deepcopy(whole))
    train(whole, adam(whole), [0, 1, 2])
    for model in (scrambled(sharded), unsharded):
        optimiser = adam(model)
        resume(model, optimiser, folder)
        train(model, optimiser, [2])
        assert_same_weights(model, whole)


@pytest.mark.parametrize(
    ("family", "sizes", "saving", "loading", "asynchronous"),
    [
        ("llama", EVEN, 2, 2, True),
        ("llama", {}, 4, 2, False),
        pytest.param("gpt2", {}, 2, 4, False, marks=pytest.mark.slow),
        pytest.param("mixtral", {}, 2, 4, False, marks=pytest.mark.slow),
    ],
)
def test_a_distributed_checkpoint_resumes_on_any_number_of_ranks(
    on, tmp_path, family, sizes, saving, loading, asynchronous
):
    on("shm", saving, saves_checkpoint, family, sizes, tmp_path, asynchronous)
    on("shm", loading, resumes_checkpoint, family, sizes, tmp_path)


def saves_pretrained(sizes, folder):
    from transformers import AutoModelForCausalLM

    for family in ("llama", "mixtral"):
        whole, sharded = pair(family, **sizes)
        sharded.save_pretrained(folder / family)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(folder / family), whole)
    sharded.save_pretrained(folder / "given", state_dict=sharded.state_dict())
    assert_same_weights(AutoModelForCausalLM.from_pretrained(folder / "given"), whole)
    state = ar.full_state_dict(sharded)
    if dist.get_rank() == 0:
        with taking():
            sharded.save_pretrained(folder / "alone", state_dict=state)
        assert_same_weights(AutoModelForCausalLM.from_pretrained(folder / "alone"), whole)


def test_save_pretrained_writes_what_plain_transformers_loads(both, tmp_path):
    both(saves_pretrained, tmp_path)


def loads_only_its_own(sizes):
    rank, other = dist.get_rank(), (dist.get_rank() + 1) % dist.get_world_size()
    whole, sharded = pair("mistral", **sizes)
    optimiser, reference = adam(sharded), adam(whole)
    train(sharded, optimiser, [0])
    train(whole, reference, [0])
    full = StateDictOptions(full_state_dict=True)
    ours, expected = (
        get_state_dict(*x, options=full) for x in [(sharded, optimiser), (whole, reference)]
    )
    assert_close(
        (ours[0], ours[1]["state"]), (expected[0], expected[1]["state"]), atol=1e-4, rtol=0
    )
    states = sharded.state_dict(), optimiser.state_dict()
    (own_weights, own_state), (weights, state) = from_rank(states, rank), from_rank(states, other)
    weights["model.norm.weight"] += 1
    both_ranks = rf"shard of rank {other} .* rank {rank} needs"
    with pytest.raises(RuntimeError, match=both_ranks):
        sharded.load_state_dict(weights)
    with pytest.raises(RuntimeError, match=both_ranks):
        sharded.lm_head.load_state_dict({"weight": weights["lm_head.weight"]}, assign=True)
    with pytest.raises(RuntimeError, match=both_ranks):
        sharded.lm_head.weight.data.copy_(weights["lm_head.weight"])
    with pytest.raises(RuntimeError, match=both_ranks):
        adam(sharded).load_state_dict(state)
    assert_same_weights(sharded, whole)

    saved = copy.deepcopy((whole.state_dict(), reference.state_dict()))
    train(whole, reference, [1])
    for (weights, state), assign in [((own_weights, own_state), False), (saved, True)]:
        scrambled(sharded).load_state_dict(weights, assign=assign)
        optimiser = adam(sharded)
        optimiser.load_state_dict(state)
        train(sharded, optimiser, [1])
        assert_same_weights(sharded, whole)


def test_a_rank_loads_its_own_state_or_the_whole_but_not_another_ranks(both):
    both(loads_only_its_own)


def clips(sizes):
    whole, sharded = pair("qwen3", **sizes)
    for order, foreach in itertools.product([2, 1, math.inf], [None, True]):
        assert_same_gradients(sharded, whole)
        before = ar.stats()["shm"]
        ours, expected = (
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, order, True, foreach)
            for model in (sharded, whole)
        )
        assert ar.stats()["shm"] == before + 1
        assert type(ours) is torch.Tensor
        assert_close(ours, expected, atol=0, rtol=1e-4)
        assert_close(sharded.model.norm.weight.grad, whole.model.norm.weight.grad)
    grad = sharded.lm_head.weight.grad
    with taking():
        assert_close(grad.norm(), torch.tensor(grad.tolist()).norm())

    scaler, optimiser = torch.amp.GradScaler("cpu"), adam(sharded)
    scaler.scale(loss(sharded)).backward()
    grad[0, 0] = math.inf if dist.get_rank() == 1 else 0
    scaler.step(optimiser)
    assert_same_weights(sharded, whole)


def test_clipping_and_loss_scaling_see_the_whole_gradient(both):
    both(clips)


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    conv = model.config.model_type == "gpt2"
    options = {"r": 4, "target_modules": "all-linear", "fan_in_fan_out": conv, **options}
    torch.manual_seed(1)
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **options))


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
        ("llama", {}),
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
    from peft import IA3Config, LoraConfig, PeftModel, get_peft_model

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


def keeps_hooks(sizes):
    whole, sharded = tiny("mistral", **sizes), tiny("mistral", **sizes)
    for model in (whole, sharded):
        model.enable_input_require_grads()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.model.embed_tokens.requires_grad_(False)
    assert_same_gradients(ar.parallelize(sharded), whole)
    assert sum(p.grad is not None for p in sharded.parameters()) == 20


def test_hooks_from_before_stay(both):
    both(keeps_hooks)


def earlier_optimiser(sizes):
    for steps_before in ([], [0]):
        whole, sharded = tiny("llama", **sizes), tiny("llama", **sizes)
        optimiser = adam(sharded)
        train(sharded, optimiser, steps_before)
        old_graph = loss(sharded)
        train(ar.parallelize(sharded), optimiser, [1, 2])
        train(whole, adam(whole), [*steps_before, 1, 2])
        assert_same_weights(sharded, whole)
        assert old_graph.grad_fn
    with pytest.raises(ValueError, match="Adafactor needs whole weights"):
        train(sharded, torch.optim.Adafactor(sharded.parameters()), [0])
    assert_same_weights(sharded, whole)


def test_an_optimiser_from_before_trains_everything(both):
    both(earlier_optimiser)


def unequal_weights(sizes):
    from transformers import AutoModelForSequenceClassification

    def classifier(seed):
        config = tiny("qwen2", **sizes).config
        torch.manual_seed(seed)
        return AutoModelForSequenceClassification.from_config(config)

    whole, sharded = classifier(0), ar.parallelize(classifier(dist.get_rank()))
    assert_same_weights(sharded, whole)
    for model, seed in [(whole, 0), (sharded, dist.get_rank())]:
        torch.manual_seed(seed)
        model.score = nn.Linear(model.score.in_features, 2)
        model(tokens(0), labels=torch.tensor([0, 1])).loss.backward()
        adam(model).step()
    assert_same_weights(sharded, whole)


def test_all_ranks_get_the_first_ranks_weights_even_for_a_later_head(both):
    both(unequal_weights)


def unequal_inputs(sizes):
    whole, sharded = pair("llama", **sizes)
    odd, batch = dist.get_rank() == 1, tokens(0)
    one_changed, embeds = batch.clone(), whole.model.embed_tokens(batch).detach()
    one_changed[1, 4] += odd
    for inputs in [
        {"input_ids": one_changed},
        {"input_ids": batch.flip(0) if odd else batch},
        {"input_ids": tokens(0, 9 + odd)},
        {"input_ids": torch.cat([tokens(0, 600), one_changed], 1)},
        {"input_ids": batch, "labels": one_changed},
        {"input_ids": batch, "attention_mask": (one_changed == batch).long()},
        {"inputs_embeds": embeds.flip(1) if odd else embeds},
        {"inputs_embeds": embeds * (1 + odd)},
    ]:
        with pytest.raises(ValueError, match=r"rank 1 got other inputs than rank 0.*same batch"):
            sharded(**inputs)
    for call in (sharded.model, sharded.generate, with_lora(copy.deepcopy(sharded))):
        with pytest.raises(ValueError, match="rank 1 got other inputs"):
            call(one_changed)
    with pytest.raises(ValueError, match="rank 1 generated other tokens"):
        sharded.generate(batch, max_new_tokens=2, sequence_bias=[[[7], 99.0 * odd]])
    sharded(inputs_embeds=embeds * (1 + 1e-7 * odd))
    assert_same_logits(sharded, whole)


def test_different_batches_in_a_group_are_an_error(both):
    both(unequal_inputs)


def rows_of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value.tolist())
    return values


def drops_out(sizes):
    rates = {"resid_pdrop": 0.3, "embd_pdrop": 0.3}
    whole, sharded = pair("gpt2", **sizes, **rates)
    losses = []
    for model, seed in [(whole, 0), (sharded, 0), (sharded, dist.get_rank())]:
        torch.manual_seed(seed)
        losses.append(torch.stack([loss(model), loss(model)]))
        assert_close(losses[-1], losses[0])

    sharded = ar.parallelize(
        tiny("gpt2", **sizes, **rates, attn_pdrop=0.5, attn_implementation="eager")
    )
    torch.manual_seed(0)
    outputs = [sharded(tokens(0), output_attentions=True) for _ in range(2)]
    masks = [layer[:, 0] == 0 for output in outputs for layer in output.attentions]
    masks = [str(mask) for own in masks for mask in rows_of_all_ranks(own)]
    assert len(set(masks)) == len(masks)
    for common in (outputs[1].logits, torch.get_rng_state()):
        assert len(set(map(str, rows_of_all_ranks(common)))) == 1

    adapted = with_lora(sharded, lora_dropout=0.5)
    again = copy.deepcopy(adapted)
    again.gradient_checkpointing_enable()
    seen = {}
    for name in ("c_fc", "c_proj"):
        dropout = getattr(adapted.transformer.h[0].mlp, name).lora_dropout["default"]
        dropout.register_forward_hook(lambda _, x, y, name=name: seen.update({name: y == 0}))
    for model in (adapted, again):
        torch.manual_seed(dist.get_rank())
        loss(model).backward()
    assert_close([p.grad for p in again.parameters()], [p.grad for p in adapted.parameters()])
    assert len(set(map(str, rows_of_all_ranks(seen["c_fc"][0, 0])))) == 1
    assert len(set(map(str, rows_of_all_ranks(seen["c_proj"][0, 0])))) == dist.get_world_size()


def test_dropout_is_independent_in_shards_and_equal_elsewhere(both):
    both(drops_out)


def copies(sizes):
    for family, ranks in [("qwen3", dist.group.WORLD), ("gpt2", None)]:
        whole = tiny(family, **sizes)
        sharded = ar.parallelize(copy.deepcopy(whole), ranks)
        twins = [copy.deepcopy(sharded), *([] if ranks else [pickle.loads(pickle.dumps(sharded))])]
        scrambled(sharded)
        for twin in twins:
            assert twin.lm_head.weight is twin.get_input_embeddings().weight
            assert_same_gradients(twin, whole)
            assert torch.equal(*(m.generate(tokens(0), max_new_tokens=2) for m in (twin, whole)))


def test_a_copy_is_a_model_of_its_own(both):
    both(copies)


def counts_and_sizes(sizes):
    whole, sharded = pair("mixtral", **sizes)
    for model in (whole, sharded):
        model.model.layers[0].requires_grad_(False)
    for options in itertools.product([False, True], repeat=2):
        assert sharded.num_parameters(*options) == whole.num_parameters(*options)
    with pytest.raises(RuntimeError, match="before parallelize"):
        sharded.resize_token_embeddings(120)
    with pytest.raises(ValueError, match="must be the shard of rank"):
        sharded.lm_head.weight = whole.lm_head.weight
    assert_same_logits(sharded, whole)
    whole.resize_token_embeddings(121, mean_resizing=False)
    assert_same_logits(ar.parallelize(copy.deepcopy(whole)), whole)


def test_num_parameters_and_resizing(both):
    both(counts_and_sizes)


def data_by_tensor(how, family, sizes, folder):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = tiny(family, **sizes)
    model = sharded = ar.parallelize(copy.deepcopy(whole), mesh["tp"])
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(sharded, device_mesh=mesh["dp"])
    elif how == "fsdp":
        with pytest.raises(ValueError, match="cannot also be data parallel"):
            fully_shard(copy.deepcopy(sharded), mesh=mesh["tp"])
        fully_shard(sharded, mesh=mesh["dp"])
    optimiser, reference = adam(model), adam(whole)
    for step in range(2):
        optimiser.zero_grad()
        own = tokens(step).chunk(2)[mesh["dp"].get_local_rank()]
        model(own, labels=own).loss.backward()
        for parameter in model.parameters() if how == "by hand" else ():
            ar.all_reduce(parameter.grad, mesh["dp"], op="avg", out=parameter.grad)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
    train(whole, reference, [0, 1])
    assert_same_weights(sharded, whole)
    dcp.save(state_of(model, optimiser), checkpoint_id=folder)
    resume(scrambled(model), optimiser, folder)
    assert_same_weights(sharded, whole)


@pytest.mark.parametrize(
    ("how", "family", "sizes"),
    [
        ("ddp", "llama", {}),
        pytest.param("fsdp", "qwen3", {"num_key_value_heads": 1}, marks=pytest.mark.slow),
        pytest.param("by hand", "llama", {}, marks=pytest.mark.slow),
        pytest.param("ddp", "llama", EVEN, marks=pytest.mark.slow),
        pytest.param("fsdp", "gpt2", EVEN, marks=pytest.mark.slow),
    ],
)
def test_data_parallelism_over_another_dimension_of_a_mesh(on, tmp_path, how, family, sizes):
    on("shm", 4, data_by_tensor, how, family, sizes, tmp_path)
    on("shm", 2, resumes_checkpoint, family, sizes, tmp_path)


def loads_released_files():
    """The first release wrote them on 3 ranks, after one step, and `stepped` after one more."""
    own, whole = (torch.load(FILES / f"{name}.pt") for name in (f"rank{dist.get_rank()}", "whole"))
    sizes = {"hidden_size": 4, "intermediate_size": 7, "vocab_size": 5, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 2}
    model = tiny("qwen3", **sizes, **heads, attention_bias=True, tie_word_embeddings=False)
    layers = nn.Sequential(ar.ColumnParallelLinear(3, 7), ar.RowParallelLinear(7, 2))
    for name, module in [("model", ar.parallelize(model)), ("layers", layers)]:
        module.load_state_dict(own[name])
        assert_close(ar.full_state_dict(module), whole[name], atol=0, rtol=0)
        assert_close(module.state_dict(), own[name], atol=0, rtol=0)
    optimiser, batch = torch.optim.SGD(model.parameters()), torch.tensor([[0, 3, 1, 4, 2]])
    optimiser.load_state_dict(own["optimiser"])
    model(batch, labels=batch).loss.backward()
    optimiser.step()
    assert_close(ar.full_state_dict(model), whole["stepped"])


def test_the_first_releases_per_rank_files_load(on):
    on("shm", 3, loads_released_files)


def acts_as_a_local_tensor():
    from safetensors.torch import load, save

    torch.manual_seed(0)
    whole = nn.Linear(5, 7)
    layer = ar.ColumnParallelLinear.from_linear(whole)
    own = whole.weight.tensor_split(3)[dist.get_rank()]
    entry = layer.state_dict()["weight"]
    for x in (layer.weight, layer.weight.data, layer.weight.detach(), entry):
        for y in (x, nn.Parameter(x), copy.deepcopy(x), from_rank(x, dist.get_rank())):
            assert y.size() == y.shape == own.shape
            assert torch.equal(y, own)
            assert y.detach().numpy().tolist() == own.tolist()
    assert torch.equal(load(save(layer.state_dict()))["weight"], own)
    assert type(from_rank(entry, 0)) is torch.Tensor  # So it opens without this package.
    with pytest.raises(RuntimeError, match="shard of rank"):
        layer.weight.data = from_rank(0.5 * entry.double() + 1, dist.get_rank() - 1)

    layer.weight = nn.Parameter(2 * own)
    layer.bias.data = 2 * layer.bias.data
    layer.double().to("meta").to_empty(device="cpu").load_state_dict(layer.state_dict())
    layer.load_state_dict(whole.state_dict())
    assert_close(ar.full_state_dict(layer), whole.double().state_dict())


def test_a_shard_still_acts_as_a_local_tensor(on):
    on("shm", 3, acts_as_a_local_tensor)
