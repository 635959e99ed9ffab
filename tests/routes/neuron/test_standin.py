"""The stand-in is as strict as the real packages, and has the faults of a real trn2."""

import functools
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ranks import STAND_IN, my_rank


def breaks_each_rule():
    from nki.collectives import ReplicaGroup
    from nkilib.experimental.collectives import fgcc, sb2sb_allgather
    from nkilib.experimental.collectives.collectives import all_reduce_hbm_kernel as kernel
    from torch_neuronx import wrap_nki
    from torch_neuronx.nki_hop import wraps

    before = len(wraps)
    wrapped, world, x = wrap_nki(kernel[2]), ReplicaGroup([[0, 1]]), torch.ones(128, 2).to("neuron")
    for bad in (
        lambda: wrapped(x, world),
        lambda: wrapped[2](x, ReplicaGroup([[my_rank()]])),
        lambda: wrapped[2](x, ReplicaGroup([[0], [1]])),
        lambda: wrapped[2](x[:100], world),
        lambda: wrapped[2](x[None], world),
        lambda: wrapped[2](x.long(), world),
        lambda: wrapped[2](x[:, :1], world),
        lambda: wrapped[2](x.clone().requires_grad_(), world),
        lambda: wrapped[2](x, world, num_ranks=2),
    ):
        with pytest.raises(AssertionError):
            bad()
    for bad in (
        lambda: wrap_nki(sb2sb_allgather.allgather_sb2sb)[2](x, world, 2),
        lambda: wrap_nki(fgcc.allgather_compute_matmul)[2](x, x[:2], 2, 1),
    ):
        with pytest.raises(AssertionError, match=r"whole chips|untried"):
            bad()
    kept = wrap_nki(nki_kernel=kernel, has_side_effect=True, alias_outputs_in_place=False)
    assert (kept[2](input=x, replica_group=world).cpu() == 2).all()
    assert sys.modules["torch_neuronx"].__file__.startswith(str(STAND_IN))
    del wraps[before:]  # Another test counts the package's own.


def test_the_kernels_are_strict(on):
    on("nki", 2, breaks_each_rule)


def breaks_the_backends_rules():
    rank, x = dist.get_rank(), torch.ones(6).to("neuron")
    trio, unaligned = dist.new_group([0, 1, 2]), dist.new_group([1, 2])
    if rank < 3:
        with pytest.raises(RuntimeError, match="not divisible"):
            dist.all_reduce(x, group=trio)
        with pytest.raises(RuntimeError, match="unsupported world size 3"):
            dist.all_to_all_single(x.clone(), x, group=trio)
    if rank in (1, 2):
        with pytest.raises(RuntimeError, match="must be multiples"):
            dist.all_to_all_single(x.clone(), x, group=unaligned)
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    dist.all_to_all_single(x.clone(), x, group=pairs[rank // 2])
    for call, dtype, value, arrives in [
        (functools.partial(dist.broadcast, src=0), torch.int64, 2**40 + 7, 7),
        (functools.partial(dist.broadcast, src=0), torch.int32, 2**24 + 1, 2**24),
        (dist.all_reduce, torch.float64, 1e300, torch.inf),
        (dist.all_reduce, torch.float8_e5m2, 1.5, 4),
    ]:
        call(y := torch.tensor([value], dtype=dtype).to("neuron"))
        assert y.cpu().double().item() == arrives
    work = dist.all_reduce(x, async_op=True)
    assert x.tolist() == [1] * 6
    work.wait()
    assert x.tolist() == [4] * 6


def test_the_stand_ins_backend_is_strict(on):
    on("nki", 4, breaks_the_backends_rules)


def mask():
    return F.dropout(torch.ones(64, device="neuron"), 0.5).tolist()


def draws():
    torch.manual_seed(5)
    cpu, start = torch.get_rng_state(), torch.neuron.get_rng_state()
    first, second = mask(), mask()
    assert first != second
    assert torch.equal(torch.get_rng_state(), cpu)
    assert torch.equal(torch.neuron.get_rng_state(), start)

    torch.rand(1)
    torch.neuron.set_rng_state(start)
    assert torch.equal(torch.get_rng_state(), cpu)
    assert mask() == first
    torch.neuron.set_rng_state(start)
    assert mask() == second

    torch.neuron.reseeds.clear()
    torch.neuron.manual_seed(5)
    assert (mask(), torch.neuron.reseeds) == (first, [5])


def test_the_random_stream_can_be_seeded_but_not_resumed(on):
    on("nki", 2, draws)


def recomputes(device):
    x = torch.ones(64, device=device, requires_grad=True)
    y = checkpoint(F.dropout, x, 0.5, use_reentrant=False)
    y.sum().backward()
    return torch.equal(x.grad.cpu(), y.detach().cpu())


def attends(device):
    """With the identity for values, the output is the attention that dropout left."""
    query = torch.randn(1, 1, 16, 16).to(device)
    value = torch.eye(16)[None, None].to(device).requires_grad_()
    y = F.scaled_dot_product_attention(query, query, value, dropout_p=0.5)
    y.sum().backward()
    return torch.allclose(value.grad.cpu()[..., 0], y.detach().cpu().sum(2))


@pytest.mark.parametrize("gradient_fits_the_mask", [recomputes, attends])
def test_dropout_gives_wrong_gradients_where_it_does_on_the_chip(on, gradient_fits_the_mask):
    assert on("nki", 2, gradient_fits_the_mask, "cpu") == [True] * 2
    assert on("nki", 2, gradient_fits_the_mask, "neuron") == [False] * 2


def computes():
    def on_device(*values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype).to("neuron")

    top, wide = 2**31 - 1, on_device(2**32 + 5, dtype=torch.int64)
    assert on_device(*[2**30] * 10).sum().item() == top
    assert on_device(2**30, 2**30, 2**30).cumsum(0).tolist() == [2**30, top, top]
    assert on_device(2**24, 1).sum(dtype=torch.int32).item() == 2**24
    assert (on_device(2**30, -(2**30), 7) * 3).tolist() == [top, -top - 1, 21]
    assert on_device(top, 2**24).add_(1).tolist() == [top, 2**24 + 1]
    assert (wide.clone().item(), (wide + 1).item(), (wide << 34).item()) == (2**32 + 5, 6, 0)


def test_integers_saturate_and_are_reduced_in_fp32(on):
    on("nki", 2, computes)


def casts():
    x = torch.ones(3, dtype=torch.int32).to("neuron")
    for dtype in (torch.int8, torch.uint8, torch.int16):
        with pytest.raises(RuntimeError, match="NCC_IBCG902"):
            x.to(dtype)
        with pytest.raises(RuntimeError, match="NCC_IBCG902"):
            x.new_empty(3, dtype=dtype).copy_(x)
        assert x.cpu().to(dtype).to("neuron").int().tolist() == [1] * 3


def test_a_narrowing_cast_fails_to_compile(on):
    on("nki", 2, casts)


def autocasts():
    x = torch.ones(2, 2).to("neuron").requires_grad_()
    with torch.autocast("neuron", torch.bfloat16):
        y = F.linear(x, x)
        assert (y.dtype, (x + x).dtype) == (torch.bfloat16, torch.float32)
    y.sum().backward()
    assert x.grad.tolist() == [[4, 4]] * 2


def test_autocast_narrows_products(on):
    on("nki", 2, autocasts)
