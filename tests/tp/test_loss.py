"""The sharded loss against torch's cross-entropy of the whole logits."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import all_reduce_hbm as ar
from all_reduce_hbm.tp import scores
from families import full
from support import device, taking

slow = pytest.mark.slow


def small_chunks(tokens=4):
    return mock.patch.multiple(scores, TILE_BYTES=0, CHUNK_UNIT=tokens)


def problem(words, shape=(2, 7), bias=True, dtype=torch.float32):
    """The whole head, the sharded one, hidden states, and labels of which some are ignored."""
    torch.manual_seed(words)
    whole = nn.Linear(16, words, bias, dtype=dtype)
    head = ar.ColumnParallelLinear.from_linear(whole, gather_output=True).to(device())
    labels = torch.randint(words, shape).masked_fill(torch.rand(shape) < 0.3, -100)
    return whole, head, 4 * torch.randn(*shape, 16, dtype=dtype), labels


def plain(hidden, head, labels, scale=1.0, softcap=None, **options):
    logits = head(hidden).to(torch.promote_types(hidden.dtype, torch.float32)) * scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if loss.ndim else loss


def outcome(function, hidden, head, labels, **options):
    """The loss and all gradients, when each token's loss has another weight."""
    head.zero_grad()
    hidden = hidden.detach().to(head.weight.device).requires_grad_()
    loss = function(hidden, head, labels.to(hidden.device), **options)
    weights = torch.linspace(0.5, 2, loss.numel()).view(loss.shape)
    (loss * weights.to(loss.device)).sum().backward()
    grads = [full(p.grad) for p in head.parameters() if p.requires_grad]
    return [x.detach().cpu() for x in (loss, hidden.grad, *grads)]


def matches(route, sizes):
    extras = [{}, {"label_smoothing": 0.2, "scale": 0.7}, {"softcap": 1.5, "scale": 2.0}]
    for words, reduction, options in itertools.product(sizes, ["mean", "sum", "none"], extras):
        whole, head, hidden, labels = problem(words, bias=reduction != "sum")
        expected = outcome(plain, hidden, whole, labels, reduction=reduction, **options)
        with small_chunks():
            found = outcome(
                ar.linear_cross_entropy, hidden, head, labels, reduction=reduction, **options
            )
        assert_close(found, expected, atol=2e-5, rtol=1e-4)
    whole, head, hidden, labels = problem(128 * dist.get_world_size(), (128,))
    expected = outcome(plain, hidden, whole, labels)
    before = ar.stats()[route]
    assert_close(outcome(ar.linear_cross_entropy, hidden, head, labels), expected)
    assert ar.stats()[route] > before


@pytest.mark.parametrize(
    ("route", "size"),
    [
        ("shm", 4),
        *(pytest.param(*each, marks=slow) for each in [("shm", 2), ("dist", 2), ("staged", 4)]),
        pytest.param("nki", 4, marks=[slow, pytest.mark.neuron]),
    ],
)
def test_losses_and_gradients_are_those_of_the_whole_logits(on, route, size):
    """Four ranks hold 9 words whole, and 101 in unequal shards."""
    on(route, size, matches, route, [9, 101, 104])


def compare(change, tolerance=1e-5, dtype=torch.float32, **options):
    whole, head, hidden, labels = problem(101, dtype=dtype)
    labels = change(whole, head, labels)
    expected = outcome(plain, hidden, whole, labels, **options)
    with small_chunks(), taking("shm"):
        found = outcome(ar.linear_cross_entropy, hidden, head, labels, **options)
    assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def all_ignored():
    for reduction in ("mean", "sum", "none"):
        compare(lambda whole, head, labels: torch.full_like(labels, -100), reduction=reduction)


def a_word_is_ignored():
    compare(lambda whole, head, labels: labels.clamp(min=3), ignore_index=3)


def frozen():
    def freeze(whole, head, labels):
        for layer in (whole, head):
            layer.requires_grad_(False)
        return labels

    compare(freeze)


def a_ranks_words_are_ruled_out():
    def rule_out(whole, head, labels):
        for layer in (whole, head):
            layer.bias.data[:60] = -torch.inf
        return labels.clamp(min=60)

    compare(rule_out)


def other_dtypes():
    for dtype, tolerance in [(torch.float64, 1e-12), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]:
        compare(lambda whole, head, labels: labels, tolerance, dtype)


def autocast():
    whole, head, hidden, labels = problem(101)
    under = torch.autocast("cpu", torch.bfloat16)
    expected = outcome(under(plain), hidden, whole, labels)
    with small_chunks():
        found = outcome(under(ar.linear_cross_entropy), hidden, head, labels)
    assert_close(found, expected, atol=3e-2, rtol=3e-2)


def two_backwards():
    def twice(function):
        def call(*args):
            loss = function(*args)
            (3 * loss).backward(retain_graph=True)
            return loss

        return call

    whole, head, hidden, labels = problem(101)
    found = outcome(twice(ar.linear_cross_entropy), hidden, head, labels)
    assert_close(found, outcome(twice(plain), hidden, whole, labels))


