import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import all_reduce_hbm as ar
from families import gradients, whole_gradients
from oracle import data
from support import taking


def mlp_matches(sequence_parallel, features):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(8, features), nn.Tanh(), nn.Linear(features, 8))
    sharded = nn.Sequential(
        ar.ColumnParallelLinear.from_linear(whole[0], sequence_parallel=sequence_parallel),
        nn.Tanh(),
        ar.RowParallelLinear.from_linear(whole[2], sequence_parallel=sequence_parallel),
    )

    def own(x):
        return x.chunk(size, 1)[rank] if sequence_parallel else x

    x = data(0, (2, 6, 8)).requires_grad_()
    ours = own(x).detach().requires_grad_()
    whole(x).square().sum().backward()
    for run in (sharded, torch.compile(sharded, fullgraph=True, backend="aot_eager")):
        sharded.zero_grad()
        ours.grad = None
        with taking("shm"):
            y = run(ours)
            y.square().sum().backward()
        assert_close(y, own(whole(x)))
        assert_close(ours.grad, own(x.grad))
        assert_close(whole_gradients(sharded), gradients(whole))
    assert_close(
        ar.clip_grad_norm_(sharded, 1.0), nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
    )
    assert_close(ar.full_state_dict(sharded), whole.state_dict())


@pytest.mark.parametrize("features", [pytest.param(12, marks=pytest.mark.slow), 13])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_column_and_row_pair_is_the_whole_mlp(on, sequence_parallel, features):
    on("shm", 3, mlp_matches, sequence_parallel, features)


def constructed():
    torch.manual_seed(0)
    whole = nn.Linear(5, 7, dtype=torch.float64)
    torch.manual_seed(0)
    column = ar.ColumnParallelLinear(5, 7, gather_output=True, dtype=torch.float64)
    x = data(0, (2, 5), torch.float64)
    with taking("shm"):
        assert_close(column(x), whole(x))

    torch.manual_seed(dist.get_rank())
    row = ar.RowParallelLinear(5, 7, dtype=torch.float64)
    assert not row.bias.any()
    row.load_state_dict(whole.state_dict())
    assert_close(row(x.tensor_split(3, 1)[dist.get_rank()]), whole(x))
    assert ar.RowParallelLinear(6, 7, False, device="meta").weight.to_local().shape == (7, 2)
    assert ar.RowParallelLinear.from_linear(nn.Linear(3, 3, False)).bias is None
    with pytest.raises(TypeError, match="not Conv1d"):
        ar.RowParallelLinear.from_linear(nn.Conv1d(1, 1, 1))


def test_constructors_and_loading_whole_weights(on):
    on("shm", 3, constructed)


def options_of_from_linear():
    rank = dist.get_rank()
    for had, wanted in itertools.product([False, True], repeat=2):
        torch.manual_seed(0)
        linear, x = nn.Linear(5, 7, had), data(0, (2, 5), torch.float64)
        expected = x @ linear.weight.double().T + (linear.bias if had and wanted else 0)
        options = {"bias": wanted, "dtype": torch.float64, "ranks": [0, 1, 2]}
        column = ar.ColumnParallelLinear.from_linear(linear, gather_output=True, **options)
        row = ar.RowParallelLinear.from_linear(linear, retile=True, **options)
        with taking("shm"):
            assert_close(column(x), expected)
            assert_close(row(x.tensor_split(3, 1)[rank]), expected)
        assert row.retile
        for layer in (column, row):
            assert [p.requires_grad for p in layer.parameters()] == [True] * (1 + wanted)
            assert layer.ranks == [0, 1, 2]
            assert type(layer).from_linear(linear, device="meta").weight.is_meta
            for unknown in ("in_features", "gather"):
                with pytest.raises(TypeError, match=unknown):
                    type(layer).from_linear(linear, **{unknown: 1})
        assert linear.weight.shape == (7, 5)


def test_from_linear_follows_every_option_that_it_takes(on):
    on("shm", 3, options_of_from_linear)


def compiled_on_neuron():
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 8)), data(0, (128, 8))
    first, last = ar.ColumnParallelLinear, ar.RowParallelLinear
    sharded = nn.Sequential(first.from_linear(whole[0]), nn.Tanh(), last.from_linear(whole[2]))
    torch.compiler.reset()
    y = torch.compile(sharded.to("neuron"), fullgraph=True, backend="aot_eager")(x.to("neuron"))
    y.sum().backward()
    whole(x).sum().backward()
    assert_close(y.cpu(), whole(x))
    assert_close(sharded[0].weight.grad.full_tensor().cpu(), whole[0].weight.grad)


@pytest.mark.slow
def test_a_pair_compiles_on_the_neuron_stand_in(on):
    on("nki", 2, compiled_on_neuron)


def compiles_a_plain_model():
    assert ar.ColumnParallelLinear  # Its first use hooks every module's registration.
    model, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), torch.ones(3, 2)
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")(x)
    torch.testing.assert_close(model[0].weight.grad, expected)
    sliced = torch.compile(lambda x: model[:1](x), backend="eager", fullgraph=True)
    torch.testing.assert_close(sliced(x), model[0](x))


@pytest.mark.slow
def test_the_hooks_leave_other_models_compilable(on):
    on("shm", 1, compiles_a_plain_model)
