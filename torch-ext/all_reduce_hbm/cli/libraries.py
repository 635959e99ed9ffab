"""The part of `doctor` about Hugging Face's libraries. It imports none, since that may fail."""

import importlib.metadata
import importlib.util
from collections.abc import Iterator
from pathlib import Path

from ..core.settings import PREFIX, Settings
from ..decode import matvec
from ..integrations.transformers.compared import COMPARED, source_hash
from ..routes.shm import native
from ..versions import SUPPORTED, is_supported
from .findings import Finding


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def ranges() -> Iterator[Finding]:
    """A library outside its range is a warning only, since the collectives do not need it."""
    for library, (oldest, below) in SUPPORTED.items():
        if (version := installed_version(library)) is None:
            yield Finding("Libraries", library, "not installed")
        elif is_supported(library, version):
            yield Finding("Libraries", library, version)
        else:
            text = f"{version} is outside the supported range, so features that need it will raise"
            cure = f"pip install '{library}>={oldest},<{below}'"
            yield Finding("Libraries", library, text, "warn", cure)


def decoding(settings: Settings) -> Iterator[Finding]:
    """Whether our C++ kernels take a sharded model's decode steps on the CPU, and if not, why."""
    section = "Decoding on the CPU"
    if not matvec.kernels():
        if not native.core:
            text, cure = "the native core is missing", native.problem()
        elif not settings.fast:
            text, cure = f"{PREFIX}ROUTE is dist", "unset it"
        else:
            text, cure = "they need AVX2, AVX-512 or NEON", settings.isa and f"unset {PREFIX}ISA"
        yield Finding(section, "kernels", f"off: {text}", "warn", cure)
        return
    yield Finding(section, "linear layers", "in our kernels")
    spec = importlib.util.find_spec("transformers")
    if not spec or not spec.origin:
        return
    for family, known in COMPARED.items():
        if (found := source_hash(family, Path(spec.origin).parent)) in known:
            yield Finding(section, f"{family} layers", "in our kernels")
        else:
            text = f"off: the kernels were not compared with this source (hash {found})"
            releases = ", ".join(known.values())
            cure = f"for speed, upgrade this package or install transformers {releases}"
            yield Finding(section, f"{family} layers", text, "warn", cure)
