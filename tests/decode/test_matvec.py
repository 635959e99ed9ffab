"""The core's decoding kernels on every instruction set, against torch in fp64."""

import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import all_reduce_hbm as ar
from all_reduce_hbm.decode import matvec
from all_reduce_hbm.routes.shm import native
from oracle import FLOATS, assert_same, data
from ranks import Ranks

each_dtype = pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)


@pytest.fixture(params=native.isas())
def core(request):
    return matvec.kernels_for(request.param)


def assert_rounded(actual, exact, dtype):
    """Within one rounding of the exact answer, and the error of sums in fp32."""
    assert actual.dtype == dtype
    assert_close(actual.double(), exact, rtol=torch.finfo(dtype).eps, atol=3e-5, equal_nan=True)


@each_dtype
def test_linear_gives_a_token_the_same_bits_in_any_batch(core, dtype):
    for (rows, width), biased in itertools.product([(1, 1), (7, 33), (50, 96), (29, 300)], [0, 1]):
        x, weight = data(0, (16, 1, width), dtype), data(1, (rows, width), dtype)
        bias = data(2, (rows,), dtype) if biased else None
        whole = core.linear(x, weight, bias)
        exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
        assert_rounded(whole, exact, dtype)
        for tokens in range(1, 16):
            assert_same(core.linear(x[-tokens:], weight, bias), whole[-tokens:])


@each_dtype
def test_linear_takes_wide_rows_that_lie_apart(core, dtype):
    x, weight = data(0, (16, 2069), dtype), data(1, (101, 2200), dtype)[:, 7:2076] / 8
    apart = F.pad(weight, (7, 30), value=torch.nan)[:, 7:2076]
    whole = core.linear(x, apart, None)
    assert_rounded(whole, x.double() @ weight.double().T, dtype)
    for tokens in (1, 5, 9):
        assert_same(core.linear(x[:tokens], weight, None), whole[:tokens])


@each_dtype
def test_linear_takes_a_part_of_a_weight_and_bias(core, dtype):
    x, weight, bias = data(0, (3, 40), dtype), data(1, (9, 40), dtype), data(2, (9,), dtype)
    rows = core.linear(x, (weight.detach, 0, 2, 7), (bias.detach, 0, 2, 7))
    assert_rounded(rows, F.linear(x.double(), weight.double(), bias.double())[:, 2:7], dtype)
    columns = core.linear(some := x[:, 5:38].clone(), (weight.detach, 1, 5, 38), None)
    assert_rounded(columns, some.double() @ weight[:, 5:38].double().T, dtype)
    for span in [(0, 2, 10), (0, 3, 3), (0, -1, 3), (1, 1, 41), (2, 0, 1), (0, 1)]:
        assert core.linear(x, (weight.detach, *span), None) is None
    assert core.linear(x, (weight.tolist, 0, 0, 9), None) is None


@each_dtype
def test_linear_keeps_what_is_not_finite_to_its_token_and_row(core, dtype):
    x, weight = data(0, (5, 37), dtype), data(1, (9, 37), dtype)
    x[4, 36], weight[8, 0] = torch.inf, torch.nan
    assert_rounded(core.linear(x, weight, None), x.double() @ weight.double().T, dtype)


@each_dtype
def test_linear_takes_a_prompt_only_where_torch_is_slow(dtype):
    x, weight = data(0, (3, 13, 40), dtype), data(1, (11, 40), dtype)
    for isa in native.isas():
        y = matvec.kernels_for(isa).linear(x, weight, None)
        if isa == "avx2" and dtype != torch.float32:
            assert_rounded(y, x.double() @ weight.double().T, dtype)
        else:
            assert y is None


def rounded(function, dtype, *arguments):
    """In fp64, and rounded to `dtype`, as each step's result is."""
    wide = (x.double() if torch.is_tensor(x) else x for x in arguments)
    return function(*wide).to(dtype).double()


def norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def assert_near(actual, exact, dtype):
    """A few of the values on the way may have been rounded to the other side."""
    assert actual.dtype == dtype
    eps = torch.finfo(dtype).eps
    assert_close(actual.double(), exact, rtol=2 * eps, atol=8 * eps * exact.abs().max().item())
    assert (actual - exact).norm() < 2 * eps * exact.norm()


@each_dtype
def test_gate(core, dtype):
    x, scale = data(0, (3, 2, 37), dtype), data(1, (37,), dtype)
    gate, up = ((data(i, (45, 37), dtype), data(i + 1, (45,), dtype)) for i in (2, 4))
    normed = rounded(norm, dtype, x, scale, 0.1)
    gates, ups = (rounded(F.linear, dtype, normed, *layer) for layer in (gate, up))
    assert_near(core.gate(x, scale, 0.1, *gate, *up), F.silu(gates) * ups, dtype)

    edges = torch.tensor([0, -0.0, 100, -100, 6e4, -6e4, torch.inf, -torch.inf, torch.nan])
    gates = torch.cat([8 * data(0, (500,)), edges]).to(dtype)
    zeros, ones = gates.new_zeros(509, 37), torch.ones_like(gates)
    silu = core.gate(x[0, 0], scale, 0.1, zeros, gates, zeros, ones)
    assert_rounded(silu, F.silu(gates.double()), dtype)


@each_dtype
def test_project(core, dtype):
    x, scale = data(0, (3, 1, 37), dtype), data(1, (37,), dtype)
    normed = rounded(norm, dtype, x, scale, 0.1)
    for width, angles, normed_heads in itertools.product([2, 64, 86], [1, 3], [0, 2]):
        rows = enumerate([4 * width, 2 * width, 2 * width])
        layers = [(data(i, (n, 37), dtype), data(i + 3, (n,), dtype)) for i, n in rows]
        norms = [(data(i + 6, (width,), dtype), i + 0.5) for i in range(normed_heads)]
        cos, sin = data(8, (2, angles, 1, width), dtype)
        results = core.project(x, width, cos, sin, scale, 0.1, *itertools.chain(*layers, *norms))
        for i, (layer, result) in enumerate(zip(layers, results, strict=True)):
            exact = rounded(F.linear, dtype, normed, *layer).view(3, -1, 1, width)
            exact = rounded(norm, dtype, exact, *norms[i]) if i < normed_heads else exact
            if i < 2:
                low, high = exact.chunk(2, -1)
                exact = exact * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
            assert_near(result, exact, dtype)


@each_dtype
def test_attend(core, dtype):
    for width, positions, shared in [(2, 1, 6), (64, 64, 1), (86, 200, 2), (256, 65, 3)]:
        query = data(0, (3, 6, 1, width), dtype)
        keys, values = data(1, (2, 3, shared, positions, width), dtype)
        visible = data(2, (3, 1, 1, positions), torch.bool)
        visible[1, ..., :130] = False  # Whole blocks, or all that the sequence has.
        for mask, scale in [(None, 0.1), (visible, 0.1), (visible, 1.0)]:
            wide = query.double(), keys.double(), values.double()
            exact = F.scaled_dot_product_attention(*wide, mask, scale=scale, enable_gqa=True)
            assert_rounded(
                core.attend(query, keys, values, mask, scale), exact.view(3, 1, -1), dtype
            )


# Two sums, each over two equal ranks, which no replay knows.
SUMS = [(lambda *_: None, None, lambda y: y.mul_(2))] * 2


@each_dtype
def test_finish(core, dtype):
    x, attended = data(0, (3, 1, 37), dtype), data(1, (3, 1, 70), dtype)
    scale = data(2, (37,), dtype)
    sizes = enumerate([(45, 37), (45, 37), (37, 70), (37, 45)])
    gate, up, out, down = (
        (data(3 + i, size, dtype) / 8, data(7 + i, size[:1], dtype)) for i, size in sizes
    )
    y = x + (2 * core.linear(attended, out[0], None) + out[1])
    y = y + (2 * core.linear(core.gate(y, scale, 0.1, *gate, *up), down[0], None) + down[1])
    assert_same(core.finish(x, attended, scale, 0.1, *gate, *up, *out, *down, *SUMS), y)


