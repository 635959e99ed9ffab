"""The way out of a sharded model: gradients and steps that differ between ranks are errors."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import all_reduce_hbm as ar
from families import assert_same_weights, gradients, pair, tokens, whole_gradients
from oracle import data
from support import device, taking

from .small import ROUTES, assert_equal_on_all_ranks, batch, small_pair

ENTERS = "rank 1 sent another gradient into the sharded model than rank 0.*same loss"


def assert_same_gradients(sharded, whole):
    ours = {name: x.cpu() for name, x in whole_gradients(sharded).items()}
    assert_close(ours, gradients(whole), atol=1e-5, rtol=1e-4)


def weighs_outputs():
    whole, sharded = small_pair()
    odd, weights = dist.get_rank(), data(1, (4, 6)).to(device())
    for loss in [
        lambda y: (y * weights.roll(odd, 0)).sum(),
        lambda y: (y * weights).sum() * (1 + 0.01 * odd),
        lambda y: (y * weights).sum() * (-1) ** odd,
        lambda y: y[odd].sum(),
        lambda y: (y.div_(2) * weights.roll(odd, 1)).sum(),
        lambda y: y.sum() * (torch.inf if odd else 1),
    ]:
        with pytest.raises(ValueError, match=ENTERS):
            loss(sharded(batch())).backward()
    sharded.zero_grad()
    (sharded(batch()) * weights).sum().backward()
    (whole(batch().cpu()) * weights.cpu()).sum().backward()
    assert_same_gradients(sharded, whole)


@pytest.mark.parametrize("route", ROUTES)
def test_outputs_that_the_ranks_weigh_differently_are_an_error(on, route):
    on(route, 2, weighs_outputs)


def weighs_logits():
    _, sharded = pair("llama", vocab_size=8000)  # Large gradients are sketched row by row.
    mask = torch.ones(2, 9, 1)
    mask[1, 4] = 1 - dist.get_rank()
    with taking("shm"), pytest.raises(ValueError, match=ENTERS):
        (sharded(tokens(0)).logits.log_softmax(-1)[..., 7:8] * mask).sum().backward()
    with pytest.raises(ValueError, match=ENTERS):
        (sharded.model(tokens(0)).last_hidden_state * mask).sum().backward()
    with pytest.raises(ValueError, match=ENTERS):
        (sharded(tokens(0), labels=tokens(0)).loss / (1 + dist.get_rank())).backward()


def test_one_masked_token_or_a_scaled_loss_is_noticed_in_a_language_model(on):
    on("shm", 2, weighs_logits)


def uses_other_outputs():
    _, sharded = small_pair()
    ys = [sharded(batch(seed)).sum() for seed in range(2)]
    with pytest.raises((ValueError, RuntimeError), match="rank 1"):
        (ys[0] + ys[1] * dist.get_rank()).backward()


def test_a_forward_that_counts_on_one_rank_only_is_an_error(on):
    on("shm", 2, uses_other_outputs)


def penalises():
    _, sharded = small_pair()
    penalty = sharded.scale.square().sum() * dist.get_rank()
    with pytest.raises(ValueError, match="scale has another gradient on rank 1 than on rank 0"):
        (sharded(batch()).sum() + penalty).backward()


@pytest.mark.parametrize("route", ROUTES)
def test_a_replicated_gradient_that_differs_is_named(on, route):
    on(route, 2, penalises)


def rounds_differently():
    whole, sharded = small_pair()
    noise = 1 + 3e-7 * dist.get_rank()
    for model, factor in [(whole, 1), (sharded, noise)]:
        optimiser = torch.optim.SGD(model.parameters(), 0.01)
        for seed in range(3):
            optimiser.zero_grad()
            (model(batch(seed)).square().mean() * factor).backward()
            optimiser.step()
            model.scale.data *= 1 + 1.2e-7 * dist.get_rank() * (model is sharded)
    assert_equal_on_all_ranks(sharded.scale.grad)
    sharded(batch())
    assert_equal_on_all_ranks(sharded.scale)
    assert_same_weights(sharded, whole)


def test_differences_in_the_last_bits_are_mended(on):
    on("shm", 2, rounds_differently)


def steps_differently():
    _, sharded = small_pair()
    sharded(batch()).sum().backward()
    torch.optim.SGD(sharded.parameters(), 1e-3 * (1 + dist.get_rank())).step()
    with pytest.raises(ValueError, match=r"scale has been trained.*on rank 1.*learning rate"):
        sharded(batch())


@pytest.mark.parametrize("route", ROUTES)
def test_weights_that_took_different_steps_are_an_error(on, route):
    on(route, 2, steps_differently)


def steps_a_weight_that_is_kept_whole():
    _, sharded = pair("llama", num_hidden_layers=1)  # Three KV heads do not divide by two.
    weight = sharded.requires_grad_(False).model.layers[0].self_attn.k_proj.weight.requires_grad_()
    sharded(tokens(0), labels=tokens(0)).loss.backward()
    torch.optim.SGD([weight], 0.1 * (1 + dist.get_rank())).step()
    with pytest.raises(ValueError, match=r"k_proj\.weight has been trained"):
        sharded(tokens(0))


def test_different_steps_show_in_a_sharded_layers_weight_that_is_kept_whole(on):
    on("shm", 2, steps_a_weight_that_is_kept_whole)


def calls_in_a_backward(model):
    y, before = model(batch()).sum(), ar.stats()["shm"]
    y.backward()
    return ar.stats()["shm"] - before


def calls_the_head():
    _, sharded = small_pair()
    with pytest.raises(ValueError, match=ENTERS):
        (sharded.head(batch()) * (1 + dist.get_rank())).sum().backward()


def test_a_head_that_is_called_by_itself_is_checked_too(on):
    on("shm", 2, calls_the_head)


def passes_by_the_outputs():
    _, sharded = small_pair()
    taken, weight = [], 1 + dist.get_rank()
    with pytest.raises(ValueError, match=ENTERS):
        (sharded.blocks[0](batch()) * weight).sum().backward()
    sharded.blocks[1].register_forward_hook(lambda _, x, y: taken.append(x[0] + y))
    sharded(batch())
    with pytest.raises(ValueError, match=ENTERS):
        (taken[0] * weight).sum().backward()


def test_a_loss_on_a_block_or_on_a_hooks_activations_is_checked_too(on):
    on("shm", 2, passes_by_the_outputs)


def counts_exchanges():
    _, sharded = small_pair()
    few = calls_in_a_backward(sharded)
    sharded.extras = nn.ParameterList(torch.ones(3) for _ in range(20))
    for extra in sharded.extras:
        extra.grad = torch.ones(3)
    assert calls_in_a_backward(sharded) == few


def test_all_replicated_gradients_share_one_exchange(on):
    on("shm", 2, counts_exchanges)


def wrapped(how, model, mesh):
    from torch.distributed.fsdp import fully_shard

    if how == "ddp":
        group = mesh["dp"].get_group()
        return nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
    if how == "fsdp":
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh["dp"])
    elif how.endswith("checkpoint"):
        reentrant = how.startswith("reentrant")
        model.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)
    elif how != "plain":
        torch.compiler.reset()
        model.compile(fullgraph=True, backend=how)
    return model


def accumulates(how):
    """Two batches a step, on each of which the ranks agree until the last."""
    groups = dist.get_world_size() // 2
    mesh = init_device_mesh(device().type, (groups, 2), mesh_dim_names=("dp", "tp"))
    whole, sharded = small_pair(mesh["tp"])
    model, odd = wrapped(how, sharded, mesh), mesh["tp"].get_local_rank()
    own = mesh["dp"].get_local_rank()
    for each in (model, whole):
        optimiser = torch.optim.SGD(each.parameters(), 0.1)
        for seed in range(4):
            x = batch(seed).cpu() if each is whole else batch(seed).chunk(groups)[own]
            waits = each is model and how == "ddp" and seed % 2 == 0
            with model.no_sync() if waits else contextlib.nullcontext():
                each(x.detach().requires_grad_()).square().mean().backward()
            if seed % 2:
                optimiser.step()
                optimiser.zero_grad()
    assert_same_weights(sharded, whole)
    x = x.to(device()).chunk(groups)[own].detach().requires_grad_()
    with pytest.raises(ValueError, match=r"rank [13] sent another gradient"):
        (model(x) * (1 + odd)).sum().backward()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    optimiser.zero_grad()
    hook = sharded.blocks[1].register_forward_hook(Skews(odd))
    torch.compiler.reset()
    with pytest.raises(ValueError, match=r"blocks.1.down.bias has another gradient on rank [13]"):
        model(x).sum().backward()
    hook.remove()


class Skews:
    """A hook that leaves the output as it is, but sends back more gradient on the odd rank."""

    def __init__(self, odd):
        self.odd = odd

    def __call__(self, module, args, y):
        return y + self.odd * (y - y.detach())


@pytest.mark.parametrize(
    ("how", "route", "size"),
    [
        ("plain", "dist", 2),
        ("checkpoint", "shm", 2),
        ("reentrant checkpoint", "shm", 2),
        ("ddp", "shm", 4),
        pytest.param("fsdp", "shm", 4, marks=pytest.mark.slow),
        pytest.param("aot_eager", "shm", 2, marks=pytest.mark.slow),
        pytest.param("inductor", "shm", 2, marks=pytest.mark.slow),
        pytest.param("neuron", "nki", 2, marks=pytest.mark.slow),
    ],
)
def test_the_checks_hold_with_accumulation_and_each_way_of_running(on, how, route, size):
    on(route, size, accumulates, how)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(hidden := self.up(x).tanh()), hidden


def returns_own_features():
    torch.manual_seed(0)
    whole, sharded = Remembering(), Remembering()
    sharded.load_state_dict(whole.state_dict())
    ar.parallelize(sharded, plan={"up": "colwise", "down": "rowwise"})
    for model in (whole, sharded):
        model(batch())[0].square().sum().backward()
    assert_same_gradients(sharded, whole)


def test_an_output_of_a_ranks_own_features_is_no_error(on):
    on("shm", 2, returns_own_features)


def overflows():
    whole, sharded = small_pair()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(sharded(batch()).sum() * (8 + 1e-6 * dist.get_rank())).backward()
    scaler.step(torch.optim.SGD(sharded.parameters(), 0.1))
    assert_same_weights(sharded, whole)


def test_an_overflow_on_all_ranks_is_left_to_the_scaler(on):
    on("shm", 2, overflows)


def differentiates_in_other_ways():
    x, found = batch(), []
    for model in small_pair():
        (first,) = torch.autograd.grad(model(x).square().sum(), model.scale, create_graph=True)
        first.square().sum().backward()
        jacobian = torch.func.jacrev(model)(x[:1])
        each = torch.func.vmap(torch.func.grad(lambda row, model=model: model(row).sum()))(x)
        found.append((model.scale.grad, jacobian, each))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_second_batched_and_per_sample_gradients_pass_the_checks(on):
    on("shm", 2, differentiates_in_other_ways)
