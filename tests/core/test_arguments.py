"""Bad input raises before anything is sent, and names the cause."""

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

import all_reduce_hbm as ar
from ranks import Ranks
from support import taking

x, wide, matrix = torch.ones(6, 2), torch.ones(14), torch.ones(2, 3)
leaf = torch.ones(6, 2, requires_grad=True)


def dual():
    with forward_ad.dual_level():
        ar.all_reduce(forward_ad.make_dual(x.clone(), x))


def freed(offset):
    y = torch.ones(12, 2)[offset : offset + 6]
    y.untyped_storage().resize_(0)
    return y


def distributed_tensor():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    ar.all_reduce(DTensor.from_local(x, DeviceMesh.from_group(dist.group.WORLD, "cpu")))


CASES = {
    "a list": (TypeError, "must be a torch.Tensor, not list", lambda: ar.all_reduce([1.0])),
    "sparse": (TypeError, "sparse", lambda: ar.all_reduce(x.to_sparse())),
    "sparse csr": (TypeError, "sparse", lambda: ar.all_gather(x.to_sparse_csr())),
    "nested": (TypeError, "nested", lambda: ar.all_reduce(torch.nested.nested_tensor([x, x]))),
    "DTensor": (TypeError, "DTensor.*to_local", distributed_tensor),
    "freed": (TypeError, "no memory", lambda: ar.all_reduce(freed(0))),
    "freed view": (TypeError, "no memory", lambda: ar.all_reduce(freed(6))),
    "freed out": (ValueError, "no memory", lambda: ar.all_reduce(x, out=freed(6))),
    "functionalized": (
        TypeError,
        "no memory",
        lambda: torch.func.functionalize(lambda y: ar.all_reduce(y[6:]))(torch.ones(12, 2)),
    ),
    "outsider": (ValueError, r"rank 0 is not in ranks \[1, 2\]", lambda: ar.all_reduce(x, [1, 2])),
    "non-member": (ValueError, "not in this process group", lambda: ar.all_reduce(x, -100)),
    "duplicate": (ValueError, "duplicates.*rank 1", lambda: ar.all_reduce(x, [0, 1, 1])),
    "overlap": (ValueError, "duplicates.*rank 1", lambda: ar.all_reduce(x, [[0, 1], [1, 2]])),
    "too high": (ValueError, "rank 3 out of range.*3 ranks", lambda: ar.all_reduce(x, [0, 3])),
    "negative": (ValueError, "rank -1 out of range", lambda: ar.all_reduce(x, [0, -1])),
    "no ranks": (ValueError, "empty", lambda: ar.all_reduce(x, [])),
    "float rank": (TypeError, "integers", lambda: ar.all_reduce(x, [0.0, 1.0, 2.0])),
    "a count": (TypeError, "not int", lambda: ar.all_reduce(x, 3)),
    "lnc": (ValueError, "lnc must be 1, 2 or None", lambda: ar.all_reduce(x, lnc=4)),
    "bool lnc": (ValueError, "lnc must be", lambda: ar.all_reduce(x, lnc=True)),
    "op": (ValueError, "op must be.*'prod'", lambda: ar.all_reduce(x, op="prod")),
    "ReduceOp": (ValueError, "op must be", lambda: ar.all_reduce(x, op=dist.ReduceOp.SUM)),
    "avg of ints": (ValueError, "'avg'.*int32", lambda: ar.all_reduce(x.int(), op="avg")),
    "max of complex": (ValueError, "complex64", lambda: ar.all_reduce(x.cfloat(), op="max")),
    "float8 sum": (ValueError, "float8", lambda: ar.all_reduce(x.to(torch.float8_e5m2))),
    "out type": (TypeError, "out must be", lambda: ar.all_reduce(x, out=[])),
    "out shape": (ValueError, "out has shape", lambda: ar.all_reduce(x, out=torch.ones(12))),
    "out dtype": (ValueError, "out has dtype", lambda: ar.all_reduce(x, out=x.int())),
    "out device": (ValueError, "out has device", lambda: ar.all_reduce(x, out=x.to("meta"))),
    "out shifted": (
        ValueError,
        "partly overlaps",
        lambda: ar.all_reduce(wide[:12].view(6, 2), out=wide[2:].view(6, 2)),
    ),
    "out transposed": (ValueError, "overlaps", lambda: ar.all_reduce(x[:2], out=x[:2].T)),
    "out expanded": (ValueError, "expanded", lambda: ar.all_reduce(x, out=wide[:2].expand(6, 2))),
    "out leaf": (ValueError, "leaf", lambda: ar.all_reduce(leaf, out=leaf)),
    "max with grad": (RuntimeError, "no gradient rule", lambda: ar.all_reduce(leaf, op="max")),
    "min with grad": (RuntimeError, "no gradient rule", lambda: ar.reduce_scatter(leaf, op="min")),
    "broadcast with grad": (RuntimeError, "no gradient rule", lambda: ar.broadcast(leaf, 0)),
    "batched gradients": (
        TypeError,
        "use torch.vmap",
        lambda: torch.autograd.grad(ar.copy_to_group(leaf), leaf, x[None], is_grads_batched=True),
    ),
    "forward AD": (NotImplementedError, "forward-mode", dual),
    "dim": (ValueError, r"dim=2.*\[6, 2\]", lambda: ar.all_gather(x, dim=2)),
    "negative dim": (ValueError, "dim=-3", lambda: ar.reduce_scatter(x, dim=-3)),
    "indivisible": (ValueError, "3 does not divide 2", lambda: ar.reduce_scatter(x, dim=1)),
    "uneven": (ValueError, "3 does not divide 14", lambda: ar.all_to_all(wide)),
    "0-dim": (ValueError, r"shape \[\]", lambda: ar.reduce_scatter(x[0, 0])),
    "src": (ValueError, r"src=2.*\[0, 1\]", lambda: ar.broadcast(x, 2, [0, 1])),
    "explain what": (ValueError, "'scan'", lambda: ar.explain(x, collective="scan")),
    "explain how": (TypeError, "no option 'dim'", lambda: ar.explain(x, dim=0)),
    "bs": (TypeError, "list of matrices", lambda: ar.all_gather_matmul(x, matrix)),
    "contraction": (
        ValueError,
        "6 columns.*2 rows",
        lambda: ar.all_gather_matmul(x, [matrix], gather_dim=1),
    ),
    "factor dtype": (ValueError, "float64", lambda: ar.matmul_reduce_scatter(x, matrix.double())),
    "scatter_dim": (
        ValueError,
        "3 does not divide 2",
        lambda: ar.matmul_reduce_scatter(x, x[:2], scatter_dim=1),
    ),
    "fused op": (ValueError, "'max'", lambda: ar.matmul_reduce_scatter(x, matrix, op="max")),
    "weight": (ValueError, r"weight must be \[2\]", lambda: ar.all_reduce_rmsnorm(x, None, wide)),
    "residual": (ValueError, "residual has shape", lambda: ar.all_reduce_rmsnorm(x, wide, x[0])),
}


