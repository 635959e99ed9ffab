"""The public names and signatures. A release may add optional keywords, and nothing else."""

import inspect
import re
import sys

import all_reduce_hbm as ar
from support import command

SIGNATURES = """
all_reduce(x, ranks=None, lnc=None, *, op='sum', out=None, retile=False)
NkiAllReduce.forward(ctx, x, ranks=None, lnc=None, retile=False)
copy_to_group(x, ranks=None, *, retile=False)
all_gather(x, ranks=None, lnc=None, *, dim=0, retile=False)
gather_from_group(x, ranks=None, *, dim=-1, retile=False)
reduce_scatter(x, ranks=None, lnc=None, *, dim=0, op='sum')
all_to_all(x, ranks=None, lnc=None)
broadcast(x, src, ranks=None)
all_gather_matmul(a, bs, ranks=None, *, gather_dim=0, return_a=True)
matmul_reduce_scatter(a, b, ranks=None, *, scatter_dim=0, op='sum')
all_reduce_rmsnorm(x, residual, weight, ranks=None, *, eps=1e-06)
ColumnParallelLinear(in_features, out_features, bias=True, *, ranks=None, gather_output=False,
    sequence_parallel=False, device=None, dtype=None)
ColumnParallelLinear.from_linear(linear, **options)
RowParallelLinear(in_features, out_features, bias=True, *, ranks=None, sequence_parallel=False,
    retile=False, device=None, dtype=None)
RowParallelLinear.from_linear(linear, **options)
layers.RowParallelLinear.forward(self, input)
parallelize(model, ranks=None, *, retile=True, plan=None, sequence_parallel=False,
    sharded_loss=False)
describe(model)
from_pretrained(name, ranks=None, *, processes=None, auto_class=None, retile=True, plan=None,
    sequence_parallel=False, sharded_loss=False, **options)
linear_cross_entropy(hidden, head, labels, *, ignore_index=-100, reduction='mean',
    label_smoothing=0.0, scale=1.0, softcap=None)
empty(*size, dtype=None, ranks=None, device=None)
full_state_dict(model)
clip_grad_norm_(model, max_norm)
explain(x, ranks=None, *, collective='all_reduce', **options)
accelerate_transformers(*, retile=True)
stats()
init_process_group(backend=None, **kwargs)
"""
ADDED = {
    **dict.fromkeys(["all_gather", "gather_from_group", "reduce_scatter"], "out"),
    **dict.fromkeys(["all_to_all", "broadcast"], "out"),
}
ERRORS = ["PeerLostError", "CollectiveTimeoutError", "MismatchError"]


def test_names_and_signatures():
    pinned = dict(re.findall(r"^([\w.]+)(\(.*\))$", SIGNATURES.replace("\n    ", " "), re.M))
    assert set(ar.__all__) == {name.split(".")[0] for name in pinned} | {"CollectiveError", *ERRORS}
    for name, expected in pinned.items():
        target = ar
        for part in name.split("."):
            target = getattr(target, part)
        bare = [
            p.replace(annotation=p.empty) for p in inspect.signature(target).parameters.values()
        ]
        added = [p for p in bare if p.name == ADDED.get(name)]
        assert all(p.kind == p.KEYWORD_ONLY and p.default is None for p in added), name
        assert str(inspect.Signature([p for p in bare if p not in added])) == expected, name


def test_every_public_function_documents_its_arguments():
    assert not [
        f"{name}: {argument}"
        for name in ar.__all__
        if inspect.isfunction(function := getattr(ar, name))
        for argument in inspect.signature(function).parameters
        if not re.search(rf"\b{argument}[`:]", function.__doc__)
    ]


def test_errors_and_route_names():
    assert issubclass(ar.CollectiveError, RuntimeError)
    assert all(issubclass(getattr(ar, name), ar.CollectiveError) for name in ERRORS)
    assert set(ar.stats()) == {"nki", "shm", "staged", "dist", "local"}


def test_importing_needs_only_torch_and_starts_nothing():
    program = """
import os, sys, torch
def state():
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
before, modules = state(), set(sys.modules)
import all_reduce_hbm
assert state() == before
print(*set(sys.modules) - modules)
"""
    loaded = command(sys.executable, "-c", program).stdout.split()
    assert {name.split(".")[0] for name in loaded} <= {
        "all_reduce_hbm",
        "torch",
        *sys.stdlib_module_names,
    }
    assert not [
        name for name in loaded if re.search(r"_dynamo|\.cli|\.models|\.process_group", name)
    ]
