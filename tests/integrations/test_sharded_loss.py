"""`sharded_loss=True`, in families that do different things to their logits."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import EVEN, gradients, tiny, tokens, whole_gradients, with_lora
from support import device
from trainers import whole_logits

slow = pytest.mark.slow


def compare(whole, change=lambda model: model, **inputs):
    """Returns how often the sharded model built the whole logits."""
    sharded = change(ar.parallelize(copy.deepcopy(whole), sharded_loss=True)).to(device())
    whole, labels = change(whole), tokens(0).masked_fill(tokens(1) < 30, -100)
    inputs = {"input_ids": tokens(0), "labels": labels, "use_cache": False, **inputs}
    moved = {name: x.to(device()) if torch.is_tensor(x) else x for name, x in inputs.items()}
    with whole_logits() as calls:
        found = sharded(**moved)
    expected = whole(**inputs)
    assert_close(found[0].cpu(), expected[0])
    for output in (found, expected):
        output[0].backward()
    ours = {name: x.cpu() for name, x in whole_gradients(sharded).items()}
    assert_close(ours, gradients(whole), atol=2e-5, rtol=1e-3)
    assert (found[1] if isinstance(found, tuple) else found.logits) is None
    return len(calls)


def of_family(family, changes):
    return compare(tiny(family, **changes))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),  # Its head is tied to its embedding.
        pytest.param("llama", EVEN, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("gemma2", {"final_logit_softcapping": 0.8}, marks=slow),
        pytest.param("granite", {"logits_scaling": 3.0, "hidden_size": 72}, marks=slow),
        pytest.param("cohere", {"logit_scale": 0.3, "hidden_size": 72}, marks=slow),
        pytest.param("mixtral", {"output_router_logits": True}, marks=slow),
    ],
)
def test_a_family_gets_its_own_loss_without_whole_logits(on, family, changes):
    assert on("shm", 4, of_family, family, changes) == [0] * 4


@slow
@pytest.mark.parametrize(
    ("route", "size"),
    [("dist", 2), ("staged", 4), pytest.param("nki", 4, marks=pytest.mark.neuron)],
)
def test_it_runs_on_every_route(on, route, size):
    assert on(route, size, of_family, "llama", {}) == [0] * size


def with_other_arguments():
    return [
        compare(tiny("llama"), num_items_in_batch=torch.tensor(40)),
        compare(tiny("llama"), shift_labels=tokens(2)),
        compare(tiny("llama"), return_dict=False),
        compare(tiny("llama"), with_lora),
    ]


def test_the_models_other_arguments_and_adapters_still_hold(on):
    assert on("shm", 4, with_other_arguments) == [[0] * 4] * 4


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def writes_after_deriving(logits, labels):
    flat, doubled = logits.view(-1, 101), 2 * logits
    logits[..., 7] = 1.0
    return F.cross_entropy(flat, labels.view(-1)) + cross_entropy(doubled, labels)


def divides_in_place(logits, labels):
    logits /= 2
    return cross_entropy(logits, labels)


UNUSUAL = [
    lambda logits, labels: cross_entropy(logits, labels) + logits.logsumexp(-1).square().mean(),
    lambda logits, labels: cross_entropy(logits + torch.linspace(0, 1, 101), labels),
    lambda logits, labels: cross_entropy(torch.linspace(1, 2, 101) * logits, labels),
    lambda logits, labels: cross_entropy(logits.tanh().tanh(), labels),
    lambda logits, labels: cross_entropy(logits[..., :50].contiguous(), labels.clamp(max=49)),
    lambda logits, labels: cross_entropy(logits, labels, weight=torch.linspace(1, 2, 101)),
    lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    lambda logits, labels: F.cross_entropy(logits.view(-1, 101), torch.full((18, 101), 1 / 101)),
    lambda logits, labels: F.cross_entropy(logits.view(9, 202), labels[0]),
    writes_after_deriving,
    divides_in_place,
]


def with_loss(function):
    def change(model):
        model.loss_function = lambda logits, labels, **_: function(logits, labels)
        return model

    return change


def does_something_else():
    builds = [compare(tiny("llama"), with_loss(function)) for function in UNUSUAL]
    adapted = compare(tiny("qwen2"), lambda model: with_lora(model, target_modules=["lm_head"]))
    return [*builds, adapted]


def test_a_forward_that_does_anything_else_gets_the_whole_logits_and_the_right_loss(on):
    assert on("shm", 4, does_something_else) == [[1] * (len(UNUSUAL) + 1)] * 4


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x


def hides_the_logits_from_autograd():
    def loss(logits, labels):
        return cross_entropy(logits, labels) + Doubled.apply(logits).mean()

    with pytest.raises(RuntimeError, match="without sharded_loss=True"):
        compare(tiny("llama"), with_loss(loss))


def test_logits_whose_gradient_would_be_lost_raise(on):
    on("shm", 4, hides_the_logits_from_autograd)


def reads_logits():
    whole = tiny("llama")
    expected = whole(tokens(0)).logits
    usual = ar.parallelize(copy.deepcopy(whole))
    chosen = copy.deepcopy(ar.parallelize(whole, sharded_loss=True))
    found = [usual(tokens(0), labels=tokens(0)).logits, chosen(tokens(0)).logits]
    with torch.no_grad():
        found.append(chosen(tokens(0), labels=tokens(0)).logits)
    assert_close(found, [expected] * 3, atol=1e-4, rtol=1e-4)


def test_logits_are_whole_without_the_option_labels_or_gradients(on):
    on("shm", 4, reads_logits)


def has_no_head():
    with pytest.raises(ValueError, match="this LlamaModel is not one"):
        ar.parallelize(tiny("llama").model, sharded_loss=True)


def test_a_model_without_a_head_is_refused(on):
    on("shm", 4, has_no_head)
