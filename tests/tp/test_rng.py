"""Dropout in a sharded model: equal masks where the ranks compute alike, and others elsewhere."""

import contextlib
import copy
import functools
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import all_reduce_hbm as ar
from families import loss, pair, tiny, tokens, whole_gradients, with_lora
from support import device

from .small import ROUTES, assert_equal_on_all_ranks, batch, small_pair


@contextlib.contextmanager
def recording_masks():
    """Each dropout's mask, in order. A hook would make its block gather."""
    masks, dropout = [], F.dropout

    @functools.wraps(dropout)
    def recorded(x, *options, **named):
        y = dropout(x, *options, **named)
        if options and options[0]:  # A function mode repeats the call, with keywords.
            masks.append((y == 0).cpu())
        return y

    with mock.patch.object(F, "dropout", recorded):
        yield masks


def draws_masks(width):
    _, sharded = small_pair(width=width, inner=0.5, outer=0.5)
    torch.manual_seed(0)
    with recording_masks() as masks:
        for _ in range(2):
            sharded(batch()).sum().backward()
    assert all(mask.shape[1] < width for mask in masks[0::2])
    return [mask[:, :8].tolist() for mask in masks]


@pytest.mark.parametrize("width", [32, 33])
@pytest.mark.parametrize("route", ROUTES)
def test_inner_masks_differ_by_rank_block_and_step_and_outer_ones_only_by_the_last_two(
    on, route, width
):
    first, second = on(route, 2, draws_masks, width)
    assert first[1::2] == second[1::2]
    distinct = first + second[0::2]
    assert len({str(mask) for mask in distinct}) == len(distinct) == 12


def is_seeded_otherwise():
    _, sharded = small_pair(inner=0.5, outer=0.5)
    outputs = []
    for seed in (0, dist.get_rank()):
        torch.manual_seed(seed)
        outputs.append([sharded(batch()).cpu() for _ in range(2)])
    assert_close(*outputs, atol=0, rtol=0)
    assert_equal_on_all_ranks(outputs[1][1])


@pytest.mark.parametrize("route", ROUTES)
def test_ranks_with_other_seeds_drop_what_the_first_does(on, route):
    on(route, 2, is_seeded_otherwise)


def drops_outside_blocks():
    whole, sharded = pair("gpt2", resid_pdrop=0.3, embd_pdrop=0.3)
    losses = []
    for model in (whole, sharded):
        torch.manual_seed(0)
        losses.append(torch.stack([loss(model), loss(model)]))
    assert_close(*losses)


def test_on_the_cpu_replicated_dropout_has_the_whole_models_masks(on):
    on("shm", 2, drops_outside_blocks)


def has_no_dropout():
    _, sharded = small_pair()
    torch.manual_seed(0)
    before, reseeds = torch.get_rng_state(), getattr(getattr(torch, "neuron", None), "reseeds", [])
    count = len(reseeds)
    sharded(batch()).sum().backward()
    assert len(reseeds) == count
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("route", ["shm", "nki"])
def test_a_model_without_dropout_seeds_and_draws_nothing(on, route):
    on(route, 2, has_no_dropout)


def is_cut_short():
    _, sharded = small_pair(inner=0.5, outer=0.5)
    torch.manual_seed(0)
    sharded.blocks[0].up(batch())
    with (
        mock.patch.object(F, "dropout", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        sharded(batch())
    assert_equal_on_all_ranks(torch.rand(8))
    assert_equal_on_all_ranks(F.dropout(batch(), 0.5))


@pytest.mark.parametrize("route", ["shm", "nki"])
def test_a_direct_call_or_an_exception_leaves_the_ranks_on_one_stream(on, route):
    on(route, 2, is_cut_short)


def draws_in_a_thread(rate):
    def meanwhile(block, x):
        thread = threading.Thread(target=torch.rand, args=[1 + 5 * dist.get_rank()])
        thread.start()
        thread.join()
        return block(x)

    whole, sharded = small_pair(outer=rate)
    sharded.call = meanwhile
    if rate:
        with pytest.raises(RuntimeError, match=r"rank 1 drew other random .*Generator of its own"):
            sharded(batch())
    else:
        assert_close(sharded(batch()).cpu(), whole(batch().cpu()))


@pytest.mark.parametrize("rate", [0.0, 0.5])
@pytest.mark.parametrize("route", ["shm", "nki"])
def test_numbers_drawn_in_another_thread_are_an_error_only_with_dropout(on, route, rate):
    on(route, 2, draws_in_a_thread, rate)


def gradients_of(model, run):
    torch.manual_seed(dist.get_rank())
    for _ in range(2):
        run(model).backward()
    return {name: x.cpu() for name, x in whole_gradients(model).items()}


def checkpoints(reentrant):
    _, plain = small_pair(inner=0.5, outer=0.5)
    again = copy.deepcopy(plain)
    again.call = lambda block, x: checkpoint(block, x, use_reentrant=reentrant)

    def run(model):
        return model(batch().requires_grad_()).square().sum()

    assert_close(gradients_of(again, run), gradients_of(plain, run))


@pytest.mark.parametrize(("route", "reentrant"), [("shm", False), ("shm", True), ("nki", False)])
def test_a_checkpoint_recomputes_the_same_masks(on, route, reentrant):
    on(route, 2, checkpoints, reentrant)


def checkpoints_lora():
    plain = with_lora(ar.parallelize(tiny("llama")), lora_dropout=0.5).to(device()).train()
    again = copy.deepcopy(plain)
    again.gradient_checkpointing_enable()

    def run(model):
        return model(tokens(0).to(device()), use_cache=False).logits.square().mean()

    assert_close(gradients_of(again, run), gradients_of(plain, run))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["shm", "nki"])
def test_lora_with_dropout_has_the_same_gradients_under_checkpointing(on, route):
    on(route, 2, checkpoints_lora)


def attends(rate):
    return lambda block, x: block(F.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=rate)[0])


def meets_trainiums_faults():
    attention = nn.MultiheadAttention(8, 2, dropout=0.5).to(device())
    for call, message in [
        (attends(0.5), 'attn_implementation="eager"'),
        (lambda _, x: attention(x, x, x, need_weights=False)[0], "issue 1031"),
        (functools.partial(checkpoint, use_reentrant=True), "another mask"),
        (
            lambda block, x: checkpoint(lambda x: block(F.dropout(x)), x, use_reentrant=False),
            "another mask",
        ),
    ]:
        _, sharded = small_pair(inner=0.5)
        sharded.call = call
        with pytest.raises(RuntimeError, match=message):
            sharded(batch().requires_grad_())
    _, undeclared = small_pair()
    undeclared.call = attends(0.5)
    with pytest.raises(RuntimeError, match="issue 1031"):
        undeclared(batch())
    with torch.no_grad():
        undeclared(batch())
    undeclared.call = attends(0.0)
    undeclared(batch()).sum().backward()


def test_dropout_that_torch_neuronx_differentiates_wrongly_is_refused(on):
    on("nki", 2, meets_trainiums_faults)


def compiles_on_trainium():
    _, sharded = small_pair(inner=0.5, outer=0.5)
    torch.compiler.reset()
    outputs = []
    for run in (sharded, torch.compile(sharded, backend="neuron")):
        torch.manual_seed(dist.get_rank())
        outputs.append(run(batch()).cpu())
    assert_close(*outputs)


@pytest.mark.slow
def test_a_compiled_model_with_dropout_keeps_its_ranks_equal_on_trainium(on):
    on("nki", 2, compiles_on_trainium)
