"""ALL_REDUCE_HBM_REPLACE_GLOO, and how a program on the backend ends."""

import json
import os
import shutil
import sys
import warnings
from importlib.metadata import entry_points

import pytest
import torch
import torch.distributed as dist

from oracle import assert_same, data
from ranks import ROOT, Ranks, init, my_rank
from support import TORCHRUN, all_gather_single, command, reduce_scatter_single, taking

VARIABLE = "ALL_REDUCE_HBM_REPLACE_GLOO"
TWO = (*TORCHRUN, "--nproc-per-node=2")


def load_entry_point():
    entry_points(group="torch.backends")["all_reduce_hbm"].load()()


def untouched():
    load_entry_point()
    assert "all_reduce_hbm" not in sys.modules
    os.environ[VARIABLE] = "yes"
    with pytest.raises(ValueError, match="set it to 1 or 0"):
        load_entry_point()


def every_gloo_group():
    xs = [data(peer, (4,), kind="exact") for peer in range(2)]
    for backend in (None, "gloo", "cpu:gloo", "cpu:gloo,cuda:gloo", "shm"):
        group = backend and dist.new_group(backend=backend)
        with taking("shm"):
            dist.all_reduce(y := xs[dist.get_rank()].clone(), group=group)
        assert_same(y, xs[0] + xs[1])
        assert dist.get_backend(group) == (backend or "gloo")
        dist.monitored_barrier(group)


def beside_a_copy(folder):
    sys.path.append(str(folder))
    import second_copy

    group, x = dist.new_group(backend="shm"), torch.ones(1)
    for own, other, members in [(second_copy, None, group), (None, second_copy, None)]:
        with taking("shm", package=own), taking(package=other):
            dist.all_reduce(x, group=members, async_op=True).wait()
    assert x.item() == 4


def test_the_entry_point_replaces_every_gloo_group_and_only_when_asked(tmp_path):
    shutil.copytree(ROOT / "torch-ext" / "all_reduce_hbm", tmp_path / "second_copy")
    with Ranks(1, None) as ranks:
        ranks.run(untouched)
    for debug in (dist.DebugLevel.OFF, dist.DebugLevel.DETAIL):
        with Ranks(2, None, {VARIABLE: 1}, load_entry_point) as ranks:
            ranks.run(start, debug.name)
            ranks.run(every_gloo_group)
            ranks.run(beside_a_copy, tmp_path)


def start(debug):
    dist.set_debug_level(getattr(dist.DebugLevel, debug))
    init()


LEAVES_A_BROADCAST = """
import {first}, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
x = torch.full((3,), 7.0 - dist.get_rank())
if dist.get_rank() == 0:
    dist.broadcast(x, 0, async_op=True)
else:
    time.sleep(1.5)
    dist.broadcast(x, 0)
    print(x.tolist(), sys.modules["all_reduce_hbm"].stats()["shm"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("first", ["torch", "all_reduce_hbm"])
def test_a_rank_finishes_its_calls_before_it_exits(first):
    script = sys.executable, "-c", LEAVES_A_BROADCAST.format(first=first)
    done = command(*TWO, "--no-python", *script, env={VARIABLE: 1}, deadline=120)
    assert "[7.0, 7.0, 7.0] 1" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning"])
def test_unchanged_scripts_match_gloo(library):
    script = ROOT / "tests" / "unchanged" / f"with_{library}.py"
    gloo, ours = (
        json.loads(command(*TWO, script, env={VARIABLE: value}).stdout.splitlines()[-1])
        for value in (None, 1)
    )
    assert gloo["calls"] is None
    assert ours["calls"]["shm"] >= 2 * len(ours["losses"]) == 8
    assert ours["calls"]["dist"] == 0
    torch.testing.assert_close(ours["losses"], gloo["losses"], atol=1e-5, rtol=1e-5)
    assert len(set(ours["losses"])) == 4


@pytest.mark.slow
def test_a_send_that_is_never_received_fails_the_program():
    text = "import torch, torch.distributed as d; d.init_process_group('gloo'); "
    text += "d.get_rank() or d.send(torch.ones(1), 1)"
    script = sys.executable, "-c", text
    done = command(*TWO, "--no-python", *script, env={VARIABLE: 1}, status=1, deadline=120)
    assert "rank 1 never received 1 of this rank's sends" in done.stderr


def set_on_rank_1():
    if my_rank() == 1:
        os.environ[VARIABLE] = "1"
    load_entry_point()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        init()
    with taking():
        dist.all_reduce(x := torch.tensor([1.0 + my_rank()]))
    assert x.item() == 3
    return [str(warning.message) for warning in caught]


def test_the_variable_on_some_ranks_only_is_named_and_gloo_serves():
    with Ranks(2, None) as ranks:
        silent, (warning,) = ranks.run(set_on_rank_1, deadline=60)
    assert not silent
    assert f"{VARIABLE} is not set on rank 0" in warning


def by_its_entry_point():
    assert "all_reduce_hbm" not in sys.modules
    store = dist.FileStore(f"{os.environ['RANKS_FOLDER']}/store", -1)
    dist.init_process_group("shm", store=store, rank=my_rank(), world_size=2)
    with taking("shm"):
        dist.all_reduce(x := torch.tensor([1.0 + my_rank()]))
    return x.item()


def test_torch_finds_the_backend_by_name_without_an_import():
    with Ranks(2, None) as ranks:
        assert ranks.run(by_its_entry_point) == [3, 3]


def shapes_in_detail():
    x = torch.ones(2, 3)
    calls = [
        lambda y, g: dist.all_reduce(y, group=g),
        lambda y, g: dist.all_reduce(y, dist.ReduceOp.PRODUCT, g, async_op=True),
        lambda y, g: dist.broadcast(y, 0, g),
        lambda y, g: dist.all_gather([y + 0, y + 0], y, g),
        lambda y, g: dist.reduce_scatter(y + 0, [y, y], group=g),
        lambda y, g: dist.gather(y, None if my_rank() else [y + 0, y + 0], 0, g),
    ]
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        for index, call in enumerate(calls):
            group = dist.new_group()
            call(x.clone(), group), call(x.clone(), group)
            other = x[None] if index == 0 else x.T
            with pytest.raises(RuntimeError, match="Detected mismatch between collectives"):
                call((other if my_rank() else x).contiguous(), group)
            dist.destroy_process_group(group)
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)


def test_shapes_are_compared_where_gloo_compares_them(on):
    on("backend", 2, shapes_in_detail)


def wrong_shapes():
    x = torch.ones(2, 3)
    for call in (
        lambda: dist.all_gather([x.T.contiguous()] * 2, x),
        lambda: all_gather_single(torch.ones(3, 4), x),
        lambda: reduce_scatter_single(x, torch.ones(6, 2)),
        lambda: dist.reduce_scatter(x, [x.T, x.T]),
        lambda: dist.scatter(x, [x.T, x.T], my_rank()),
    ):
        with pytest.raises(ValueError, match="expected a tensor of shape"):
            call()


def test_a_list_or_output_of_the_wrong_shape_is_refused(on):
    on("backend", 2, wrong_shapes)
