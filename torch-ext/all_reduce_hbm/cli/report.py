"""Compares `bench`'s contenders, and lays them out as text. `--json` prints `Results` as it is."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypedDict

from ..core.settings import PREFIX

KIB, MIB = 1 << 10, 1 << 20
PEERS = ("vllm", "deepspeed", "intelmpi", "openmpi", "framework")
# Whom each of our contenders is compared with. Special memory is met with the MPIs' own.
RIVALS = {"ours": PEERS, "shared": (*PEERS, "intelmpi-alloc", "openmpi-alloc")}
TRAFFIC = "traffic alone"  # The contender that only writes the input and reads the result.
COMPILED = "compiled"  # The form that only Trainium has. The others are eager.
HEADINGS = "time (us)", "p99 (us)", "algbw (GB/s)", "busbw (GB/s)", "#wrong"


class Entry(TypedDict):
    collective: str
    form: str
    size: int
    contender: str


class Row(Entry):
    route: str | None  # Only ours has one.
    time_us: float
    p99_us: float
    algbw_gbs: float
    busbw_gbs: float
    wrong: int


class Lead(Entry):
    """How many times faster we are than the fastest peer."""

    rival: str
    speedup: float


class Measured(TypedDict):
    machine: str
    ranks: int
    threads: int
    device: str
    dtype: str
    traffic: bool
    rows: list[Row]


class Results(Measured):
    verdicts: list[Lead]
    framework_catches_up_at: dict[str, int | None]  # In eager calls, for each collective.
    advice: list[str]  # Whether our route or the framework won, and what to set.


class _Case(NamedTuple):
    collective: str
    form: str
    size: int


def size_text(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def judged(measured: Measured) -> Results:
    rows, leads, catches_up, advice = measured["rows"], list[Lead](), {}, []
    for (collective, form, size), group in _by_case(rows):
        times = {row["contender"]: row["time_us"] for row in group}
        for ours, peers in RIVALS.items():
            rival = min(
                (name for name in peers if name in times), key=times.__getitem__, default=""
            )
            if rival and ours in times:
                entry = Entry(collective=collective, form=form, size=size, contender=ours)
                leads.append({**entry, "rival": rival, "speedup": times[rival] / times[ours]})
    for collective in dict.fromkeys(row["collective"] for row in rows):
        for mode in ("eager", COMPILED):
            same = [row for row in rows if row["collective"] == collective and _mode(row) == mode]
            if mode == "eager":
                catches_up[collective] = _catch_up(_speedups(same))
            if _speedups(same):
                advice.append(f"{collective}, {mode}: {_advice(same)}")
    return {**measured, "verdicts": leads, "framework_catches_up_at": catches_up, "advice": advice}


def _mode(row: Row) -> str:
    return COMPILED if row["form"] == COMPILED else "eager"


def _speedups(rows: Sequence[Row]) -> dict[int, float]:
    """Ours over the framework at each size, each in its best form, so that neither must copy."""
    best: dict[tuple[str, int], float] = {}
    for row in sorted(rows, key=lambda row: -row["time_us"]):
        best[row["contender"], row["size"]] = row["time_us"]
    return {
        size: best["framework", size] / best["ours", size]
        for size in sorted({row["size"] for row in rows})
        if ("ours", size) in best and ("framework", size) in best
    }


def _catch_up(speedups: dict[int, float]) -> int | None:
    """The size from which on we are never ahead."""
    behind = itertools.takewhile(lambda size: speedups[size] <= 1, reversed(speedups))
    return min(behind, default=None)


def _advice(rows: Sequence[Row]) -> str:
    if any(row["wrong"] for row in rows):
        return "no verdict, since some results were wrong."
    routes = {row["size"]: row["route"] for row in rows if row["route"] not in (None, "dist")}
    if not (speedups := _speedups([row for row in rows if row["size"] in routes])):
        return "our calls went through the framework too, so there is nothing to choose."
    route, end = routes[min(speedups)], _catch_up(speedups)
    span = f"{min(speedups.values()):.2f}x to {max(speedups.values()):.2f}x"
    if not (lost := [size_text(size) for size, speedup in speedups.items() if speedup <= 1]):
        return f"{route} won at every size, with {span} the framework's speed. Keep the defaults."
    if len(lost) == len(speedups):
        text = f"the framework won at every size; {route} had {span} its speed."
        return f"{text} Set {PREFIX}ROUTE=dist."
    text = f"{route} won except at {', '.join(lost)}, with {span} the framework's speed."
    if end and route == "nki":
        return f"{text} Set {PREFIX}NKI_MAX_BYTES={end}."
    return f"{text} Set {PREFIX}ROUTE=dist only if most of your calls have such a size."


def title(results: Measured) -> str:
    threads = f"{results['threads']} thread{'s' * (results['threads'] > 1)}"
    return f"{results['ranks']} ranks of {threads}, {results['dtype']}, {results['machine']}"


def table(results: Results) -> str:
    lines = [f"# {title(results)}"]
    notes = {
        (_case(lead), lead["contender"]): f"  {lead['speedup']:.2f}x {lead['rival']}"
        for lead in results["verdicts"]
    }
    heading = None
    for case, rows in _by_case(results["rows"]):
        if heading != (heading := f"\n{case.collective}, {case.form}"):
            lines += [heading, _line("size", "contender", *HEADINGS)]
        for row in rows:
            name = f"ours ({row['route']})" if row["route"] else row["contender"]
            figures = row["time_us"], row["p99_us"], row["algbw_gbs"], row["busbw_gbs"]
            texts = *(f"{figure:.2f}" for figure in figures), str(row["wrong"])
            note = notes.get((case, row["contender"]), "")
            lines.append(_line(size_text(row["size"]), name, *texts) + note)
    if results["advice"]:
        lines += ["\nThe verdict for this machine", *results["advice"]]
    return "\n".join(lines)


def _case(entry: Entry) -> _Case:
    return _Case(entry["collective"], entry["form"], entry["size"])


def _by_case(rows: Sequence[Row]) -> Iterator[tuple[_Case, list[Row]]]:
    for key, group in itertools.groupby(sorted(rows, key=_case), _case):
        yield key, list(group)


def _line(size: str, name: str, *figures: str) -> str:
    return f"{size:>9}  {name:<15}" + "".join(f"{figure:>13}" for figure in figures)
