"""`parallelize`, against the unsharded model."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm.tp.layout import split_heads
from families import (
    assert_same_gradients,
    assert_same_weights,
    loss,
    pair,
    tiny,
    tokens,
    whole_gradients,
)
from ranks import ROOT, Ranks
from support import TORCHRUN, command, private_bytes, taking

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILIES = ["llama", "mistral", "qwen2", "qwen3"]


def trains_alike(family):
    whole = tiny(family)
    sharded = ar.parallelize(copy.deepcopy(whole))
    if family == "mistral":
        sharded.gradient_checkpointing_enable()
    tied = sharded.lm_head.weight is sharded.model.embed_tokens.weight
    assert tied == whole.config.tie_word_embeddings
    optimisers = [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (whole, sharded)]
    for step in range(10):
        batch = tokens(step)
        with taking("shm"):
            expected, ours = (m(batch, labels=batch, use_cache=False) for m in (whole, sharded))
            (expected.loss + ours.loss).backward()
        assert_close(ours.logits, expected.logits, atol=1e-4, rtol=1e-4)
        if step == 0:
            grads = {name: p.grad for name, p in whole.named_parameters(remove_duplicate=False)}
            assert_close(whole_gradients(sharded), grads, atol=1e-5, rtol=1e-4)
        norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)
        assert norm > 0.5
        assert_close(ar.clip_grad_norm_(sharded, 0.5), norm, atol=1e-4, rtol=1e-4)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    assert_close(ar.full_state_dict(sharded), whole.state_dict(), atol=1e-4, rtol=1e-4)
    replicated = {n: p.tolist() for n, p in sharded.named_parameters() if "norm" in n}
    attention = sharded.model.layers[0].self_attn
    return replicated, attention.k_proj.operands()[0].tolist()


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_ten_clipped_steps(on, family, size):
    replicated, keys = zip(*on("shm", size, trains_alike, family), strict=True)
    assert all(theirs == replicated[0] for theirs in replicated)
    assert (keys[0] == keys[1]) == (size == 4)  # Four ranks have three KV heads.


def test_every_split_of_heads_is_a_valid_one():
    for kv_heads in range(1, 9):
        for group in range(1, 6):
            for size in range(1, kv_heads * group + 1):
                queries, keys = split_heads(kv_heads * group, kv_heads, size)
                assert len(queries) == size
                assert [h for span in queries for h in range(*span)] == list(
                    range(kv_heads * group)
                )
                for ours, theirs in zip(queries, keys, strict=True):
                    needed = [head // group for head in range(*ours)]
                    share = len(needed) // len(range(*theirs))
                    assert share
                    assert needed == [head for head in range(*theirs) for _ in range(share)]


def samples():
    whole = tiny("llama").eval()
    sharded = ar.parallelize(copy.deepcopy(whole))
    options = {"do_sample": True, "max_new_tokens": 20}
    torch.manual_seed(0)
    expected = whole.generate(tokens(0), **options)
    for cache in (None, "static"):
        torch.manual_seed(dist.get_rank())
        before = torch.get_rng_state()
        with taking("shm"):
            assert torch.equal(
                sharded.generate(tokens(0), **options, cache_implementation=cache), expected
            )
        assert torch.equal(torch.get_rng_state(), before) == (dist.get_rank() != 0)
    for token in (-1, 101):
        with pytest.raises(IndexError):
            sharded(torch.tensor([[token]]))


def test_ranks_with_different_seeds_sample_alike(on):
    on("shm", 4, samples)


def saves(folder):
    from transformers import AutoModelForCausalLM

    whole = tiny("qwen3")
    sharded = ar.parallelize(copy.deepcopy(whole))
    state = ar.full_state_dict(sharded)
    sharded.save_pretrained(folder, state_dict=state)
    dist.barrier()
    assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), whole.state_dict())


def test_a_sharded_model_saves_as_a_whole_one(on, tmp_path):
    on("shm", 2, saves, tmp_path)


def refuses():
    adapted = tiny("llama")
    adapted.model.layers[1].mlp.up_proj = torch.nn.Sequential(adapted.model.layers[1].mlp.up_proj)
    for model, message in [
        (torch.nn.Linear(2, 2), "Linear"),
        (
            tiny("xglm", hidden_size=72, ffn_dim=8),
            "XGLMForCausalLM: transformers publishes no",
        ),
        (adapted, r"model.layers.1.mlp.up_proj: it is a Sequential"),
        (tiny("qwen2", num_attention_heads=1, num_key_value_heads=1), "self_attn: its 1 heads"),
        (ar.parallelize(tiny("mistral")), "already sharded"),
    ]:
        before = list(model.modules()), list(map(id, model.parameters()))
        with pytest.raises(ValueError, match=message):
            ar.parallelize(model)
        assert (list(model.modules()), list(map(id, model.parameters()))) == before


def test_an_unsupported_model_is_named_and_left_alone(on):
    on("shm", 2, refuses)


def compiles(family):
    whole, sharded = pair(family)
    sharded.loss_type = "ForCausalLM"  # Without one, GPT-2 logs a warning.
    if family == "gpt2":
        sharded.gradient_checkpointing_enable()
    torch.compiler.reset()
    sharded.compile(fullgraph=True, backend="aot_eager")
    with taking("shm"):
        assert_same_gradients(sharded, whole)
    with pytest.raises(RuntimeError, match="inputs differ"):
        loss(sharded, dist.get_rank())


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size"), [("qwen3", 4), ("gpt2", 2)])
def test_a_sharded_model_compiles_to_one_graph(on, family, size):
    on("shm", size, compiles, family)


def compiles_with_dropout():
    model = tiny("gpt2", num_hidden_layers=1, attn_pdrop=0.5, resid_pdrop=0.3)
    model.loss_type = "ForCausalLM"
    ar.parallelize(model, init_device_mesh("cpu", (2,)))
    torch.compiler.reset()
    losses = []
    for run in (model, torch.compile(model, backend="eager")):
        torch.manual_seed(0)
        losses.append(torch.stack([loss(run), loss(run)]))
    assert_close(*losses)


@pytest.mark.slow
def test_compiled_dropout_draws_from_the_same_streams(on):
    on("shm", 2, compiles_with_dropout)


def on_neuron():
    whole = tiny("mistral", hidden_size=128, attn_implementation="eager").eval()
    sharded = ar.parallelize(copy.deepcopy(whole), retile=True).to("neuron")
    for length in (64, 1):
        batch, before = tokens(0, length), ar.stats()["nki"]
        with torch.no_grad():
            assert_close(
                sharded(batch.to("neuron")).logits.cpu(), whole(batch).logits, atol=1e-3, rtol=1e-3
            )
        assert ar.stats()["nki"] - before == 6
    options = {"max_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}
    generated = sharded.generate(tokens(0).to("neuron"), **options)
    assert torch.equal(generated.cpu(), whole.generate(tokens(0), **options))


def test_a_tiny_model_on_the_neuron_stand_in(on):
    on("nki", 2, on_neuron)


def trains_on(where):
    whole = tiny("qwen3", num_key_value_heads=1)
    sharded = copy.deepcopy(whole)
    sharded.model.norm.weight.data += dist.get_rank()
    ar.parallelize(sharded).to(where)
    with pytest.raises(ValueError, match="rank 1 got other inputs"):
        sharded(tokens(dist.get_rank()).to(where))
    norms = []
    for model, batch in [(whole, tokens(0)), (sharded, tokens(0).to(where))]:
        model(batch, use_cache=False).logits.square().mean().backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).cpu())
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(*norms, atol=0, rtol=1e-3)
    sharded.load_state_dict(sharded.state_dict())
    assert_same_weights(sharded, whole)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "where"), [("nki", "neuron"), ("dist", "cpu")])
def test_training_and_its_checks_on_the_other_routes(on, kind, where):
    on(kind, 2, trains_on, where)


def greedy(shard):
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    prompt = AutoTokenizer.from_pretrained(SMOL)("The history of computing", return_tensors="pt")
    before = private_bytes()
    model = AutoModelForCausalLM.from_pretrained(SMOL)
    if shard:
        whole = sum(parameter.nbytes for parameter in model.parameters())
        assert private_bytes() - before < 0.1 * whole
        ar.parallelize(model)
        assert private_bytes() - before < (1 / dist.get_world_size() + 0.3) * whole
    with taking(*["shm"] * shard):
        return model.float().generate(**prompt, max_new_tokens=16, do_sample=False).tolist()


@pytest.mark.slow
def test_smollm2_gives_the_same_greedy_tokens_at_2_3_and_4_ranks(on):
    with Ranks(1) as alone:
        (expected,) = alone.run(greedy, False)
    for size in (2, 3, 4):
        assert on("shm", size, greedy, True) == [expected] * size


@pytest.mark.slow
def test_the_finetuning_example_resumes_and_loads_in_plain_transformers(hub, tmp_path):
    def run(size, steps):
        script = ROOT / "examples" / "finetune.py", "--out", tmp_path, "--steps", steps
        env = {"LOCAL_KERNELS": f"local/all-reduce-hbm-neuron-kernels={hub}"}
        text = command(*TORCHRUN, f"--nproc-per-node={size}", *script, env=env).stdout
        final = re.search(r"final loss: ([\d.]+) sharded, ([\d.]+) in plain", text).groups()
        assert float(final[0]) == pytest.approx(float(final[1]), abs=2e-3)
        return list(map(float, re.findall(r"{'loss': '?([\d.]+)", text))), float(final[0])

    (first, stopped_at), (second, final) = run(2, 2), run(3, 4)
    assert (len(first), len(second)) == (2, 2)
    assert second[0] == pytest.approx(stopped_at, abs=2e-3)
    assert final < 0.7 * first[0]
