"""Ordinary tools on a sharded model, against the same tools on the whole one."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import (
    adam,
    assert_same_gradients,
    assert_same_logits,
    assert_same_weights,
    gradients,
    loss,
    pair,
    scrambled,
    tiny,
    tokens,
    train,
    whole_gradients,
)
from support import taking


def ddp_is_refused(sizes):
    whole, sharded = pair("llama", **sizes)
    for model in (sharded, nn.Sequential(sharded), ar.ColumnParallelLinear(4, 8)):
        with pytest.raises(ValueError, match=r"ranks \[0, 1.* cannot also be data parallel"):
            nn.parallel.DistributedDataParallel(model)
    assert_same_weights(sharded, whole)


def test_ddp_over_the_shards_is_refused_before_any_weight_changes(both):
    both(ddp_is_refused)


def clips(sizes):
    whole, sharded = pair("qwen3", **sizes)
    for order, foreach in itertools.product([2, 1, math.inf], [None, True]):
        assert_same_gradients(sharded, whole)
        ours, expected = (
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, order, True, foreach)
            for model in (sharded, whole)
        )
        assert type(ours) is torch.Tensor
        assert_close(ours, expected, atol=0, rtol=1e-4)
        assert_close(sharded.model.norm.weight.grad, whole.model.norm.weight.grad)
    grad = sharded.lm_head.weight.grad

    scaler, optimiser = torch.amp.GradScaler("cpu"), adam(sharded)
    scaler.scale(loss(sharded)).backward()
    grad[-1, 0] = math.inf  # In the last rank's shard only.
    scaler.step(optimiser)
    assert_same_weights(sharded, whole)


def test_clipping_and_loss_scaling_see_the_whole_gradient(both):
    both(clips)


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
    whole, sharded = tiny("llama", **sizes), tiny("llama", **sizes)
    for model in (whole, sharded):
        held = list(model.parameters())
        model.lm_head.weight.register_hook(lambda grad: 2 * grad)
        loss(ar.parallelize(model) if model is sharded else model).backward()
        nn.utils.clip_grad_norm_(held, 0.5)
        for parameter in held:
            parameter.data = parameter.data - parameter.grad
    assert_same_weights(sharded, whole)


def test_an_optimiser_from_before_trains_everything(both):
    both(earlier_optimiser)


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
    with pytest.raises(ValueError, match="must have its whole length"):
        sharded.lm_head.weight = nn.Parameter(sharded.lm_head.weight.to_local())
    sharded.lm_head.weight = nn.Parameter(whole.lm_head.weight.detach().clone())
    assert_same_logits(sharded, whole)
    whole.resize_token_embeddings(121, mean_resizing=False)
    assert_same_logits(ar.parallelize(copy.deepcopy(whole)), whole)


def test_num_parameters_and_resizing(both):
    both(counts_and_sizes)


class UnitStep(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.sub_(p.grad / torch.linalg.matrix_norm(p.grad, 2), alpha=0.01)


class OwnMuon(torch.optim.Muon):
    pass


def whole_matrices(sizes):
    for make in [
        UnitStep,
        OwnMuon,
        torch.optim.Adafactor,
        lambda found: torch.optim.AdamW(found, 1e-2, eps=1e-3, fused=True),
        lambda found: torch.optim.AdamW(found, 1e-2, eps=1e-3, foreach=True),
        lambda found: torch.optim.Adafactor(found, foreach=True),
    ]:
        whole, sharded = pair("gpt2", **sizes, num_hidden_layers=1)
        for model in (whole, sharded):
            train(model, make([p for p in model.parameters() if p.ndim == 2]), [0, 1])
        assert_same_weights(sharded, whole)
    for model in (whole, sharded):

        def closure(model=model):
            model.zero_grad()
            (found := loss(model)).backward()
            return found

        torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2).step(closure)
    assert_same_weights(sharded, whole)


def test_any_optimiser_takes_the_whole_models_step(both):
    both(whole_matrices)


def initialises(sizes):
    def orthogonal(model):
        for parameter in model.parameters():
            nn.init.orthogonal_(parameter) if parameter.ndim > 1 else nn.init.uniform_(parameter)

    def truncated(model):
        for parameter in model.parameters():
            nn.init.trunc_normal_(parameter.data, std=0.1)

    def reset(model):
        model.apply(lambda module: getattr(module, "reset_parameters", int)())

    whole, sharded = pair("llama", **sizes)
    with torch.device("meta"):
        empty = ar.parallelize(type(whole)(whole.config)).to_empty(device="cpu")
    empty.tie_weights()
    for initialise, model in [(orthogonal, sharded), (reset, sharded), (truncated, empty)]:
        for each in (whole, model):
            torch.manual_seed(3)
            initialise(each)
        assert_same_weights(model, whole)
    for model, seed in [(whole, 0), (sharded, dist.get_rank())]:
        torch.manual_seed(seed)
        for parameter in model.parameters():
            nn.init.normal_(parameter, std=0.1)
    assert_same_logits(sharded, whole)


def test_initialising_after_sharding_draws_the_whole_models_numbers(both):
    both(initialises)


def reads_and_edits(sizes):
    from torch.nn.utils import parametrizations, prune

    whole, sharded = pair("llama", **sizes)
    for model in (whole, sharded):
        hidden = model.model(tokens(0)).last_hidden_state
        logits = hidden @ model.lm_head.weight.T + nn.functional.linear(
            hidden, model.lm_head.weight
        )
        (logits.logsumexp(-1).mean() + model.lm_head.weight[3:90].square().sum()).backward()
    assert_close(whole_gradients(sharded), gradients(whole), atol=1e-5, rtol=1e-3)
    for model in (whole, sharded):
        first, second = model.model.layers
        with torch.no_grad():
            model.lm_head.weight[100] = model.lm_head.weight[:5].mean(0)
            first.self_attn.k_proj.weight.data[5].zero_()
            first.self_attn.o_proj.weight[:, ::2] *= 2
            first.mlp.up_proj.weight[first.mlp.up_proj.weight < 0] = 0
        prune.l1_unstructured(second.mlp.up_proj, "weight", 0.3)
        prune.ln_structured(second.mlp.down_proj, "weight", 0.3, 2, 0)
        prune.l1_unstructured(second.self_attn.q_proj, "weight", 0.3)
        parametrizations.weight_norm(second.mlp.gate_proj)
    assert_same_gradients(sharded, whole)
    for model in (whole, sharded):
        prune.remove(model.model.layers[1].mlp.up_proj, "weight")
    assert_same_weights(sharded, whole)
    assert_same_logits(sharded, whole)
    with pytest.raises(TypeError, match="cannot be quantised"):
        torch.ao.quantization.quantize_dynamic(pair("llama", **sizes)[1], {nn.Linear})


def test_code_that_reads_edits_prunes_or_quantises_a_weight(both):
    both(reads_and_edits)


def hooks_and_maps(sizes):
    whole, sharded = pair("mixtral", **sizes, attn_implementation="eager")
    seen = {}
    for model in (whole, sharded):
        layer, found = model.model.layers[0], seen.setdefault(model, [])
        parts = layer.mlp.experts, layer.mlp, layer.self_attn, layer.self_attn.o_proj, model.lm_head
        for module in (*parts, model.model.embed_tokens):
            module.register_forward_hook(lambda _, x, y, found=found: found.append(y))
        found.append(model(tokens(0), output_attentions=True).attentions)
    assert seen[whole][-1][1].shape[1] == whole.config.num_attention_heads
    assert_close(seen[sharded], seen[whole], atol=1e-4, rtol=1e-4)

    whole, sharded = (tiny("llama", **sizes) for _ in range(2))
    for model in (whole, sharded):
        (first, second), found = model.model.layers, seen.setdefault(model, [])
        first.self_attn.o_proj.register_forward_hook(lambda _, x, y, to=found: to.append(x))
        if model is sharded:
            ar.parallelize(model)
        first.mlp.down_proj.register_forward_pre_hook(lambda _, x: x[0].roll(1, -1))
        second.mlp.down_proj.register_full_backward_hook(lambda _, x, y, to=found: to.append(x))
    assert_same_gradients(sharded, whole)
    assert_close(seen[sharded], seen[whole], atol=1e-4, rtol=1e-4)


def test_hooks_and_attention_maps_see_what_the_whole_model_gives(both):
    both(hooks_and_maps)


def ways_to_generate(sizes):
    whole, sharded = (model.eval() for model in pair("llama", **sizes))
    options = {"max_new_tokens": 3, "cache_implementation": "static", "prefill_chunk_size": 4}
    assert torch.equal(*(model.generate(tokens(0), **options) for model in (sharded, whole)))
    with taking(), pytest.raises(ValueError, match=r"generate_batch.*call generate"):
        sharded.generate_batch(tokens(0).tolist())
    with pytest.raises(ValueError, match="continuous batching"):
        sharded.init_continuous_batching()
    if sizes:
        with pytest.raises(ValueError, match=r"cache has 4 heads.* own 2"):
            sharded(tokens(1), past_key_values=whole(tokens(0)).past_key_values)


def test_chunked_prefill_works_and_continuous_batching_is_refused(both):
    both(ways_to_generate)
