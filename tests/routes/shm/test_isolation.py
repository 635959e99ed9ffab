"""Hostile surroundings: nothing leaks, nothing is shared by mistake, no signal is raised."""

import contextlib
import ctypes
import functools
import gc
import os
import resource
import signal
import socket
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm.routes.shm import native, segment
from oracle import assert_same, data, reduced
from ranks import Ranks, init, my_rank, tiny_slots
from support import private_bytes, taking

CLONE_NEWNS, CLONE_NEWNET, MS_RDONLY, MS_PRIVATE_TREE = 0x20000, 0x40000000, 1, (1 << 18) | 16384
NOBODY = 65534


def correct(route="shm", seed=0, count=1000, ranks=None):
    xs = [data(peer, (count,), seed=seed, kind="exact") for peer in range(dist.get_world_size())]
    with taking(route):
        assert_same(ar.all_reduce(xs[my_rank()], ranks), reduced(xs))


def test_sigkill_leaves_nothing_behind(tmp_path):
    def traces():
        sockets = Path("/proc/net/unix").read_text().count("all_reduce_hbm")
        # conda's torch has an OpenMP runtime that leaves a file of its own when it is killed.
        files = {name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_")}
        return files, Path("/proc/sysvipc/shm").read_text(), sockets

    before = traces()
    with Ranks(2, env={"TMPDIR": tmp_path}) as ranks:
        ranks.run(correct)
        maps = Path(f"/proc/{ranks.processes[0].pid}/maps").read_text().splitlines()
        assert all("/memfd:" in line for line in maps if " rw-s " in line)
        for rank in range(2):
            ranks.signal(rank, signal.SIGKILL)
    assert traces() == before
    assert not list(tmp_path.iterdir())


def own_dev_shm(state):
    libc = ctypes.CDLL(None)
    assert libc.unshare(CLONE_NEWNS) == libc.mount(None, b"/", None, MS_PRIVATE_TREE, None) == 0
    flags = MS_RDONLY * (state == "read-only")
    assert libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", flags, b"size=64m") == 0
    if state == "full":
        Path("/dev/shm/filler").write_bytes(bytes(64 << 20))


@pytest.mark.usefixtures("may_unshare")
@pytest.mark.parametrize("state", ["64 MiB", "full", "read-only"])
@pytest.mark.slow
def test_dev_shm_does_not_matter(state):
    with Ranks(2, setup=functools.partial(own_dev_shm, state)) as ranks:
        ranks.run(correct, "shm", 0, 20 << 20)


def little_address_space():
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    mapping = segment.mmap.mmap

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_AS, (used, resource.RLIM_INFINITY))
        try:
            return mapping(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)

    segment.mmap.mmap = limited


def small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20,) * 2)


def no_pages():
    def full(*_):
        raise OSError(28, "No space left on device")

    os.posix_fallocate = full


def no_core():
    native.core, native._import_error = None, "it was not built"


def other_protocol():
    native.core.PROTOCOL += 1


def other_setting(name, value):
    os.environ[f"ALL_REDUCE_HBM_{name}"] = value


def other_user():
    os.chmod(os.environ["RANKS_FOLDER"], 0o777)
    os.chmod(f"{os.environ['RANKS_FOLDER']}/store", 0o666)
    listen = segment.Mailbox.__init__

    def as_nobody(*args):
        os.seteuid(NOBODY)
        listen(*args)
        os.seteuid(0)

    segment.Mailbox.__init__ = as_nobody


def falls_back(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        correct("dist"), correct("dist")
    assert len(caught) == 1
    assert reason in str(caught[0].message), caught[0].message
    assert reason in ar.explain(torch.ones(1)).reason
    assert "memfd:all_reduce_hbm" not in Path("/proc/self/maps").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "change", "reason"),
    [
        (0, little_address_space, "rank 0: cannot get or attach"),
        (2, little_address_space, "rank 2: cannot get or attach"),
        (0, small_files, "File too large"),
        (1, no_pages, "No space left"),
        (1, no_core, "rank 1: the fast CPU route is missing"),
        (1, other_protocol, "protocol version"),
        (1, functools.partial(other_setting, "ROUTE", "dist"), "differ in ALL_REDUCE_HBM_ROUTE"),
        (0, functools.partial(other_setting, "ISA", "portable"), "differ in ALL_REDUCE_HBM_ISA"),
        (1, other_user, "another user"),
    ],
)
def test_one_ranks_problem_sends_all_to_dist_with_one_warning(rank, change, reason, request):
    if change is other_user:
        request.getfixturevalue("may_unshare")
    with Ranks(3) as ranks:
        ranks.run(change, only=[rank])
        ranks.run(falls_back, reason)


