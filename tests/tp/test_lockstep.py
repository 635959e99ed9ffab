"""What must be equal on all ranks: replicated weights, inputs and random numbers."""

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
    loss,
    pair,
    tiny,
    tokens,
    with_lora,
)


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
        sharded.generate(batch, max_new_tokens=2, logits_processor=[lambda _, x: x.roll(+odd)])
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
    maps = [layer for output in outputs for layer in output.attentions]
    masks = [str((head == 0).tolist()) for layer in maps for head in layer.unbind(1)]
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
