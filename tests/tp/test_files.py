"""Saving and loading a sharded model."""

import copy
import functools
import io
import os
import pickle
import time
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import (
    EVEN,
    adam,
    assert_same_gradients,
    assert_same_weights,
    from_rank,
    full,
    pair,
    scrambled,
    tiny,
    tokens,
    train,
)
from ranks import Ranks
from support import private_bytes, taking

FILES = Path(__file__).parents[1] / "files"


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
    wrong = adam(sharded)
    wrong.load_state_dict(state)
    with pytest.raises(RuntimeError, match=both_ranks):
        wrong.step()
    with pytest.raises(
        RuntimeError, match=f"holds the shard of rank {other}|shard of rank {other}"
    ):
        pickle.loads(from_rank(pickle.dumps(sharded.lm_head), other))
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


def data_by_tensor(how, family, sizes, folder):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    whole = tiny(family, **sizes)
    model = sharded = ar.parallelize(copy.deepcopy(whole), mesh["tp"])
    if how == "ddp":
        model = nn.parallel.DistributedDataParallel(sharded, process_group=mesh["dp"].get_group())
    elif how == "ddp on a mesh":
        model = nn.parallel.DistributedDataParallel(sharded, device_mesh=mesh["dp"])
    elif how == "fsdp":
        with pytest.raises(RuntimeError, match="overlapping meshes"):
            fully_shard(copy.deepcopy(sharded), mesh=mesh["tp"])
        fully_shard(sharded, mesh=mesh["dp"])
    optimiser, reference = adam(model), adam(whole)
    for step in range(2):
        optimiser.zero_grad()
        own = tokens(step).chunk(2)[mesh["dp"].get_local_rank()]
        model(own, labels=own).loss.backward()
        for parameter in model.parameters() if how == "by hand" else ():
            dist.all_reduce(parameter.grad.div_(2), group=mesh["dp"].get_group())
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
        pytest.param("ddp on a mesh", "llama", EVEN, marks=pytest.mark.slow),
        pytest.param("fsdp", "gpt2", EVEN, marks=pytest.mark.slow),
        pytest.param("fsdp", "llama", {}, marks=pytest.mark.slow),
    ],
)
def test_data_parallelism_over_another_dimension_of_a_mesh(on, tmp_path, how, family, sizes):
    on("shm", 4, data_by_tensor, how, family, sizes, tmp_path)
    on("shm", 2, resumes_checkpoint, family, sizes, tmp_path)


def released_model(vocabulary):
    sizes = {"hidden_size": 4, "intermediate_size": 7, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 2}
    options = {"attention_bias": True, "tie_word_embeddings": False, "vocab_size": vocabulary}
    return ar.parallelize(tiny("qwen3", **sizes, **heads, **options))


def assert_steps_as_released(model, optimiser, expected):
    batch = torch.tensor([[0, 3, 1, 4, 2]])
    optimiser.zero_grad()
    model(batch, labels=batch).loss.backward()
    optimiser.step()
    assert_close(ar.full_state_dict(model), expected)


def loads_released_files(folder, vocabulary):
    """That release wrote them on 3 ranks, after one step, and `stepped` after one more.

    Format 3 is from torch 2.10, whose pickled meshes a later torch can open but not use.
    """
    rank = dist.get_rank()
    own, whole = (torch.load(FILES / folder / f"{name}.pt") for name in (f"rank{rank}", "whole"))
    model = scrambled(released_model(vocabulary))
    layers = nn.Sequential(ar.ColumnParallelLinear(3, 7), ar.RowParallelLinear(7, 2))
    for name, module in [("model", model), ("layers", layers)]:
        module.load_state_dict(own[name])
        assert_close(ar.full_state_dict(module), whole[name], atol=0, rtol=0)
    optimiser = torch.optim.SGD(model.parameters())
    optimiser.load_state_dict(own["optimiser"])
    assert_steps_as_released(model, optimiser, whole["stepped"])
    if folder != "format1":
        with pytest.raises(RuntimeError, match=f"shard of rank {(rank + 1) % 3}"):
            model.load_state_dict(torch.load(FILES / folder / f"rank{(rank + 1) % 3}.pt")["model"])


