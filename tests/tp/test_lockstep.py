"""What must be equal on all ranks on the way into a model: replicated weights and inputs."""

import copy
import dataclasses
import math
import types
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import (
    adam,
    assert_same_logits,
    assert_same_weights,
    pair,
    tiny,
    tokens,
    with_lora,
)
from oracle import data
from support import device

from .small import PLAN, ROUTES, Small, assert_equal_on_all_ranks, batch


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
    odd, ids = dist.get_rank() == 1, tokens(0)
    one_changed, embeds = ids.clone(), whole.model.embed_tokens(ids).detach()
    one_changed[1, 4] += odd
    for inputs in [
        {"input_ids": one_changed},
        {"input_ids": ids.flip(0) if odd else ids},
        {"input_ids": tokens(0, 9 + odd)},
        {"input_ids": torch.cat([tokens(0, 600), one_changed], 1)},
        {"input_ids": ids, "labels": one_changed},
        {"input_ids": ids, "attention_mask": (one_changed == ids).long()},
        {"inputs_embeds": embeds.flip(1) if odd else embeds},
        {"inputs_embeds": embeds * (1 + odd)},
    ]:
        with pytest.raises(ValueError, match=r"rank 1 got other inputs than rank 0.*same batch"):
            sharded(**inputs)
    for call in (sharded.model, sharded.generate, with_lora(copy.deepcopy(sharded))):
        with pytest.raises(ValueError, match="rank 1 got other inputs"):
            call(one_changed)
    with pytest.raises(ValueError, match="rank 1 generated other tokens"):
        sharded.generate(ids, max_new_tokens=2, logits_processor=[lambda _, x: x.roll(+odd)])
    sharded(inputs_embeds=embeds * (1 + 1e-7 * odd))
    assert_same_logits(sharded, whole)


def test_different_batches_in_a_group_are_an_error(both):
    both(unequal_inputs)


def rows_of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value.tolist())
    return values


def few_rows(sizes):
    def resized(seed):
        model = tiny("mistral", **sizes)
        torch.manual_seed(seed)
        model.resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
        model.model.layers[0].mlp.down_proj.weight.data[7, -2] += 1e-6 * seed
        if seed:  # Its sum stays the same.
            norm = model.model.norm.weight.data
            norm.copy_(norm.roll(seed))
        return model

    sharded = ar.parallelize(resized(dist.get_rank()))
    assert_close(ar.full_state_dict(sharded), resized(0).state_dict(), atol=0, rtol=0)


def test_weights_that_differ_in_a_few_places_become_the_first_ranks(both):
    both(few_rows)


def lookalikes():
    """Pairs with one sum, whether it wraps, saturates or is taken in float32."""
    x, order = data(0, (4, 8)), torch.arange(16)[None]
    big = torch.full((300, 300), 2**31 - 1, dtype=torch.int32)
    return [
        *((x, y) for y in (-x, 2 * x, x.flip(1), x.roll(1, 0))),
        *((x.bfloat16(), y.bfloat16()) for y in (-x, 2 * x, x.flip(1))),
        (order, order.flip(1)),
        (order + 2**40, order + 2**41),
        (order % 2 == 0, order % 2 == 1),
        (big, big.index_fill(0, torch.tensor(7), 2**31 - 2)),
    ]


def differs_subtly(when):
    torch.manual_seed(0)
    model, pairs = Small().to(device()), lookalikes()
    if when == "after":
        ar.parallelize(model, plan=PLAN)
    for index, values in enumerate(pairs):
        own = values[dist.get_rank()].to(device())
        model.register_buffer(f"buffer{index}", own.clone())
        model.register_parameter(f"weight{index}", nn.Parameter(own.clone(), False))
    ar.parallelize(model, plan=PLAN) if when == "before" else model(batch())
    for index, (first, _) in enumerate(pairs):
        for name in ("buffer", "weight"):
            assert torch.equal(getattr(model, f"{name}{index}").cpu(), first), (name, index)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("route", ROUTES)
def test_tensors_that_differ_by_a_sign_a_factor_or_an_order_become_equal(on, route, when):
    on(route, 2, differs_subtly, when)


def edits_between_forwards():
    model = ar.parallelize(Small(), plan=PLAN)
    model.table = nn.Parameter(data(0, (300, 300)))
    model.to(device())(batch())
    for edit in (torch.neg, lambda x: 2 * x, lambda x: x.flip(0), lambda x: x.roll(1, -1)):
        for parameter in (model.scale, model.table):
            before = parameter.detach().cpu().clone()
            if dist.get_rank():
                parameter.data.copy_(edit(parameter.data))
            model(batch())
            assert_equal_on_all_ranks(parameter)
            assert torch.equal(parameter.cpu(), before)


