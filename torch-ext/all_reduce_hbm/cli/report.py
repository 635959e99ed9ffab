"""Judges `bench`'s rows against the project's targets, and lays them out as text."""

import itertools
from collections.abc import Iterator
from typing import Any

Results = dict[str, Any]

KIB, MIB = 1 << 10, 1 << 20
PEERS = ("deepspeed", "openmpi", "framework")


def size_text(size: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size} B"


def add_verdicts(results: Results) -> None:
    """Add how many times faster we are than each rival that a target names."""
    verdicts = results["verdicts"] = []
    for (collective, form, size), rows in _by_case(results):
        times = {row["contender"]: row["time_us"] for row in rows}
        ours = times.get("ours")
        if ours is None:
            continue
        case = {"collective": collective, "form": form, "size": size, "contender": "ours"}
        fastest = min((name for name in PEERS if name in times), key=times.__getitem__, default="")
        for rival, target in _targets(results, collective, size, fastest).items():
            if rival in times:
                speedup = times[rival] / ours
                verdicts.append({**case, "rival": rival, "speedup": speedup, "target": target})
        if "backend" in times and collective == "all_reduce":  # Within 5 us or 10% of ours.
            against = {"rival": "ours", "target": ours / max(ours + 5, ours * 1.1)}
            speedup = ours / times["backend"]
            verdicts.append({**case, "contender": "backend", **against, "speedup": speedup})
    if results["device"] != "cpu":
        results["framework_catches_up_at"] = {
            collective: _catch_up(verdicts, collective)
            for collective in dict.fromkeys(row["collective"] for row in results["rows"])
        }


def table(results: Results) -> str:
    lines = [f"# {results['ranks']} ranks, {results['dtype']}, {results['machine']}"]
    heading = None
    for (collective, form, size), rows in _by_case(results):
        if heading != (collective, form):
            heading = collective, form
            lines += [
                f"\n{collective}, {form}",
                _line(
                    "size",
                    "contender",
                    "time (us)",
                    "p99 (us)",
                    "algbw (GB/s)",
                    "busbw (GB/s)",
                    "#wrong",
                ),
            ]
        for row in rows:
            notes = "; ".join(
                _verdict_text(verdict)
                for verdict in results["verdicts"]
                if all(
                    verdict[key] == row[key] for key in ("collective", "form", "size", "contender")
                )
            )
            name = f"ours ({row['route']})" if row["route"] else row["contender"]
            figures = (f"{row[key]:.2f}" for key in ("time_us", "p99_us", "algbw_gbs", "busbw_gbs"))
            line = _line(size_text(size), name, *figures, str(row["wrong"]))
            lines.append(f"{line}  {notes}".rstrip())
    for collective, size in results.get("framework_catches_up_at", {}).items():
        where = f"catches up at {size_text(size)}" if size else "does not catch up at these sizes"
        lines.append(f"\n{collective}: the framework {where}")
    return "\n".join(lines)


def _targets(results: Results, collective: str, size: int, fastest: str) -> dict[str, float | None]:
    """The least speed-up wanted over each rival; None where there is no target."""
    if results["device"] == "cpu" and 8 * KIB <= size <= 64 * MIB:
        if results["ranks"] == 2 and collective == "all_reduce":
            over_copy = {"copy": 1 / 1.5} if size >= MIB else {}
            return {fastest: 1.5 if size < 256 * KIB else 2.0, **over_copy}
        if results["ranks"] == 2:
            over_mpi = 2.0 if collective == "reduce_scatter" else 1.0 if size <= MIB else 0.8
            return {"openmpi": over_mpi, "framework": 5.0}
        if results["ranks"] == 4 and collective == "all_reduce" and fastest != "framework":
            return {"openmpi": 1.0}
    return {fastest: None}


def _catch_up(verdicts: list[dict[str, Any]], collective: str) -> int | None:
    """The size from which on we are never ahead."""
    ours = [v for v in verdicts if (v["collective"], v["form"]) == (collective, "out of place")]
    behind = list(itertools.takewhile(lambda verdict: verdict["speedup"] <= 1, reversed(ours)))
    return behind[-1]["size"] if behind else None


def _verdict_text(verdict: dict[str, Any]) -> str:
    text, target = f"{verdict['speedup']:.2f}x {verdict['rival']}", verdict["target"]
    if target is None:
        return text
    return f"{text} (target {target:.3g}x: {'met' if verdict['speedup'] >= target else 'MISSED'})"


def _by_case(results: Results) -> Iterator[tuple[tuple[str, str, int], list[dict[str, Any]]]]:
    def case(row: dict[str, Any]) -> tuple[str, str, int]:
        return row["collective"], row["form"], row["size"]

    for key, rows in itertools.groupby(sorted(results["rows"], key=case), case):
        yield key, list(rows)


def _line(size: str, name: str, *figures: str) -> str:
    return f"{size:>9}  {name:<14}" + "".join(f"{figure:>13}" for figure in figures)