@pytest.mark.parametrize(("folder", "vocabulary"), [("format1", 5), ("format2", 7), ("format3", 7)])
def test_the_per_rank_files_of_each_release_load(on, folder, vocabulary):
    on("shm", 3, loads_released_files, folder, vocabulary)


def loads_another_cut():
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 16), nn.GLU(), nn.Linear(8, 4))
    plans = {"0": "colwise_gather_output"}, {"0": "packed_colwise", "2": "rowwise"}
    saving, loading = (ar.parallelize(copy.deepcopy(whole), plan=plan) for plan in plans)
    assert loading[0].weight.placements != saving[0].weight.placements
    scrambled(loading).load_state_dict(from_rank(saving.state_dict(), dist.get_rank()))
    assert_same_weights(loading, whole)


def test_a_ranks_file_loads_into_a_layer_that_is_now_cut_at_other_places(on):
    on("shm", 2, loads_another_cut)


def loads_released_checkpoint():
    model = scrambled(released_model(7))
    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    resume(model, optimiser, FILES / "format2" / "checkpoint")
    assert_steps_as_released(model, optimiser, torch.load(FILES / "format2/whole.pt")["stepped"])


def test_a_released_distributed_checkpoint_loads(on):
    on("shm", 2, loads_released_checkpoint)


def keeps_derived_tensors(sizes, folder):
    def derived(model):
        return {
            name: (0.9 * p.detach().double() + p.grad.square()).lerp_(p.detach().double(), 0.5)
            for name, p in model.named_parameters()
        }

    whole, sharded = pair("gpt2", **sizes)
    assert_same_gradients(sharded, whole)
    made, expected = derived(sharded), derived(whole)
    made["view"], expected["view"] = (m.lm_head.weight.detach().T[1:] for m in (sharded, whole))
    dcp.async_save(made, checkpoint_id=folder / "later").result()
    dcp.save(made, checkpoint_id=folder / "now")
    for like, name in [(made, "now"), (expected, "later")]:
        loaded = {name: torch.zeros_like(x).contiguous() for name, x in like.items()}
        dcp.load(loaded, checkpoint_id=folder / name)
        assert_close({name: full(x) for name, x in loaded.items()}, expected, atol=1e-4, rtol=1e-4)
    for name, x in from_rank(made, dist.get_rank()).items():
        assert x.shape == expected[name].shape
        assert torch.equal(x, made[name])


def test_tensors_made_from_weights_come_back_from_a_checkpoint(both, tmp_path):
    both(keeps_derived_tensors, tmp_path)


def sets_full_state(sizes):
    from torch.distributed.checkpoint.state_dict import set_model_state_dict

    whole, sharded = pair("gpt2", **sizes)
    for broadcast in (False, True):
        state = {} if broadcast and dist.get_rank() else copy.deepcopy(whole.state_dict())
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
        set_model_state_dict(scrambled(sharded), state, options=options)
        assert_same_weights(sharded, whole)


def test_set_state_dict_takes_whole_tensors_even_for_packed_weights(both):
    both(sets_full_state)


def lacks_the_wrapped_function():
    from torch.distributed import _state_dict_utils

    from all_reduce_hbm.tp.state import mend_broadcast_loading

    mend_broadcast_loading.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(_state_dict_utils, "_distribute_tensors")
        assert_same_weights(*reversed(pair("llama", num_hidden_layers=1)))
        with pytest.raises(RuntimeError, match=r"packed weights.*install an earlier torch"):
            pair("gpt2", **EVEN)


def test_a_torch_without_the_function_that_we_wrap_stops_only_packed_weights(on):
    on("shm", 2, lacks_the_wrapped_function)