def unusual(x):
    """Tensors that no kernel may read in place of `x`."""
    freed = torch.cat([x, x])[len(x) :]
    freed.untyped_storage().resize_(0)
    yield from (None, freed, x.to("meta"), x.to_sparse(), x.double(), x.to(torch.int8), x[:0])
    yield from (torch.stack([x, x], -1)[..., 0], x[..., :-1].clone(), x.flatten()[0])
    yield x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    yield torch._efficientzerotensor(x.shape, dtype=x.dtype)
    if x.is_floating_point():
        yield from (x.half(), x._neg_view(), x.clone().requires_grad_())


def test_a_kernel_declines_whatever_it_cannot_read_as_it_lies(core):
    x, angles, keys = data(0, (2, 1, 16)), data(1, (2, 1, 8)), data(2, (2, 1, 5, 8))
    scale, layer = (data(3, (16,)), 0.1), (data(4, (8, 16)), data(5, (8,)))
    row = data(7, (16, 8)), data(8, (16,))
    for kernel, *arguments in [
        (core.linear, x, *layer),
        (core.gate, x, *scale, *layer, *layer),
        (core.finish, x, angles, *scale, *layer * 2, *row * 2, *SUMS),
        (core.project, x, 8, angles, angles, *scale, *layer * 3, *(data(6, (8,)), 0.1) * 2),
        (core.attend, x.view(2, 2, 1, 8), keys, keys, data(3, (2, 1, 1, 5), torch.bool), 1.0),
    ]:
        assert kernel(*arguments) is not None
        for place, usual in enumerate(arguments):
            optional = usual is layer[1] or usual is row[1] or (kernel, place) == (core.attend, 3)
            for case, odd in enumerate(unusual(usual) if torch.is_tensor(usual) else [None]):
                result = kernel(*arguments[:place], odd, *arguments[place + 1 :])
                assert result is None or (optional and odd is None), (kernel, place, case)


def test_whatever_watches_torch_sees_the_matmul():
    x, weight = data(0, (2, 8)), data(1, (3, 8))
    for watcher in (BaseTorchFunctionMode(), torch.autocast("cpu"), FlopCounterMode(display=False)):
        with watcher:
            assert matvec.kernels().linear(x, weight, None) is None
    with forward_ad.dual_level():
        y = matvec.linear(forward_ad.make_dual(x, 2 * x), weight)
        assert_close(forward_ad.unpack_dual(y).tangent, 2 * x @ weight.T)
    for transformed in (
        torch.vmap(matvec.linear, (0, None)),
        torch.func.functionalize(matvec.linear),
        torch.jit.trace(lambda x, weight: matvec.linear(x, weight), (x + 1, weight)),
    ):
        assert_close(transformed(x, weight), x @ weight.T)
    assert_close(torch.func.jacrev(matvec.linear)(x[0], weight), weight)


def in_a_layer(isa):
    torch.set_num_threads(2)
    assert matvec.kernels() is matvec.kernels_for(isa)
    for (rows, width), tokens in itertools.product([(1, 1), (7, 33), (700, 1000)], [1, 5]):
        layer = ar.ColumnParallelLinear(width, rows, dtype=torch.bfloat16)
        x = data(0, (1, tokens, width), torch.bfloat16)
        weight, bias = (torch.tensor(p.tolist()).double() for p in (layer.weight, layer.bias))
        assert layer(x).requires_grad
        with torch.no_grad():
            assert_close(layer(x._neg_view()), F.linear(-x.double(), weight, bias).bfloat16())
            with mock.patch.object(matvec, "F", None):
                y = layer(x)
        assert_rounded(y, F.linear(x.double(), weight, bias), torch.bfloat16)


@pytest.mark.parametrize("isa", native.isas()[:-1])
def test_a_layer_takes_the_kernel_unless_it_trains(isa):
    with Ranks(1, env={"ALL_REDUCE_HBM_ISA": isa}) as ranks:
        ranks.run(in_a_layer, isa)