@pytest.mark.parametrize("route", ROUTES)
def test_small_and_large_weights_that_part_before_any_training_become_equal(on, route):
    on(route, 2, edits_between_forwards)


def adds_alone():
    model = ar.parallelize(Small(), plan=PLAN)
    if dist.get_rank():
        model.extra = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="rank 1 has other parameters than rank 0"):
        model(batch())


def test_a_parameter_on_one_rank_only_is_an_error(on):
    on("shm", 2, adds_alone)


def maps_over_tokens():
    def per_sample(model, ids):
        def score(weight, row):
            changed = {"model.norm.weight": weight}
            return torch.func.functional_call(model, changed, row[None]).logits.square().mean()

        weight = model.model.norm.weight.detach()
        return torch.func.vmap(torch.func.grad(score), (None, 0))(weight, ids)

    whole, sharded = pair("llama", attn_implementation="eager", use_cache=False)
    assert_close(per_sample(sharded, tokens(0)), per_sample(whole, tokens(0)))
    with pytest.raises(ValueError, match="rank 1 got other inputs"):
        per_sample(sharded, tokens(dist.get_rank()))


def test_per_sample_gradients_over_token_ids(on):
    on("shm", 2, maps_over_tokens)


@dataclasses.dataclass
class Batch:
    values: object


class Holder:
    def __init__(self, values):
        self.values, self.rank = values, dist.get_rank()


class Recurrent(nn.Module):
    """It returns and fills caches of this rank's own features."""

    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(4, width), nn.Linear(width, 4)

    def forward(self, x, past=None, filled=None, **_):
        hidden = self.up(x) + (0 if past is None else past)
        if filled is not None:
            filled += hidden.detach()
        return self.down(hidden), hidden


def any_spelling(sizes):
    torch.manual_seed(0)
    whole, odd, x = Recurrent(8 if sizes else 10), dist.get_rank() == 1, torch.ones(3, 4)
    sharded = ar.parallelize(copy.deepcopy(whole), plan={"up": "colwise", "down": "rowwise"})
    mask, hidden, large = torch.zeros(3, 3), torch.zeros(3, 3), torch.ones(300, 300)
    mask[0, 1 + odd], hidden[0, 1 + odd] = -math.inf, torch.finfo(torch.float32).min
    large[5, 7] += 0.01 * odd
    for extra in [
        *(kind(x + odd) for kind in (Batch, Holder, torch.Tensor.numpy)),
        *(
            Batch(odd),
            types.SimpleNamespace(step=int(odd)),
            0.5 + odd,
            "ab"[odd],
            x if odd else None,
        ),
        *(mask, hidden, large),
    ]:
        for name in ("extra", "cache_position", "past_values"):
            with pytest.raises(ValueError, match="rank 1 got other inputs than rank 0"):
                sharded(x, **{name: extra})
    sharded(x, extra=Holder(x))
    results = []
    for model in (whole, sharded):
        past = model(x)[1]
        filled = torch.zeros_like(past)
        results.append([model(x, past, filled)[0] for _ in range(2)])
    assert_close(*results)


def test_different_inputs_are_noticed_however_they_are_given(both):
    both(any_spelling)


class Dropping(nn.Module):
    def __init__(self, drops):
        super().__init__()
        self.up, self.down, self.drops = nn.Linear(4, 8), nn.Linear(8, 4), drops

    def forward(self, x, extra=None):
        x = nn.functional.dropout(x, 0.5) if self.drops else x
        return self.down(self.up(x))


def compiled_checks(backend):
    x, odd = torch.ones(3, 4), dist.get_rank() == 1
    for drops in (True, False):
        torch.compiler.reset()
        model = ar.parallelize(Dropping(drops), plan={"up": "colwise", "down": "rowwise"})
        model.compile(fullgraph=True, backend=backend)
        torch.manual_seed(0)
        assert len(set(map(str, rows_of_all_ranks(model(x))))) == 1
        torch.manual_seed(dist.get_rank())
        with pytest.raises(RuntimeError, match="seeded differently") if drops else nullcontext():
            model(x)
    mask = torch.zeros(3, 3)
    mask[0, 1 + odd] = -math.inf
    for extra in (Batch(x + odd), mask, 0.5 + odd) if backend != "inductor" else ():
        with pytest.raises(RuntimeError, match="inputs differ"):
            model(x, extra)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_notices_other_seeds_and_inputs(on, backend):
    on("shm", 2, compiled_checks, backend)
