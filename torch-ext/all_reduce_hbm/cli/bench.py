"""`bench`: checks and times each contender, all in the same processes."""

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..collectives import explain
from ..launch import default_backend, launcher
from . import CONTENDERS, cases, contenders, machine, ranks, report
from .timing import race

CPU_SIZES = [size << 10 for size in (8, 64, 256, 1024, 4096, 16384, 65536)]
DEVICE_SIZES = [*CPU_SIZES, 128 << 20, 256 << 20]


def run(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    if problem := _problem(options):
        print(f"bench: {problem}", file=sys.stderr)
        return 2
    backend = default_backend()
    if launcher() is None:
        with_mpi = backend == "shm" and "openmpi" in (options.contenders or CONTENDERS)
        count = options.ranks or (4 if backend == "neuron" else 2)
        return ranks.start(count, arguments, ranks.find_mpirun() if with_mpi else None)

    # The point is to find where the framework catches up, so the kernel keeps large payloads.
    os.environ.setdefault("ALL_REDUCE_HBM_NKI_MAX_BYTES", str(1 << 40))
    description = machine.summary()
    ranks.pin()
    device = ranks.join()
    referee = dist.new_group(backend="gloo")
    field = _field(options.contenders, device, referee)
    sizes = options.sizes or (CPU_SIZES if device.type == "cpu" else DEVICE_SIZES)
    plan = [(collective, size) for collective in options.collective for size in sizes]
    rows = [
        row
        for collective, size in _with_progress(plan)
        for row in _measure(collective, size, field, options, device, referee)
    ]
    results = {
        "machine": description,
        "ranks": dist.get_world_size(),
        "device": device.type,
        "dtype": options.dtype,
        "rows": rows,
    }
    if dist.get_rank() == 0:
        report.add_verdicts(results)
        print(json.dumps(results, indent=1) if options.json else report.table(results))
        if options.plot:
            from .chart import draw

            draw(results, options.plot)
    dist.barrier(referee)
    dist.destroy_process_group()
    return int(any(row["wrong"] for row in rows))


def _problem(options: argparse.Namespace) -> str | None:
    wanted = options.contenders or ()
    needs = {"matplotlib": options.plot, "deepspeed": "deepspeed" in wanted}
    for package, needed in {**needs, "mpi4py": "openmpi" in wanted}.items():
        if needed and not importlib.util.find_spec(package):
            return f"{package} is not installed; it comes with the bench extra"
    if "openmpi" in wanted and not (ranks.under_mpi() if launcher() else ranks.find_mpirun()):
        return "openmpi needs mpirun; install the bench extra, and let bench start its own ranks"
    if options.plot and not Path(options.plot).parent.is_dir():
        return f"cannot write {options.plot}: its folder does not exist"
    if options.plot and Path(options.plot).suffix not in (".png", ".svg"):
        return f"cannot write {options.plot}: the name must end in .png or .svg"
    return None


def _field(
    wanted: Sequence[str] | None, device: torch.device, referee: dist.ProcessGroup
) -> dict[str, contenders.Contender]:
    on_cpu, size = device.type == "cpu", dist.get_world_size()
    one_host = on_cpu and size > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    makers = {
        "ours": lambda: contenders.ours,
        "backend": on_cpu and (lambda: contenders.through(None, out_of_place=False)),
        "framework": lambda: contenders.through(dist.new_group(backend="gloo") if on_cpu else None),
        "deepspeed": one_host
        and importlib.util.find_spec("deepspeed")
        and (lambda: contenders.deepspeed(referee)),
        "openmpi": on_cpu and ranks.under_mpi() and contenders.open_mpi,
        "copy": on_cpu and (lambda: contenders.local_copy),
    }
    return {
        name: make()
        for name, make in makers.items()
        if callable(make) and name in (wanted or makers)
    }


def _measure(
    collective: str,
    size: int,
    field: dict[str, contenders.Contender],
    options: argparse.Namespace,
    device: torch.device,
    referee: dist.ProcessGroup,
) -> list[dict[str, Any]]:
    """`size` is as nccl-tests counts it: the larger of a rank's input and output."""
    rank, count = dist.get_rank(), dist.get_world_size()
    rows = (1 if device.type == "cpu" else 128) * (
        1 if collective in ("all_reduce", "broadcast") else count
    )
    size = max(1, size // (4 * rows)) * 4 * rows
    runs, wrong, route = {}, {}, ""
    for name, contender in field.items():
        dtype = torch.float32 if name == "openmpi" else getattr(torch, options.dtype)
        shape = rows // (count if collective == "all_gather" else 1), size // rows // dtype.itemsize
        expected = cases.answer(collective, rank, count, shape, dtype)
        x = cases.sample(rank, shape, dtype).to(device)
        if name == "ours":
            route = explain(x, collective=collective).route
        for form, call in zip(contenders.FORMS, contender(collective, x), strict=True):
            if call is not None:
                runs[name, form] = call
                errors = torch.tensor([0 if name == "copy" else (call().cpu() != expected).sum()])
                dist.all_reduce(errors, group=referee)
                wrong[name, form] = int(errors)
    bus = {"all_reduce": 2 * (count - 1) / count, "broadcast": 1}.get(
        collective, (count - 1) / count
    )
    return [
        {
            "collective": collective,
            "form": form,
            "size": size,
            "contender": name,
            "route": route if name == "ours" else None,
            "time_us": timing.median * 1e6,
            "p99_us": timing.p99 * 1e6,
            "algbw_gbs": size / timing.median / 1e9,
            "busbw_gbs": size / timing.median / 1e9 * bus,
            "wrong": wrong[name, form],
        }
        for (name, form), timing in race(runs, options.rounds, referee, device).items()
    ]


def _with_progress(plan: list[tuple[str, int]]) -> Iterable[tuple[str, int]]:
    if dist.get_rank() != 0 or not importlib.util.find_spec("tqdm"):
        return plan
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would run while we measure.
    return tqdm(plan, "bench", leave=False, unit="size", ncols=80)
