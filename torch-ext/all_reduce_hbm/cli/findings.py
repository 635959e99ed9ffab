"""One line of `doctor`'s report."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple


class Finding(NamedTuple):
    section: str
    name: str
    value: str
    status: str = "ok"  # ok, warn or fail
    cure: str | None = None


def as_text(findings: Sequence[Finding]) -> str:
    lines = []
    for section, group in itertools.groupby(findings, lambda finding: finding.section):
        items = list(group)
        width = max(len(finding.name) for finding in items)
        lines.append(section)
        for finding in items:
            status = finding.status if finding.status == "ok" else finding.status.upper()
            lines.append(f"  {status:<5} {finding.name:<{width}}  {finding.value}")
            if finding.cure:
                lines.append(f"  {'':<5} {'':<{width}}  -> {finding.cure}")
    statuses = [finding.status for finding in findings]
    lines.append(f"\nFailures: {statuses.count('fail')}. Warnings: {statuses.count('warn')}.")
    return "\n".join(lines)
