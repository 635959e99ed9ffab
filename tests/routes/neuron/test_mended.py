"""What `torch.distributed` corrupts on Trainium, and the package's collectives keep exact."""

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from support import taking


def sums(dtype, value):
    x = torch.tensor([value + rank for rank in range(2)], dtype=dtype)
    expected, ours = x.sum(dtype=dtype), x[dist.get_rank(), None].to("neuron")
    dist.all_reduce(theirs := ours.clone())
    assert theirs.cpu() != expected
    with taking("dist"):
        assert ar.all_reduce(ours).cpu() == expected


def broadcasts(dtype, value):
    x = torch.tensor([value + rank for rank in range(2)], dtype=dtype)
    ours = x[dist.get_rank(), None].to("neuron")
    dist.broadcast(theirs := ours.clone(), 1)
    assert theirs.cpu() != x[1]
    with taking("dist"):
        assert ar.broadcast(ours, 1).cpu() == x[1]


@pytest.mark.parametrize("call", [sums, broadcasts])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.int32, 2**24), (torch.int64, 2**40), (torch.float64, 1e300), (torch.float64, 0.1)],
    ids=str,
)
def test_large_integers_and_fp64_arrive_exact(on, call, dtype, value):
    on("nki", 2, call, dtype, value)


def into_a_view(route, rows):
    wholes = [torch.arange(rows * 4.0).view(rows, 4) * (rank + 1) for rank in range(2)]
    expected = wholes[dist.get_rank()].clone()
    expected[:, 1:3] = sum(wholes)[:, 1:3]
    theirs, ours = (wholes[dist.get_rank()].to("neuron") for _ in range(2))
    dist.all_reduce(theirs[:, 1:3])
    assert not torch.equal(theirs.cpu(), expected)
    with taking(route):
        assert torch.equal(ar.all_reduce(ours[:, 1:3]).cpu(), expected[:, 1:3])
        ar.all_reduce(ours[:, 1:3], out=ours[:, 1:3])
    assert torch.equal(ours.cpu(), expected)


@pytest.mark.parametrize(("route", "rows"), [("nki", 128), ("dist", 3)])
def test_a_strided_view_is_summed_and_its_neighbours_are_left_alone(on, route, rows):
    on("nki", 2, into_a_view, route, rows)
