"""`bench`: checks and times each contender, all in the same processes."""

import argparse
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from ..backend import misfit
from ..collectives import explain
from ..launch import default_backend, launcher
from ..routes.neuron.setup import examine
from . import CONTENDERS, contenders, machine, mpi, ranks, report
from .contenders import Entered, Entrant
from .timing import race

CPU_SIZES = [size << 10 for size in (8, 64, 256, 1024, 4096, 16384, 65536)]
MPIS = ("intelmpi", "openmpi")
DEVICE_SIZES = [*CPU_SIZES, 128 << 20, 256 << 20]


def run(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    if problem := _problem(options):
        print(f"bench: {problem}", file=sys.stderr)
        return 2
    if launcher() is None:
        count = options.ranks or (4 if default_backend() == "neuron" else 2)
        ranks.unbind()
        return ranks.start(count, arguments, options.threads)

    # The point is to find where the framework catches up, so the kernel keeps large payloads.
    os.environ.setdefault("ALL_REDUCE_HBM_NKI_MAX_BYTES", str(1 << 40))
    description = machine.summary()
    ranks.pin()
    if options.threads:
        torch.set_num_threads(options.threads)
    device = ranks.join()
    if device.type == "neuron" and not (found := examine(None)).problem:
        description = f"{found.platform} at LNC {found.lnc}, beside {description}"
    referee = ranks.gloo_group()
    field = _field(options, device, referee)
    sizes = options.sizes or (CPU_SIZES if device.type == "cpu" else DEVICE_SIZES)
    plan = [(collective, size) for collective in options.collective for size in sizes]
    rows = [
        row
        for collective, size in _with_progress(plan)
        for row in _measure(collective, size, field, options, device, referee)
    ]
    measured: report.Measured = {
        "machine": description,
        "ranks": dist.get_world_size(),
        "threads": torch.get_num_threads(),
        "device": device.type,
        "dtype": options.dtype,
        "traffic": options.traffic,
        "rows": rows,
    }
    if dist.get_rank() == 0:
        results = report.judged(measured)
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
    for package, needed in needs.items():
        if needed and not importlib.util.find_spec(package):
            return f"{package} is not installed; it comes with the bench extra"
    if "backend" in wanted and (problem := misfit()):
        return problem
    if "deepspeed" in wanted and not _deepspeed_dtype(options.dtype):
        return "DeepSpeed's kernel needs AVX2, which this CPU lacks"
    count = int(os.environ.get("WORLD_SIZE", options.ranks or 2))
    if "vllm" in wanted and (problem := contenders.vllm_problem(count)):
        return problem
    for name in MPIS:
        if {name, f"{name}-alloc"} & {*wanted} and not mpi.launch_words(name):
            return f"{name} needs mpi4py and that MPI; `make bench` installs them"
    if options.plot and not Path(options.plot).parent.is_dir():
        return f"cannot write {options.plot}: its folder does not exist"
    if options.plot and Path(options.plot).suffix not in (".png", ".svg"):
        return f"cannot write {options.plot}: the name must end in .png or .svg"
    return None


def _deepspeed_dtype(wanted: str) -> str | None:
    """Its 16-bit kernels need AVX-512. With AVX2 it gets fp32 of as many bytes, as the MPIs do."""
    if platform.machine() != "x86_64":
        return wanted
    return {"AVX512": wanted, "AVX2": "float32"}.get(torch.backends.cpu.get_cpu_capability())


def _field(
    options: argparse.Namespace, device: torch.device, referee: dist.ProcessGroup
) -> dict[str, Entered]:
    on_cpu, rank, size = device.type == "cpu", dist.get_rank(), dist.get_world_size()
    one_host = on_cpu and size > 1 and os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    makers = {
        "ours": lambda: contenders.ours,
        "shared": one_host and (lambda: contenders.ours),
        "backend": on_cpu
        and not misfit()
        and (lambda: contenders.through(None, out_of_place=False)),
        "framework": lambda: contenders.through(ranks.gloo_group() if on_cpu else None),
        "vllm": one_host and (lambda: contenders.vllm(referee)),
        "deepspeed": one_host
        and importlib.util.find_spec("deepspeed")
        and _deepspeed_dtype(options.dtype)
        and (lambda: contenders.deepspeed(referee)),
        "copy": on_cpu and (lambda: contenders.local_copy),
        report.TRAFFIC: lambda: contenders.no_call,
    }
    compiles = device.type == "neuron" and not options.eager
    field: dict[str, Entered] = {}
    deputies: dict[str, mpi.Deputy] = {}
    for name in (*(options.contenders or CONTENDERS), *[report.TRAFFIC] * options.traffic):
        if name == "vllm" and contenders.vllm_problem(size):
            continue
        if callable(make := makers.get(name)):
            dtype = _deepspeed_dtype(options.dtype) if name == "deepspeed" else None
            allocate = contenders.shared_like if name == "shared" else torch.empty_like
            dtype = dtype or options.dtype
            field[name] = Entrant(make(), rank, size, dtype, device, compiles, allocate)
        elif (kind := name.removesuffix("-alloc")) in MPIS and one_host:
            if kind not in deputies and (words := mpi.launch_words(kind)):
                deputies[kind] = mpi.Deputy(words, referee)
            if kind in deputies:
                field[name] = deputies[kind] if name == kind else deputies[kind].allocating()
    return field


def _measure(
    collective: str,
    size: int,
    field: dict[str, Entered],
    options: argparse.Namespace,
    device: torch.device,
    referee: dist.ProcessGroup,
) -> list[report.Row]:
    """`size` is as nccl-tests counts it: the larger of a rank's input and output."""
    count, whole = dist.get_world_size(), collective in ("all_reduce", "broadcast")
    rows = (1 if device.type == "cpu" else 128) * (1 if whole else count)
    size = max(1, size // (4 * rows)) * 4 * rows
    if device.type == "neuron":
        torch.compiler.reset()  # Dynamo keeps only a few graphs of one function.
    turns, wrong = {}, {}
    for name, entrant in field.items():
        for form, errors in entrant.enter(collective, rows, size, options.traffic).items():
            dist.all_reduce(total := torch.tensor(errors), group=referee)
            turns[name, form], wrong[name, form] = entrant.turn_of(form), int(total)
    ours = field.get("ours")
    route = explain(ours.x, collective=collective).route if isinstance(ours, Entrant) else None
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
        for (name, form), timing in race(turns, options.rounds, referee).items()
    ]


def _with_progress(plan: list[tuple[str, int]]) -> Iterable[tuple[str, int]]:
    if dist.get_rank() != 0 or not importlib.util.find_spec("tqdm"):
        return plan
    from tqdm import tqdm

    tqdm.monitor_interval = 0  # Its thread would run while we measure.
    return tqdm(plan, "bench", leave=False, unit="size", ncols=80)
