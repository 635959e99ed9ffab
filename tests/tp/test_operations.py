"""Operations on sharded weights where the ranks may part: gathers, views and plain operands."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import assert_same_weights
from support import device

from .small import ROUTES, batch, small_pair

OUT_OF_STEP = r"out of step \(rank 0: about to .*; rank 1: about to .*do it on all ranks"


def logs_alone():
    whole, sharded = small_pair()
    _, other = small_pair()
    first, second = (block.up.weight for block in sharded.blocks)
    sharded(batch()).sum().backward()
    loss = sharded(batch()).sum()
    for peers in [
        second.norm,
        first.grad.norm,
        other.blocks[0].up.weight.norm,
        lambda: first.norm(1),
        first.sum,
        first.full_tensor,
        lambda: sharded(batch()),
        # A device that is written in Python cannot raise in the middle of a backward.
        *([loss.backward] if loss.is_cpu else []),
        lambda: nn.utils.clip_grad_norm_(sharded.parameters(), 1),
    ]:
        with pytest.raises(RuntimeError, match=OUT_OF_STEP) as caught:
            (peers if dist.get_rank() else first.norm)()
        assert "a 2-norm on blocks.0.up.weight" in str(caught.value)
    assert_close(first.norm().cpu(), whole.blocks[0].up.weight.norm())


@pytest.mark.parametrize("route", ROUTES)
def test_a_norm_on_one_rank_is_an_error_on_all_whatever_the_others_do(on, route):
    on(route, 2, logs_alone)


def reads_other_layers():
    layers = [ar.ColumnParallelLinear(8, 16) for _ in range(2)]
    weight = layers[dist.get_rank()].weight
    for read in (weight.norm, weight.std, weight.tolist, weight[3].sum, weight.abs().max):
        with pytest.raises(RuntimeError, match=OUT_OF_STEP):
            read()


def test_gathers_of_two_layers_of_one_shape_do_not_pair(on):
    on("shm", 2, reads_other_layers)


def copies_alone():
    whole, sharded = small_pair()
    kept = [copy.deepcopy(sharded) for _ in range(dist.get_rank())]
    assert_same_weights(small_pair()[1], whole)
    assert len(kept) == dist.get_rank()


def test_a_copy_on_one_rank_does_not_confuse_later_gathers(on):
    on("shm", 2, copies_alone)


@torch.no_grad()
def edits_round_a_view():
    whole, sharded = small_pair()
    weight, expected = sharded.head.weight, whole.head.weight
    views = weight.T, expected.T
    assert_close(*(view.clone() for view in views))
    if dist.get_rank() == 1:  # It holds the last three rows.
        weight.to_local().mul_(2)
        weight.to_local().data[0] = 7
    expected[3:] *= 2
    expected[3] = 7
    assert_close(*(view.clone() for view in views))
    weight.to_local().numpy()[:] += 1
    expected += 1
    for view in views:
        view[2] += view[5]
    assert_same_weights(sharded, whole)


def test_a_kept_view_follows_edits_of_the_local_part_and_loses_none(on):
    on("shm", 2, edits_round_a_view)


def from_a_vector():
    whole, sharded = small_pair()
    vectors = [
        0.5 * parameters_to_vector(model.parameters()).detach() for model in (whole, sharded)
    ]
    for model, vector in zip((whole, sharded), vectors, strict=True):
        vector_to_parameters(vector, model.parameters())
    assert_close(sharded(batch()), whole(batch()))
    return whole, sharded, vectors[1]


def keeps_a_vector():
    def steps(model, vector):
        model(batch()).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()

    for change in [
        lambda model, vector: (vector.mul_(2), model(batch())),
        lambda model, vector: (vector[-1].add_(1), ar.full_state_dict(model)),
        lambda model, vector: (vector[0].add_(1), model(batch())),
        lambda model, vector: (model.head.weight.data.add_(1), model(batch())),
        steps,
    ]:
        _, sharded, vector = from_a_vector()
        with pytest.raises(RuntimeError, match=r"vector_to_parameters.*vector.clone\(\)"):
            change(sharded, vector)
    whole, sharded = from_a_vector()[:2]
    for model in (whole, sharded):
        steps(model, None)
        vector = 2 * parameters_to_vector(model.parameters()).detach()
        vector_to_parameters(vector.clone(), model.parameters())
        vector.zero_()
        steps(model, None)
    assert_same_weights(sharded, whole)


def test_a_flat_vector_is_copied_and_a_change_while_it_is_kept_is_an_error(on):
    on("shm", 2, keeps_a_vector)


@torch.no_grad()
def mixes_in_random_tensors():
    def noise(x):
        return torch.randn(x.shape).to(x.device)

    def assigns(x):
        x.data = noise(x)

    whole, sharded = small_pair()
    for edit in [
        lambda x: x.sub_(noise(x)),
        lambda x: x.copy_(x * noise(x[0])),
        lambda x: x[1:].copy_(noise(x[1:])),
        lambda x: x.addmm_(noise(x), noise(x.new_empty(8, 8))),
        lambda x: torch._foreach_add_([x], [noise(x)]),
        assigns,
    ]:
        for model, seed in [(whole, 0), (sharded, dist.get_rank())]:
            torch.manual_seed(seed)
            edit(model.head.weight)
        assert_same_weights(sharded, whole)
    assert sharded.head.weight.device.type == device().type


@pytest.mark.parametrize("route", ROUTES)
def test_of_plain_tensors_that_differ_the_first_ranks_goes_into_the_shards(on, route):
    on(route, 2, mixes_in_random_tensors)
