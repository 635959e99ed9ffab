"""`ar.init_process_group()` under each launcher."""

import json
import os
import re
import sys

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from ranks import Ranks, my_rank, unlaunched
from support import MPIRUN, TORCHRUN, command, taking

BACKEND = "shm" if torch.__version__ >= "2.14" else "gloo"
PLACE = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
PROGRAM = f"""
import json, os, torch, torch.distributed as dist, all_reduce_hbm as ar
for _ in range(2):
    ar.init_process_group()
    rank, size = dist.get_rank(), dist.get_world_size()
    ends = dist.new_group(sorted({{0, size - 1}}))
    x = torch.tensor(10.0**rank)
    total = ar.all_reduce(x).item()
    if rank in (0, size - 1):
        dist.all_reduce(x, group=ends)
    backend = dist.get_backend()
    dist.destroy_process_group()
routes = [route for route, count in ar.stats().items() if count]
place = [int(os.environ[name]) for name in {PLACE}]
os.write(1, (json.dumps([place, backend, routes, total, x.item()]) + "\\n").encode())
"""


def launched(*launcher, **options):
    done = command(*launcher, sys.executable, "-c", PROGRAM, deadline=90, **options)
    reports = re.findall(r"\[\[.*\]", done.stdout)  # torch 2.10's gloo prints there too.
    return sorted(map(json.loads, reports))


@pytest.mark.parametrize(
    "launcher",
    [(*TORCHRUN, "--nproc-per-node=3", "--no-python"), (*MPIRUN, "-n", "3")],
    ids=["torchrun", "mpirun"],
)
@pytest.mark.slow
def test_launchers(launcher):
    expected = [[[r, 3, r, 3], BACKEND, ["shm"], 111, own] for r, own in enumerate([101, 10, 101])]
    assert launched(*launcher) == expected


@pytest.mark.slow
def test_no_launcher_is_a_world_of_one():
    assert launched() == [[[0, 1, 0, 1], BACKEND, ["local"], 1, 1]]


def refused(variables, error, message):
    unlaunched()
    os.environ.update(variables)
    sys.modules["rixa"] = None
    with pytest.raises(error, match=message):
        ar.init_process_group()
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"PMIX_RANK": "0"}, ImportError, "pip install rixa"),
        ({"SLURM_STEP_NUM_TASKS": "4"}, RuntimeError, "--mpi=pmix"),
        ({"PMI_SIZE": "2"}, RuntimeError, "no PMIx"),
    ],
)
def test_a_launcher_we_cannot_use_never_gives_worlds_of_one(variables, error, message):
    with Ranks(1, None) as ranks:
        ranks.run(refused, variables, error, message)


def spawned(port):
    """As under torch.multiprocessing.spawn: a child process with none of torchrun's variables."""
    rank = my_rank()
    for name in PLACE:
        del os.environ[name]
    with pytest.raises(RuntimeError, match=r"multiprocessing started .* world_size=1"):
        ar.init_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    ar.init_process_group(rank=rank, world_size=2)
    with taking("shm"):
        total = ar.all_reduce(torch.tensor(10.0**rank)).item()
    dist.destroy_process_group()
    for name in (*PLACE, "MASTER_PORT"):
        del os.environ[name]
    ar.init_process_group(world_size=1)
    return total, dist.get_world_size()


def test_spawned_processes_are_never_worlds_of_one_unless_they_ask():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with Ranks(2, None) as ranks:
        assert ranks.run(spawned, store.port) == [(11, 1)] * 2
