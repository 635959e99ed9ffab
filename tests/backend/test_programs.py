"""Random programs of collectives, messages, futures, callbacks and dropped handles, beside gloo."""

import gc
import random
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from oracle import data
from ranks import Ranks
from support import all_gather_single, reduce_scatter_single, taking

KINDS = (
    *("all_reduce", "max", "product", "broadcast", "all_gather", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_single", "all_to_all", "gather", "scatter", "barrier"),
)
ENDINGS = ("sync", "wait", "later", "poll", "future", "callback", "calling", "boxed", "dropped")
ROWS = (0, 1, 1, 64, 64, 64, 64, 30_000)
MINUTE = timedelta(seconds=60)


def collective(kind, x, root, group, async_op):
    """Returns the handle, and the tensors that it writes. `x` has a block for each rank."""
    size, mine, how = group.size(), group.rank() == root, {"group": group, "async_op": async_op}
    blocks, ys = list(x.chunk(size)), [torch.zeros_like(x) for _ in range(size)]
    y, whole = torch.zeros_like(blocks[0]), torch.cat(ys)
    start, outputs = {
        "all_reduce": (lambda: dist.all_reduce(x, **how), [x]),
        "max": (lambda: dist.all_reduce(x, dist.ReduceOp.MAX, **how), [x]),
        "product": (lambda: dist.all_reduce(x, dist.ReduceOp.PRODUCT, **how), [x]),
        "broadcast": (lambda: dist.broadcast(x, root, **how), [x]),
        "all_gather": (lambda: dist.all_gather(ys, x, **how), ys),
        "all_gather_single": (lambda: all_gather_single(whole, x, **how), [whole]),
        "reduce_scatter": (lambda: dist.reduce_scatter(y, blocks, **how), [y]),
        "reduce_scatter_single": (lambda: reduce_scatter_single(y, x, **how), [y]),
        "all_to_all": (lambda: dist.all_to_all_single(ys[0], x, **how), ys[:1]),
        "gather": (lambda: dist.gather(x, ys if mine else None, root, **how), ys),
        "scatter": (lambda: dist.scatter(y, blocks if mine else None, root, **how), [y]),
        "barrier": (lambda: dist.barrier(**how), []),
    }[kind]
    work = start()
    if "reduce_scatter" in kind:
        x.fill_(99)
    return work, outputs


def program(seed, steps, group, is_gloo):
    """Return all that it computes. The ranks share `choose`, and each has its own `pace`."""
    rank, size = group.rank(), group.size()
    choose, pace = random.Random(seed), random.Random(f"{seed} {rank}")
    results, waits = [], []

    def tensor(rows):
        return data(rank, (size * rows, 2), seed=choose.randrange(1000), kind="exact")

    def calling(x):
        return lambda _: dist.all_reduce(x, group=group, async_op=True).get_future().wait()

    def step():
        kind, ending = choose.choice((*KINDS, "messages", "functional")), choose.choice(ENDINGS)
        rows, root = choose.choice(ROWS), choose.randrange(size)
        if kind == "functional":
            y = funcol.all_reduce(tensor(rows), "sum", group)
            results.append(values := [])
            return waits.append(lambda: values.append(y + 0))
        if kind == "messages":
            return messages(rows)
        work, outputs = collective(kind, tensor(rows), root, group, ending != "sync")
        results.append(outputs)
        if "reduce_scatter" in kind and ending not in ("sync", "wait", "boxed"):
            ending = "later"  # gloo only writes the result in `wait`.
        if ending == "wait":
            work.wait(choose.choice((MINUTE, timedelta())))
        elif ending == "poll":
            # Before 2.16, torch does not pass `is_completed` on to our handle.
            is_over = work.is_completed if torch.__version__ >= "2.16" else work.get_future().done
            while not is_over():
                time.sleep(0.0002)
        elif ending == "later":
            waits.append(work.wait)
        elif ending == "boxed":
            boxed = work.boxed()
            waits.append(lambda: dist.Work.unbox(boxed).wait())
        elif ending in ("future", "callback"):
            future = work.get_future()
            if ending == "callback":
                future = future.then(lambda done: [x + 1 for x in done.value()])
            results.append(values := [])
            waits.append(lambda: values.extend(future.wait()))
        elif ending == "calling":
            results.append(xs := [tensor(64), tensor(64)])
            future = work.get_future().then(calling(xs[0])).then(calling(xs[1]))
            # On gloo the callbacks' calls would race with the next step's.
            future.wait() if is_gloo else waits.append(future.wait)

    def messages(rows):
        shift, tags = choose.randrange(1, size), [choose.randrange(3) for _ in range(3)]
        xs = [tensor(rows + 1) for _ in tags]
        results.append(ys := [torch.zeros_like(x) for x in xs])
        for x, y, tag in zip(xs, ys, tags, strict=True):
            waits.append(dist.isend(x, (rank + shift) % size, group, tag).wait)
            waits.append(dist.irecv(y, (rank - shift) % size, group, tag).wait)

    def settle():
        pace.shuffle(waits)
        while waits:
            waits.pop()()

    for _ in range(steps):
        time.sleep(pace.choice((0, 0, 0, 0.0005, 0.003)))
        step()
        if choose.random() < 0.15:
            gc.collect(0)
            settle()
    settle()
    dist.barrier(group)  # It finishes the calls whose handles were dropped.
    return results


def beside_gloo(seeds, steps, routes):
    gloo, ours = dist.new_group(backend="gloo", timeout=MINUTE), dist.new_group(timeout=MINUTE)
    with taking(*routes):
        for seed in seeds:
            with taking():
                expected = program(seed, steps, gloo, True)
            got = program(seed, steps, ours, False)
            torch.testing.assert_close(
                got, expected, rtol=0, atol=0, msg=f"seed {seed}: {{}}".format
            )
    [dist.destroy_process_group(group) for group in (ours, gloo)]


def test_random_programs_match_gloo(on):
    on("backend", 2, beside_gloo, range(2), 50, ("shm", "dist"))


@pytest.mark.slow
def test_more_random_programs_match_gloo(on):
    on("backend", 3, beside_gloo, range(2, 14), 60, ("shm", "dist"))
    with Ranks(2, "shm", {"ALL_REDUCE_HBM_ROUTE": "dist"}) as ranks:
        ranks.run(beside_gloo, range(14, 17), 60, ("dist",))
