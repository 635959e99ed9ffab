"""`bench --plot`: latency and bus bandwidth against size, one line per contender."""

from collections.abc import Callable

from matplotlib.figure import Figure

from .report import Results, Row, size_text, title

_STYLES = {
    "ours": ("all_reduce_hbm", "#d55e00", "o-"),
    "shared": ("all_reduce_hbm, on tensors from ar.empty", "#a00000", "*-"),
    "backend": ('all_reduce_hbm, as the "shm" backend', "#e69f00", "v-"),
    "vllm": ("vLLM shm", "#56b4e9", "X-"),
    "deepspeed": ("DeepSpeed shm", "#0072b2", "s-"),
    "intelmpi": ("Intel MPI", "#cc79a7", "P-"),
    "intelmpi-alloc": ("Intel MPI, on MPI_Alloc_mem", "#cc79a7", "P--"),
    "openmpi-alloc": ("Open MPI, on MPI_Alloc_mem", "#009e73", "^--"),
    "openmpi": ("Open MPI", "#009e73", "^-"),
    "framework": ("torch.distributed", "#7f7f7f", "D-"),
    "copy": ("a local copy", "#000000", ":"),
}
_PANELS: dict[str, Callable[[Row], float]] = {
    "median latency (µs), lower is better": lambda row: row["time_us"],
    "bus bandwidth (GB/s), higher is better": lambda row: row["busbw_gbs"],
}


def draw(results: Results, path: str) -> None:
    cases = sorted({(row["collective"], row["form"]) for row in results["rows"]})
    figure = Figure(figsize=(11, 3.6 * len(cases) + 0.8), layout="constrained")
    figure.suptitle(title(results))
    lines = {}
    for case, (latency, bandwidth) in zip(
        cases, figure.subplots(len(cases), 2, squeeze=False), strict=True
    ):
        rows = [row for row in results["rows"] if (row["collective"], row["form"]) == case]
        rows.sort(key=lambda row: row["size"])
        sizes = sorted({row["size"] for row in rows})
        latency.set_yscale("log")
        for axes, (label, figure_of) in zip((latency, bandwidth), _PANELS.items(), strict=True):
            for name, (legend, colour, style) in _STYLES.items():
                points = [(row["size"], figure_of(row)) for row in rows if row["contender"] == name]
                if points and (name != "copy" or axes is latency):
                    (lines[legend],) = axes.plot(*zip(*points, strict=True), style, color=colour)
            axes.set_xscale("log", base=2)
            axes.set_xticks(sizes, map(size_text, sizes), fontsize=8)
            axes.set(title=", ".join(case), ylabel=label)
            axes.grid(alpha=0.3)
        bandwidth.set_ylim(bottom=0)
    figure.legend(
        lines.values(), lines, loc="outside lower center", ncols=4, fontsize=9, frameon=False
    )
    figure.savefig(path, dpi=110)