def leave_the_network():
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0  # gloo's connections stay open.


def rename_host():
    socket.gethostname = lambda: f"host{my_rank()}"


@pytest.mark.usefixtures("may_unshare")
def test_attaching_decides_and_hostnames_do_not():
    with Ranks(2) as ranks:
        ranks.run(leave_the_network, only=[1])
        ranks.run(falls_back, "no two ranks can share memory")
    with Ranks(2, setup=rename_host) as ranks:
        ranks.run(correct)


def job(seed):
    for step in range(100):
        correct(seed=seed + step)


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}])
def test_two_jobs_see_only_their_own_data(env):
    with Ranks(2, env=env) as first, Ranks(2, env=env) as second:
        first.start(job, 1000)
        second.start(job, 2000)
        assert first.results() == second.results() == [None, None]


def start_slowly():
    if my_rank() == 1:
        time.sleep(1)
    correct()


def pry(owner, user):
    """Connect to the test's own rank while it sets up, and offer it a segment of ours."""
    end, names = time.monotonic() + 20, []
    while not names and time.monotonic() < end:
        links = []
        for descriptor in Path(f"/proc/{owner}/fd").iterdir():
            with contextlib.suppress(OSError):
                links.append(os.readlink(descriptor))
        rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        names = [r[7] for r in rows if "@all_reduce_hbm" in r[-1] and f"socket:[{r[6]}]" in links]
    os.seteuid(user)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + names[0][1:])
        socket.send_fds(connection, [b"s"], [native.core.sealed_memfd(1)])
        with contextlib.suppress(ConnectionError):
            return socket.recv_fds(connection, 64, 4)[1]
    return []


@pytest.mark.usefixtures("may_unshare")
@pytest.mark.parametrize("user", [0, NOBODY])
@pytest.mark.parametrize("target", [0, 2])
@pytest.mark.slow
def test_an_outsider_gets_no_segment_and_plants_none(target, user):
    with Ranks(3) as ranks, Ranks(1, None) as outsider:
        outsider.run(my_rank)
        outsider.start(pry, ranks.processes[target].pid, user)
        ranks.run(start_slowly)
        assert outsider.results() == [[]]


def churn(backend, count):
    """The engine needs only a group's store, so "fake" groups save waiting for gloo's sockets."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    def usage():
        gc.collect()
        segments = Path("/proc/self/maps").read_text().count("memfd:all_reduce_hbm")
        return len(os.listdir("/proc/self/fd")), segments, private_bytes()

    for index in range(count + 20):
        if index == 20:
            before = usage()
        group = dist.new_group(backend=backend)
        correct(seed=index, ranks=group)
        dist.destroy_process_group(group)
        del group
    after = usage()
    assert after[:2] == before[:2]
    assert after[2] - before[2] < 4 << 20, (before, after)


def join_over_tcp(port):
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=my_rank(), world_size=2)


@pytest.mark.parametrize(("backend", "count"), [("fake", 1000), ("gloo", 50), ("shm", 100)])
@pytest.mark.slow
def test_making_and_destroying_groups_leaks_nothing(backend, count):
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with Ranks(2, None, setup=tiny_slots if count > 100 else None) as ranks:
        ranks.run(join_over_tcp, server.port)
        ranks.run(churn, backend, count)


def again_on_the_same_store(round_number):
    dist.destroy_process_group()
    assert "memfd:all_reduce_hbm" not in Path("/proc/self/maps").read_text()
    time.sleep(0.1 * (my_rank() == round_number % 2))
    init("shm")
    correct(seed=round_number)
    with taking("dist"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.PRODUCT)


def test_stale_store_keys_do_no_harm():
    with Ranks(2, "shm", setup=tiny_slots) as ranks:
        for round_number in range(4):
            ranks.run(again_on_the_same_store, round_number)
