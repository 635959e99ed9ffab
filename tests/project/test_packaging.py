"""Each way to install, in an environment outside the checkout that borrows only torch."""

import shutil
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from ranks import ROOT
from support import command

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys, torch, torch.distributed as dist, all_reduce_hbm as ar
assert ar.__file__.startswith(sys.prefix), ar.__file__
rank = int(os.fork() == 0)
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
xs = [torch.randn(99, generator=torch.Generator().manual_seed(peer)) for peer in range(2)]
assert torch.equal(ar.all_reduce(xs[rank]), xs[0] + xs[1])
if rank:
    os._exit(0)
assert os.wait()[1] == 0
print(*[route for route, count in ar.stats().items() if count])
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the tree as it is now, without anything built."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("all_reduce_hbm_cpu", "torch-ext"):
        ignored = shutil.ignore_patterns("*.so", "*.egg-info", "__pycache__")
        shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for name in ("pyproject.toml", "setup.py", "build.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        command(*git, *words, cwd=folder)
    return folder


def installed_and_run(folder, requirement, env):
    """pip builds in isolation, so without torch."""
    python = folder / "venv" / "bin" / "python"
    command(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    pip = sys.executable, "-m", "pip", "--python", python
    command(*pip, "install", "--no-deps", "--no-cache-dir", requirement, env=env, cwd=folder)
    packages = next((folder / "venv" / "lib").glob("python*/site-packages"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert (folder / "venv" / "bin" / "all-reduce-hbm").exists()
    return command(python, "-c", PROGRAM, cwd=folder)


def compiler_for(form, folder):
    """The wheel gets the real build. Optimising is most of its time, so the others go without."""
    if form == "wheel":
        return {}
    script = folder / "compiler"
    if form != "no compiler":
        script.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
        script.chmod(0o755)
    return {"CC": script, "CXX": script}


def install(form, source, folder):
    requirement = f"git+file://{source}"
    if form in ("wheel", "sdist"):
        copy = shutil.copytree(source, folder / "source")
        command(sys.executable, "-m", "build", "--no-isolation", f"--{form}", copy)
        (requirement,) = (copy / "dist").iterdir()
    if form == "wheel":
        assert "cp310-abi3" in requirement.name
        assert "all_reduce_hbm/py.typed" in zipfile.ZipFile(requirement).namelist()
    return installed_and_run(folder, requirement, compiler_for(form, folder))


@pytest.fixture(scope="module")
def installs(source, tmp_path_factory):
    """All at once, since each is mostly one compiler at work."""
    with ThreadPoolExecutor() as threads:
        return {
            form: threads.submit(install, form, source, tmp_path_factory.mktemp("install"))
            for form in ("wheel", "sdist", "git", "no compiler")
        }


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_each_form_installs_and_runs_on_shm(installs, form):
    assert installs[form].result().stdout == "shm\n"


def test_without_a_compiler_it_installs_and_says_what_is_missing(installs):
    done = installs["no compiler"].result()
    assert done.stdout == "dist\n"
    assert "the fast CPU route is missing" in done.stderr


def test_the_trainium_targets_leave_an_older_torch_alone(tmp_path):
    """A bare environment whose torch is too old for us, which pip would upgrade if it could."""
    python = tmp_path / "bin" / "python"
    command(sys.executable, "-m", "venv", tmp_path)
    packages = next((tmp_path / "lib").glob("python*/site-packages"))
    (packages / "torch-2.9.0.dist-info").mkdir()
    (packages / "torch-2.9.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    (packages / "torch.py").write_text("raise SystemExit('the machine keeps its torch')")
    for target in ("check-neuron", "test-neuron"):
        done = command("make", target, f"PYTHON={python}", cwd=ROOT, status="failure")
        assert "the machine keeps its torch" in done.stderr
    assert {path.name for path in packages.glob("torch*")} == {"torch-2.9.0.dist-info", "torch.py"}