def refused(name):
    """Only rank 0 makes the bad call, after good ones like it. So nothing may have been sent."""
    error, message, call = CASES[name]
    for options in ({}, {"lnc": 1}, {"out": x.clone()}, {"ranks": [0, 1, 2]}, {"op": "max"}):
        ar.all_reduce(x, **options)
    if dist.get_rank() == 0:
        with taking(), pytest.raises(error, match=message):
            call()
    with taking("shm"):
        assert (ar.all_reduce(x) == 3).all()
    assert (x == 1).all()
    assert (wide == 1).all()


@pytest.mark.parametrize("name", CASES)
def test_bad_input_is_refused_and_the_group_goes_on(on, name):
    on("shm", 3, refused, name)


def test_no_process_group():
    with pytest.raises(RuntimeError, match=r"no process group.*init_process_group"):
        ar.all_reduce(x)


def destroyed_group():
    group = dist.new_group()
    ar.all_reduce(x, group)
    dist.destroy_process_group(group)
    with pytest.raises(ValueError, match="destroyed"):
        ar.all_reduce(x, group)


def test_a_destroyed_group_is_refused(on):
    on("shm", 2, destroyed_group)


def bad_setting(name):
    with pytest.raises(ValueError, match=name):
        ar.all_reduce(x)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ROUTE", "fast"),
        ("TIMEOUT", "1m"),
        ("TIMEOUT", "nan"),
        ("ISA", "sse"),
        ("NKI_MAX_BYTES", "-1"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with Ranks(1, env={f"ALL_REDUCE_HBM_{name}": value}) as ranks:
        ranks.run(bad_setting, f"ALL_REDUCE_HBM_{name} is '{value}'")