def saves_with_others(sizes, folder):
    from accelerate import Accelerator
    from safetensors.torch import load_file, save

    whole, sharded = pair("mistral", **sizes)
    with pytest.raises(RuntimeError, match="full_state_dict"):
        save(sharded.state_dict())
    Accelerator(cpu=True).save_model(sharded, folder)
    dist.barrier()
    assert_close(load_file(folder / "model.safetensors"), dict(whole.state_dict()))


def test_accelerate_saves_the_whole_model_and_safetensors_says_how_to(both, tmp_path):
    both(saves_with_others, tmp_path)


def saves_alone(folder, peers_go_on):
    from all_reduce_hbm.tp import state

    _, sharded = pair("llama")
    if dist.get_rank() == 0:
        with (
            mock.patch.object(state, "PATIENCE", 0.1),
            redirect_stderr(io.StringIO()) as said,
            pytest.raises(RuntimeError, match=r"save_pretrained .* every rank must call it"),
        ):
            sharded.save_pretrained(folder)
        return said.getvalue()
    time.sleep(1)
    if peers_go_on:
        with pytest.raises(RuntimeError, match="rank 0: about to run save_pretrained"):
            sharded(tokens(0))
    else:
        os._exit(0)
    return None


@pytest.mark.slow
@pytest.mark.parametrize("peers_go_on", [False, True])
def test_save_pretrained_on_one_rank_is_named_while_it_waits_and_when_it_fails(
    tmp_path, peers_go_on
):
    with Ranks(2) as ranks:
        ranks.start(saves_alone, tmp_path, peers_go_on)
        assert "save_pretrained on a sharded model" in ranks.results()[0]


def loads_pretrained(sizes, family, folder, ranks=None):
    from transformers import AutoModelForSequenceClassification

    whole = tiny(family, **sizes)
    for name, original in [("original", True), ("fused", False)]:
        whole.save_pretrained(folder / name, save_original_format=original)
        dist.barrier()
        if ranks and dist.get_rank() not in ranks:
            continue
        sharded = ar.from_pretrained(folder / name, ranks)
        assert isinstance(sharded.lm_head.weight, DTensor)
        assert_same_weights(sharded, whole)
        assert_same_gradients(sharded, whole.eval())
    if ranks:
        return
    sharded, found = ar.from_pretrained(
        folder / name, dtype=torch.float64, output_loading_info=True
    )
    assert not found["missing_keys"]
    assert_same_weights(sharded, whole.double())
    heads = []
    for load, seed in [
        (AutoModelForSequenceClassification.from_pretrained, 0),
        (None, dist.get_rank()),
    ]:
        torch.manual_seed(seed)
        load = load or functools.partial(
            ar.from_pretrained, auto_class=AutoModelForSequenceClassification
        )
        heads.append(load(folder / name, num_labels=3))
    assert_same_weights(heads[1], heads[0])
    with pytest.raises(ValueError, match="leave out device_map"):
        ar.from_pretrained(folder / name, device_map="auto")


@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "gpt2", "phi3")),
    ],
)
def test_from_pretrained_gives_what_transformers_loads(both, tmp_path, family):
    both(loads_pretrained, family, tmp_path)


def test_a_list_of_ranks_needs_no_process_group(on, tmp_path):
    on("shm", 3, loads_pretrained, EVEN, "llama", tmp_path, [0, 2])


def keeps_its_share(folder, dtype):
    ar.from_pretrained(folder / "warm")  # The imports do not count.
    before = private_bytes()
    model = ar.from_pretrained(folder, dtype=dtype)
    assert private_bytes() - before < 0.6 * sum(each.nbytes for each in model.parameters())


@pytest.mark.slow
def test_a_rank_keeps_only_its_share_of_experts_that_are_joined_or_converted(tmp_path):
    tiny("mixtral", **EVEN).save_pretrained(tmp_path / "warm")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 6}
    tiny("mixtral", **EVEN | sizes).bfloat16().save_pretrained(tmp_path)
    for dtype in (torch.bfloat16, torch.float32):
        with Ranks(2) as fresh:  # Freed memory would hide what loading takes.
            fresh.run(keeps_its_share, tmp_path, dtype)
