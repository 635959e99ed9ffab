"""What is done once for a signature, what is left for each call, and how long bindings last."""

import functools
import gc
import itertools
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import all_reduce_hbm as ar
from all_reduce_hbm import collectives
from all_reduce_hbm.core import binding, registry, rendezvous, replay
from all_reduce_hbm.routes.neuron import route as neuron
from oracle import assert_same, data
from ranks import Ranks, init, my_rank, stand_in
from support import device, taking

PACKAGE = os.path.dirname(ar.__file__)


def depth_in_package():
    frame, depth = sys._getframe(), 0
    while frame := frame.f_back:
        depth += frame.f_code.co_filename.startswith(PACKAGE)
    return depth


def calls_in_package(action):
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def thin():
    depths, mesh = [], init_device_mesh("neuron", (2,), mesh_dim_names=("tp",))
    ar.explain(torch.ones(1).to("neuron"))
    kernels = {lnc: lambda x, groups: depths.append(depth_in_package()) or x for lnc in (1, 2)}
    cases = itertools.product(
        [ar.all_reduce, ar.NkiAllReduce.apply],
        [(128, 1001), (1, 128, 1001)],  # No other test binds these.
        [None, [0, 1], mesh["tp"], dist.group.WORLD],
        [False, True],
    )
    with mock.patch.dict(neuron.wrapped, all_reduce_hbm_kernel=kernels):
        for function, shape, ranks, learns in cases:
            x = torch.empty(shape).to("neuron").requires_grad_(learns)
            assert function(x, ranks).requires_grad == learns
            with taking("nki"):
                calls = calls_in_package(functools.partial(function, x, ranks))
            assert len(calls) <= 11, calls  # The Hub's Neuron variant has no core, and adds one.
    assert len(depths) == 64
    assert max(depths[1::2]) <= 4  # A shape's first call also waits for the compiler.


def test_a_trainium_call_is_12_python_calls_and_4_frames_at_most(on):
    on("nki", 2, thin)


def without_the_peer():
    """Rank 1 does not call. With a kernel that returns at once, rank 0 has nothing to await."""
    x = torch.empty(128, 1002).to("neuron")
    ar.explain(x)
    if my_rank() == 0:
        kernels = {2: lambda x, groups: x}
        with mock.patch.dict(neuron.wrapped, all_reduce_hbm_kernel=kernels), taking("nki"):
            ar.all_reduce(x), ar.NkiAllReduce.apply(x)
    assert "memfd:all_reduce_hbm" not in Path("/proc/self/maps").read_text()


def on_a_device_without_a_fast_route():
    """No such device is at hand, so this binds the call and stops there."""
    from all_reduce_hbm.core.group import members_of
    from all_reduce_hbm.routes.base import Call

    communicator = registry.communicator_of(members_of(None))
    signature = Call("all_reduce"), (4,), torch.float32, "cuda"
    with mock.patch.object(rendezvous.Handshake, "introduce", side_effect=AssertionError):
        assert communicator.bind(*signature)
    assert communicator.choose(*signature).route.name == "dist"


def test_a_device_call_touches_no_segment_and_waits_for_no_peer():
    with Ranks(2, "neuron", setup=stand_in, timeout=10) as ranks:
        ranks.run(without_the_peer)
        ranks.run(on_a_device_without_a_fast_route, only=[0])


def disagree(where):
    x = torch.ones(128, 4).to(where)
    assert (ar.all_reduce(x).cpu() == 2).all()
    with pytest.raises(ar.MismatchError, match=r"(?s)rank 0: all_reduce\(512.*rank 1: .*\(1024"):
        ar.all_reduce(x.repeat(1, 1 + my_rank()))
    with pytest.raises(ar.MismatchError, match="has failed"):
        ar.all_reduce(x)


@pytest.mark.parametrize(
    ("where", "route"), [("neuron", "auto"), ("neuron", "dist"), ("cpu", "dist")]
)
def test_the_check_setting_compares_every_call(where, route):
    settings = {"ALL_REDUCE_HBM_CHECK": 1, "ALL_REDUCE_HBM_ROUTE": route}
    with Ranks(2, "neuron", settings, stand_in) as ranks:
        ranks.run(disagree, where)