def compiled():
    whole, head, hidden, labels = problem(104)
    function = torch.compile(ar.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    with small_chunks(8):
        assert_close(outcome(function, hidden, head, labels), outcome(plain, hidden, whole, labels))


@pytest.mark.parametrize(
    "case",
    [
        *(all_ignored, a_word_is_ignored, frozen, a_ranks_words_are_ruled_out, other_dtypes),
        *(autocast, two_backwards, pytest.param(compiled, marks=slow)),
    ],
)
def test_an_unusual_call_gives_torchs_result(on, case):
    on("shm", 4, case)


def extras():
    whole, head, hidden, labels = problem(101)
    with torch.no_grad():
        for layer in (whole, head):  # Words 5 and 95 tie, on different ranks, and often lead.
            layer.weight[[5, 95]], layer.bias[[5, 95]] = 0.0, 5.0
    labels[0, :4], labels[1] = torch.tensor([5, 95, 5, 95]), whole(hidden)[1].argmax(-1)
    shaping, counted = scores.Shaping(0.5).capped(3.0), labels != -100
    logits = 3 * (whole(hidden) * 0.5 / 3).tanh()
    log_probs = logits.log_softmax(-1)
    expected = scores.Scores(
        -log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * counted,
        -(log_probs.exp() * log_probs).sum(-1) * counted,
        (2 * log_probs).logsumexp(-1) * counted,
        logits.mean(-1) * counted,
        logits.argmax(-1) == labels,
    )
    request = scores.Request(shaping, extras=scores.Scores._fields[1:])
    with small_chunks():
        found = scores.score(scores.Operands.of(head, hidden), labels, request)
        for each in (found, expected):
            (each.loss.square() - each.entropy.square()).sum().backward()
    assert_close(found, expected)
    assert_close(full(head.weight.grad), whole.weight.grad, atol=1e-4, rtol=1e-4)


def test_entropy_and_accuracy_are_those_of_the_whole_logits(on):
    on("shm", 4, extras)


class Largest(TorchDispatchMode):
    """Notes the most elements that any operator has returned in memory."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_meta]
        self.elements = max([self.elements, *sizes])
        return result


def largest_tensor(reduction):
    _, head, hidden, labels = problem(4000, (2, 500))
    with small_chunks(32), Largest() as largest:
        loss = ar.linear_cross_entropy(hidden.requires_grad_(), head, labels, reduction=reduction)
        loss.sum().backward()
    return largest.elements


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_tensor_is_larger_than_the_weight(on, reduction):
    assert max(on("shm", 4, largest_tensor, reduction)) <= 4000 * 16


def refuses():
    whole, head, hidden, labels = problem(101)
    hooked = copy.deepcopy(head)
    hooked.register_forward_hook(lambda *_: None)
    for error, message, changes in [
        (TypeError, "not this Linear", {"head": whole}),
        (ValueError, "head has hooks", {"head": hooked}),
        (ValueError, r"integers of shape \[2, 7\]", {"labels": labels[:, 1:]}),
        (ValueError, "integers", {"labels": labels.float()}),
        (IndexError, "outside the vocabulary of 101", {"labels": labels.clamp(min=101)}),
        (IndexError, "outside the vocabulary", {"labels": labels.clamp(max=-1)}),
        (ValueError, "reduction must be", {"reduction": "max"}),
        (ValueError, "label_smoothing must be", {"label_smoothing": 2}),
        (ValueError, "softcap must be", {"softcap": 0}),
        (ValueError, "other inputs", {"labels": labels.clamp(min=dist.get_rank())}),
        (ValueError, "other inputs", {"hidden": hidden + dist.get_rank()}),
    ]:
        with pytest.raises(error, match=message):
            ar.linear_cross_entropy(**{"hidden": hidden, "head": head, "labels": labels} | changes)
    loss = ar.linear_cross_entropy(hidden.requires_grad_(), head, labels)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)


def test_a_call_that_cannot_be_right_is_refused(on):
    on("shm", 4, refuses)


def weighs_differently():
    _, head, hidden, labels = problem(101)
    losses = ar.linear_cross_entropy(hidden.requires_grad_(), head, labels, reduction="none")
    with pytest.raises((ValueError, RuntimeError), match="gradient"):
        (losses * (1 + dist.get_rank())).sum().backward()


def test_ranks_that_weigh_the_losses_differently_get_an_error(on):
    on("shm", 4, weighs_differently)


def has_a_bad_label_on_the_device():
    _, head, hidden, labels = problem(101)
    labels[0, 0] = 101
    return ar.linear_cross_entropy(hidden.to(device()), head, labels.to(device())).isnan().item()


@slow
@pytest.mark.neuron
def test_on_an_accelerator_a_label_outside_the_vocabulary_gives_nan(on):
    assert all(on("nki", 4, has_a_bad_label_on_the_device))
