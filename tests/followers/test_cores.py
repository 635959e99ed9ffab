"""Which cores the followers get, on machines that are described in a folder."""

import math
import warnings

import pytest

from all_reduce_hbm import errors
from all_reduce_hbm.followers import cores
from all_reduce_hbm.routes.shm import placement


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """describe(nodes, ...) takes, for each node, the hardware threads of each of its cores."""
    monkeypatch.setattr(placement, "CPUS", tmp_path / "cpu")
    monkeypatch.setattr(cores, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(errors, "_warned", set())

    def describe(nodes, allowed=None, files=()):
        texts, every = dict(files), set()
        for node, members in enumerate(nodes):
            for siblings in members:
                every.update(siblings)
                for thread in siblings:
                    listed = ",".join(map(str, siblings))
                    texts[f"cpu/cpu{thread}/topology/thread_siblings_list"] = listed
                    texts[f"cpu/cpu{thread}/node{node}/cpulist"] = ""
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(placement, "cores", lambda: set(allowed or every))

    return describe


TWO_SOCKETS = [[(core, core + 8) for core in range(first, first + 4)] for first in (0, 4)]
ALTERNATING = [[(0,), (2,), (4,)], [(1,), (3,), (5,)]]
NEIGHBOURING_THREADS = [[(0, 1), (2, 3)]]


@pytest.mark.parametrize(
    ("nodes", "allowed", "count", "expected"),
    [
        (TWO_SOCKETS, None, "auto", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        (TWO_SOCKETS, None, 1, [[0, 1, 2, 3]]),
        (TWO_SOCKETS, None, 3, [[0, 1], [2, 3], [4, 5]]),
        (TWO_SOCKETS, None, 4, [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (TWO_SOCKETS, [4, 5, 14], "auto", [[4, 5, 14]]),
        (TWO_SOCKETS, [0, 1, 2, 3, 4], 2, [[0, 1], [2, 3]]),
        (ALTERNATING, None, "auto", [[0, 2, 4], [1, 3, 5]]),
        (NEIGHBOURING_THREADS, None, 2, [[0], [2]]),
        (NEIGHBOURING_THREADS, None, 4, [[0], [1], [2], [3]]),
        ([], [0, 1, 2, 3], 2, [[0, 1], [2, 3]]),  # The machine says nothing.
    ],
)
def test_each_rank_gets_its_own_cores_on_one_node(describe, nodes, allowed, count, expected):
    describe(nodes, allowed)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert cores.shares(count) == [cores.Share(each, len(each)) for each in expected]


def test_more_ranks_than_cores_share_them_with_a_warning(describe):
    describe([[(0,), (1,)]])
    with pytest.warns(RuntimeWarning, match="3 processes share 2 cores"):
        assert [share.cores for share in cores.shares(3)] == [[0], [1], [0]]


V1 = {"cgroup/cpu,cpuacct/cpu.cfs_period_us": 1000, "membership": "3:memory:/a\n2:cpu,cpuacct:/a"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"membership": "0::/", "cgroup/cpu.max": "max 1000"}, math.inf),
        ({"membership": "0::/", "cgroup/cpu.max": "2500 1000"}, 2.5),
        ({"membership": "0::/a/b", "cgroup/a/b/cpu.max": "8 1", "cgroup/a/cpu.max": "3 1"}, 3),
        (V1 | {"cgroup/cpu,cpuacct/cpu.cfs_quota_us": 4000}, 4),
        (V1 | {"cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1}, math.inf),
    ],
)
def test_the_quota_is_the_least_of_the_control_groups(describe, files, expected):
    describe(TWO_SOCKETS, files=files)
    assert cores.quota() == expected


@pytest.mark.parametrize(("quota", "threads"), [(5, [2, 2]), (1, [1]), (64, [4, 4])])
def test_the_threads_stay_within_the_quota(describe, quota, threads):
    describe(TWO_SOCKETS, files={"membership": "0::/", "cgroup/cpu.max": f"{quota} 1"})
    assert [share.threads for share in cores.shares("auto")] == threads
