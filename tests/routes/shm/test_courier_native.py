"""The courier without Python, under the sanitizers."""

import pytest

from ranks import ROOT
from routes.shm.test_native import CORE, compiled
from support import command

SOURCES = [
    CORE / "transport/protocol.cpp",
    CORE / "transport/courier.cpp",
    ROOT / "tests/native/courier_main.cpp",
]


@pytest.mark.slow
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_the_courier_under_the_sanitizers(tmp_path, sanitizers):
    flags = "-O0", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    objects = compiled(tmp_path, "g++", SOURCES, *flags)
    command("g++", *flags, "-pthread", *objects, "-o", tmp_path / "main")
    assert command("setarch", "-R", tmp_path / "main").stdout == "ok\n"
