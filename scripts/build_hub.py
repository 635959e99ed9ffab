"""Lays out the Kernel Hub variants. kernel-builder cannot make a Neuron one from our build.toml."""

import argparse
import base64
import hashlib
import json
import platform
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "torch-ext" / "all_reduce_hbm"
CORE = "_core.abi3.so"

# Each variant's label in its id, its backend, and whether it holds the native core.
VARIANTS = {
    "torch-neuron": ("neuron", "neuron", False),
    f"torch-stable-abi210-cpu-{platform.machine()}-linux": ("cpu", "cpu", True),
    "torch-universal": ("universal", "cpu", False),
}


def lay_out(folder: Path, label: str, backend: str, native: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    if native:
        shutil.copy(PACKAGE / CORE, folder)
    files = {
        path.relative_to(folder).as_posix(): base64.b64encode(
            hashlib.sha256(path.read_bytes()).digest()
        ).decode()
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    metadata = json.loads((ROOT / "metadata.json").read_text())
    contents = hashlib.sha256(json.dumps(files).encode()).hexdigest()[:10]
    metadata["id"] = f"_all_reduce_hbm_{label}_{contents}"
    metadata["backend"] = {"type": backend}
    metadata["digest"] = {"algorithm": "sha256", "files": files}
    if backend != "neuron":
        metadata["python-depends"] = []
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / "hub")
    out = parser.parse_args().out
    for name, (label, backend, native) in VARIANTS.items():
        if native and not (PACKAGE / CORE).exists():
            print(
                f"skipped {name}: the native core is not built; it needs Linux and a C++ compiler"
            )
            continue
        lay_out(out / "build" / name, label, backend, native)
        print(out / "build" / name)


if __name__ == "__main__":
    main()
