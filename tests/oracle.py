"""Each rank regenerates all ranks' inputs from seeds, and works out the answer by itself."""

import math

import torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]
INTEGERS = [getattr(torch, f"{u}int{bits}") for bits in (8, 16, 32, 64) for u in ("", "u")]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]


def data(rank, shape, dtype=torch.float32, seed=0, kind="normal"):
    """`kind`: normal; exact, whose sums do not depend on their order; or bits, of any pattern."""
    generator = torch.Generator().manual_seed(seed * 1000 + rank)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.4
    if kind == "bits" or not (dtype.is_floating_point or dtype.is_complex):
        count = math.prod(shape) * dtype.itemsize
        raw = torch.randint(256, (count + 16,), generator=generator, dtype=torch.uint8)
        return raw.view(dtype)[: math.prod(shape)].view(shape)
    if dtype.is_complex:
        return torch.view_as_complex(data(rank, (*shape, 2), dtype.to_real(), seed, kind))
    if kind == "exact":
        return torch.randint(-8, 9, shape, generator=generator).to(dtype)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def reduced(xs, op="sum"):
    """In rank order, 16-bit floats in fp32, and rounded once."""
    dtype = xs[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(reduced([torch.view_as_real(x) for x in xs], op))
    flip = -(2**63) if dtype == torch.uint64 and op != "sum" else 0
    if dtype.is_floating_point:
        wide = [x.to(torch.promote_types(dtype, torch.float32)) for x in xs]
    else:
        wide = [x.to(torch.int64) ^ flip for x in xs]
    total = wide[0]
    for x in wide[1:]:
        if op in ("max", "min"):
            total = torch.where(x.isnan() | (x > total if op == "max" else x < total), x, total)
        else:
            total = total + x
    if op == "avg":
        total = total / torch.full_like(total, len(xs))
    return (total ^ flip if flip else total).to(dtype)


def answer(collective, xs, place, op="sum", dim=0, root=0):
    """What the rank at `place` gets when the group's inputs are `xs`."""
    if collective == "all_reduce":
        return reduced(xs, op)
    if collective in ("all_gather", "gather_from_group"):
        return torch.cat([torch.atleast_1d(x) for x in xs], dim)
    if collective == "reduce_scatter":
        return reduced(xs, op).tensor_split(len(xs), dim)[place]
    if collective == "all_to_all":
        return torch.cat([x.tensor_split(len(xs))[place] for x in xs])
    return xs[root]


def assert_same(actual, expected, context=""):
    """Equal bits, but that any NaN may stand for another."""
    actual = actual.cpu()
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (actual.shape, context)
    if torch.equal(bits(actual), bits(expected)):
        return
    if actual.dtype in FLOATS:
        actual, expected = (x.masked_fill(x.isnan(), torch.nan) for x in (actual, expected))
    wrong = bits(actual) != bits(expected)
    assert not wrong.any(), f"{int(wrong.sum())} wrong bytes {context}\n{actual}\n{expected}"


def bits(x):
    x = x.detach().resolve_conj().resolve_neg().contiguous()
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)
