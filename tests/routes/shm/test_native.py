"""The C++ core without Python: under the sanitizers, and for ARM under qemu."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oracle import FLOATS, INTEGERS, assert_same, bits, data, reduced
from ranks import ROOT
from support import command, require

pytestmark = pytest.mark.slow

CORE = ROOT / "all_reduce_hbm_cpu"
KERNELS = [CORE / "simd/kernels.cpp", *CORE.glob("simd/isa_*.cpp")]
PROTOCOL = [
    CORE / "transport/protocol.cpp",
    *CORE.glob("collectives/*.cpp"),
    ROOT / "tests/native/protocol_main.cpp",
]
FLAGS = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", "-pthread", f"-I{CORE}"]


def compiled(folder, compiler, sources, *flags):
    def compile_one(source):
        command(compiler, *FLAGS, *flags, "-c", source, "-o", folder / f"{source.stem}.o")
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return list(threads.map(compile_one, sources))


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_threads_as_ranks_under_the_sanitizers(tmp_path, sanitizers):
    flags = "-O0", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    objects = compiled(tmp_path, "g++", KERNELS + PROTOCOL, *flags)
    command("g++", *flags, "-pthread", *objects, "-o", tmp_path / "main")
    # The sanitizers' memory layout does not survive the address randomisation of new kernels.
    assert command("setarch", "-R", tmp_path / "main").stdout == "ok\n"


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    """The commands that run the kernels and the protocol test on ARM."""
    folder, native = tmp_path_factory.mktemp("arm"), platform.machine() == "aarch64"
    compiler, emulator = ("g++", []) if native else ("aarch64-linux-gnu-g++", ["qemu-aarch64"])
    require(
        all(map(shutil.which, [compiler, *emulator])), "needs g++-aarch64-linux-gnu and qemu-user"
    )
    kernels = compiled(folder, compiler, KERNELS, "-O3")
    for name, sources in [
        ("kernels", [ROOT / "tests/native/kernels_main.cpp"]),
        ("protocol", PROTOCOL),
    ]:
        objects = compiled(folder, compiler, sources, "-O1")
        command(compiler, "-static", "-pthread", *kernels, *objects, "-o", folder / name)
    return [*emulator, folder / "kernels", "neon"], [*emulator, folder / "protocol"]


def piped(words, tensors, dtype):
    given = b"".join(bits(x).numpy().tobytes() for x in tensors)
    done = subprocess.run(
        list(map(str, words)), input=given, capture_output=True, check=True, timeout=60
    )
    return torch.frombuffer(bytearray(done.stdout), dtype=dtype)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_neon_gives_the_promised_bits(arm, dtype):
    for size in (2, 3):
        xs = [data(peer, (20_003,), dtype, kind="bits") for peer in range(size)]
        for code, op in enumerate(["sum", "avg", "max", "min"]):
            if op != "avg" or dtype in FLOATS:
                words = (
                    *arm[0],
                    "reduce",
                    (FLOATS + INTEGERS).index(dtype),
                    code,
                    size,
                    xs[0].nbytes,
                )
                assert_same(piped(words, xs, dtype), reduced(xs, op), op)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_neon_rmsnorm(arm, dtype):
    x, residual = data(0, (3, 101), dtype), data(1, (3, 101), dtype)
    for weight in (data(2, (101,), dtype), data(2, (101,))):
        words = *arm[0], "norm", FLOATS.index(dtype), FLOATS.index(weight.dtype), 3, 101
        hidden, normed = piped(words, [x, residual, weight], dtype).view(2, 3, 101)
        assert_same(hidden, x + residual)
        expected = torch.rms_norm(hidden.double(), [101], weight.double(), 1e-3)
        torch.testing.assert_close(normed, expected.to(dtype))


def test_the_protocol_runs_on_arm(arm):
    assert command(*arm[1]).stdout == "ok\n"
