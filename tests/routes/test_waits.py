"""A rank that waits long inside torch.distributed says so, once."""

import contextlib
import io
import re
import time
from unittest import mock

import pytest
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from oracle import answer, assert_same, data
from support import taking


def one_is_late(route, collective):
    """The last rank comes only when the first has spoken. Returns what this rank said."""
    rank, size, said = dist.get_rank(), dist.get_world_size(), io.StringIO()
    store, key = dist.distributed_c10d._get_default_store(), f"spoke in {collective}"
    xs, say = [data(peer, (6, 2), kind="exact") for peer in range(size)], errors.say_long_wait
    getattr(ar, collective)(xs[rank])

    def saying(*arguments):
        say(*arguments)
        if rank == 0:
            store.set(key, "")

    patched = mock.patch.multiple(errors, LONG_WAIT_SECONDS=0.1, say_long_wait=saying)
    if rank == size - 1:
        patched = contextlib.nullcontext()
        store.wait([key])
        time.sleep(0.25)
    with patched, contextlib.redirect_stderr(said), taking(route):
        y = getattr(ar, collective)(xs[rank])
    assert_same(y, answer(collective, xs, rank))
    return said.getvalue()


@pytest.mark.parametrize("collective", ["all_reduce", "reduce_scatter"])
@pytest.mark.parametrize(("route", "late"), [("dist", "ranks 1, 2"), ("staged", "rank 2")])
def test_a_long_wait_names_the_call_and_the_ranks(on, route, late, collective):
    first, _, last = on(route, 3, one_is_late, route, collective)
    call = re.escape(f"{collective}([6, 2], torch.float32) of group [0, 1, 2]")
    assert re.fullmatch(f".*rank 0, in {call}.* 0.1 s for {late}, .* after 120 s.*\n", first)
    assert last == ""
