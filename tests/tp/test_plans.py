"""Published plans and the user's own."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import prune
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import (
    EVEN,
    assert_same_gradients,
    assert_same_logits,
    gradients,
    pair,
    tiny,
    tokens,
    whole_gradients,
)
from oracle import data
from support import taking


def matches(family, sizes):
    whole, sharded = pair(family, **sizes)
    with taking("shm"):
        assert_same_logits(sharded, whole)
        assert_same_gradients(sharded, whole)
    assert torch.equal(*(m.generate(tokens(0), max_new_tokens=3) for m in (sharded, whole)))
    held = sum(
        (p.to_local() if isinstance(p, DTensor) else p).numel() for p in sharded.parameters()
    )
    assert held < (0.65 if sizes else 0.8) * whole.num_parameters()


QUICK = ["gpt2", "mixtral"]
OTHERS = ["phi3", "gemma2", "gemma3_text", "olmo2", "granite", "smollm3", "ministral", "qwen3_moe"]


@pytest.mark.parametrize(
    "family", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_a_family_at_even_and_uneven_sizes(on, family):
    on("shm", 2, matches, family, EVEN)
    on("shm", 4, matches, family, {})


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.attention = nn.Embedding(101, 10), Attention()
        self.mlp, self.head = Gated(), nn.Linear(10, 101)
        self.learned = nn.Sequential(nn.Linear(10, 7), nn.PReLU(), nn.Linear(7, 10))
        self.stock = nn.TransformerEncoderLayer(10, 2, 11, 0, batch_first=True)

    def forward(self, ids):
        return self.head(self.stock(self.learned(self.mlp(self.attention(self.tokens(ids))))))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.qkv = 5, nn.Linear(10, 60)
        self.norm, self.out = nn.LayerNorm(4), nn.Linear(20, 10)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(self.norm(q), k, v)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(10), nn.Linear(10, 26), nn.Linear(13, 10)

    def forward(self, x):
        return x + self.down(F.glu(self.up(self.norm(x))))


PLAN = {
    "tokens": "embedding_rowwise",
    "attention.qkv": "packed_colwise",
    "attention.norm": "replicated_with_grad_allreduce",
    "attention.out": "rowwise",
    "*.up": "packed_colwise",
    "*.down": "rowwise",
    "learned.0": "colwise",
    "learned.2": "rowwise",
    "stock.linear1": "colwise",
    "stock.linear2": "rowwise",
    "head": "colwise_gather_output",
}


def own_plan(route):
    torch.manual_seed(0)
    whole = Own()
    sharded = ar.parallelize(copy.deepcopy(whole), plan=PLAN)
    assert sharded.attention.n_heads == 5
    assert len(sharded.mlp.up.weight.to_local()) == 2 * (7 - dist.get_rank())
    with taking(route):
        for model in (whole, sharded):
            (model(tokens(0)) * data(0, (2, 9, 101))).sum().backward()
    assert_close(whole_gradients(sharded), gradients(whole), atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        before = ar.stats()[route]
        assert_close(sharded.eval()(tokens(1)), whole.eval()(tokens(1)))
    # One for each of six modules, one for the inputs, and a gather before the PReLU.
    assert ar.stats()[route] - before == 8
    gathering = [part.name for part in ar.describe(sharded).parts if part.state != "split"]
    assert gathering == ["head", "learned"]


@pytest.mark.parametrize("route", ["shm", "dist"])
def test_a_plan_for_any_module(on, route):
    on(route, 2, own_plan, route)


PLAN_OF_ATTENTION = {"attention.qkv": "packed_colwise", "attention.out": "rowwise"}


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def bad_plans():
    model = Own()
    model.twin = nn.Linear(13, 10)
    model.twin.weight = model.mlp.down.weight
    model.scaled, model.narrow = Scaled(2, 2), nn.Linear(2, 2)
    model.narrow.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    model.pruned = prune.identity(nn.Linear(2, 2), "weight")
    model.head.forward = model.head.forward
    before = [(type(m), *(p.shape for p in m.parameters())) for m in model.modules()]
    for plan, message in [
        ({"learned.0": "colwise", "learned.2": "diagonal"}, "learned.2: its style 'diagonal'"),
        ({"mlp.upp": "colwise"}, "no module that the plan's 'mlp.upp' matches"),
        ({"mlp": "rowwise"}, "mlp: it is a Gated, not a plain Linear"),
        ({"twin": "embedding_rowwise"}, "twin: it is a Linear, not a plain Embedding"),
        ({"mlp.up.weight": "colwise"}, "it is a parameter, but 'colwise' is a style for modules"),
        ({"scaled": "colwise"}, "scaled: it is a Scaled, not a plain Linear: its own forward"),
        ({"pruned": "colwise"}, "pruned: its weight is computed"),
        ({"narrow": "colwise"}, "narrow: it is a Linear with quantised weights"),
        ({**PLAN_OF_ATTENTION, "attention.norm.weight": "by_head"}, "one value for each head"),
        ({"mlp": "moe_tp_experts"}, "not a 3-D down_proj"),
        ({"mlp.up": "packed_colwise", "mlp.down": "rowwise"}, "mlp.down: it is tied"),
        ({"head": "colwise_gather_output"}, "head: its forward has been replaced"),
    ]:
        with pytest.raises(ValueError, match=message) as refusal:
            ar.parallelize(model, plan=plan)
        assert ("quantised" in str(refusal.value)) == ("narrow" in plan)
    with pytest.raises(TypeError, match="dict of names to styles"):
        ar.parallelize(model, plan="auto")
    assert [(type(m), *(p.shape for p in m.parameters())) for m in model.modules()] == before


def test_a_bad_plan_is_refused_by_name_and_changes_nothing(on):
    on("shm", 2, bad_plans)


def foreign_code():
    whole = tiny("llama")

    class Mixing(type(whole.model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.gate_proj(x).softmax(-1) * self.up_proj(x))

    whole.model.layers[0].mlp.__class__ = Mixing
    assert_same_gradients(ar.parallelize(copy.deepcopy(whole)), whole)


def test_a_published_plan_does_not_vouch_for_other_code(on):
    on("shm", 2, foreign_code)


def sums_once_a_block():
    models = [pair("mistral", **EVEN, num_hidden_layers=count)[1] for count in (1, 2)]
    calls = []
    for sharded in models:
        output = sharded(tokens(0), labels=tokens(0))
        before = ar.stats()["shm"]
        output.loss.backward()
        calls.append(ar.stats()["shm"] - before)
    assert calls[1] - calls[0] == 2


def test_the_backward_sums_once_for_each_block(on):
    on("shm", 2, sums_once_a_block)
