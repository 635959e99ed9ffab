"""The ALL_REDUCE_HBM_* environment variables. A group reads them once, on its first use."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from ..routes.shm.native import ISAS

PREFIX = "ALL_REDUCE_HBM_"


class Settings(NamedTuple):
    route: str
    timeout: float | None
    isa: str | None
    nki_max_bytes: float
    nki_matmul: bool
    check: bool

    @property
    def fast(self) -> bool:
        return self.route == "auto"


def read_settings() -> Settings:
    return Settings(
        route=_choice("ROUTE", ("auto", "dist")) or "auto",
        timeout=_positive("TIMEOUT", "seconds"),
        isa=_choice("ISA", ISAS),
        nki_max_bytes=_positive("NKI_MAX_BYTES", "bytes") or 128 << 20,
        nki_matmul=_choice("NKI_MATMUL", ("0", "1")) == "1",
        check=_choice("CHECK", ("0", "1")) == "1",
    )


def _choice(name: str, choices: Sequence[str]) -> str | None:
    value = os.environ.get(PREFIX + name, "").strip().lower()
    if value and value not in choices:
        raise ValueError(f"{PREFIX}{name} is {value!r}; set it to one of {', '.join(choices)}")
    return value or None


def _positive(name: str, unit: str) -> float | None:
    text = os.environ.get(PREFIX + name, "").strip()
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        value = 0
    if not 0 < value < float("inf"):
        raise ValueError(f"{PREFIX}{name} is {text!r}; set it to a positive number of {unit}")
    return value