def stays_bound(route):
    mesh = init_device_mesh(device().type, (1, 2), mesh_dim_names=("dp", "tp"))
    x, other = torch.ones(128, 3).to(device()), dist.new_group()
    forms = [lambda: mesh["tp"], lambda: [0, 1], lambda: range(2), lambda: mesh.get_group("tp")]
    for ranks in [*(form() for form in forms), other]:
        ar.all_reduce(x, ranks)
    dist.destroy_process_group(other)
    del other, ranks
    gc.collect()
    slower = (collectives, "bind") if route == "shm" else (binding, "checked")
    with mock.patch.object(*slower, None), taking(route):
        for form in forms:
            assert (ar.all_reduce(x, form()).cpu() == 2).all()


@pytest.mark.parametrize("route", ["shm", "dist", "nki"])
def test_a_binding_outlives_sliced_meshes_and_other_groups(on, route):
    on(route, 2, stays_bound, route)


def replayed_whatever_the_way_in():
    xs = [data(peer, (5, 77), kind="exact") for peer in range(2)]
    x = xs[my_rank()]
    for function, given in itertools.product(
        [ar.all_reduce, ar.NkiAllReduce.apply], [x, x.T.contiguous().T, x.clone().requires_grad_()]
    ):
        function(given)
        before = replay.count()
        with taking("shm"):
            y = function(given)
        assert replay.count() == before + 1
        assert y.requires_grad == given.requires_grad
        assert_same(y, xs[0] + xs[1])


def test_strided_and_differentiated_calls_are_replayed_too(on):
    on("shm", 2, replayed_whatever_the_way_in)


def many_signatures():
    group = dist.new_group()
    with mock.patch.object(binding, "CAPACITY", 50), taking("shm"):
        for count in [*range(1, 5000), *range(1, 5000, 7)]:  # More than the core has places for.
            assert ar.all_reduce(torch.ones(count), group).sum() == 2 * count
        assert len(registry.bindings) <= 50
    dist.destroy_process_group(group)
    del group
    assert all(bound.owner() is not None for bound, *_ in registry.bindings.values())


def test_the_caches_are_bounded_and_go_with_their_group(on):
    on("shm", 2, many_signatures)


def beside_groups_for_other_devices():
    """Each list's first process group serves the other device."""
    xs = [data(peer, (3, 2), kind="exact") for peer in range(4)]
    pairs = [[0, 1], [2, 3]]
    for backend in ("gloo", "neuron"):
        for members in [[0, 1, 2, 3]] * (backend == "neuron") + pairs:
            dist.new_group(members, backend=backend)
    for ranks in (None, [0, 1, 2, 3], pairs[my_rank() // 2]):
        for where, route in (("neuron", "dist"), ("cpu", "shm")):
            with taking(route):
                y = ar.all_reduce(xs[my_rank()].to(where), ranks)
            assert_same(y, sum(xs[rank] for rank in ranks or range(4)))
    with pytest.raises(RuntimeError, match="no neuron process group"):
        ar.all_reduce(xs[0].to("neuron"), dist.new_group(backend="gloo"))


def test_ranks_resolve_to_a_process_group_of_the_tensors_device():
    with Ranks(4, "gloo", setup=stand_in) as ranks:
        ranks.run(beside_groups_for_other_devices)


def with_a_stale_mesh():
    x, old = torch.ones(2), DeviceMesh.from_group(dist.new_group([0, 1]), "cpu")
    name = old.get_group().group_name
    assert (ar.all_reduce(x, old) == 2).all()
    dist.destroy_process_group()
    init(name="again")
    alone = dist.new_group([0])
    if my_rank() == 0:
        assert alone.group_name == name
        assert (ar.all_reduce(x, DeviceMesh.from_group(alone, "cpu")) == 1).all()
        with pytest.raises(ValueError, match="has been destroyed"):
            ar.all_reduce(x, old)


def test_a_mesh_of_a_destroyed_world_does_not_pass_for_a_new_group():
    with Ranks(2) as ranks:
        ranks.run(with_a_stale_mesh)


def interrupted_in_the_look_up():
    x, mesh = torch.ones(2), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    ar.all_reduce(x, mesh)
    once = mock.patch.object(DeviceMesh, "__hash__", side_effect=[KeyboardInterrupt, 1, 1, 1])
    with once, taking(), pytest.raises(KeyboardInterrupt):
        ar.all_reduce(x, mesh)


def test_ctrl_c_in_the_replays_look_up_reaches_the_caller(on):
    on("shm", 2, interrupted_in_the_look_up)
