import shutil
import sys

import pytest

import build_hub
from mock_hub import mock_hub
from project.test_hub import CPU, REPO, VARIANTS, as_a_build, reduces
from ranks import ROOT, Ranks
from support import command


@pytest.fixture
def server(tmp_path):
    with mock_hub(REPO) as server:
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_TOKEN": "test",
            "HF_HUB_DISABLE_XET": 1,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        yield server


def publish(server, hub, *words, **options):
    script = ROOT / "scripts" / "publish.py"
    return command(sys.executable, script, *words, "--hub", hub, env=server.env, **options)


@pytest.mark.slow
def test_what_is_published_loads_with_get_kernel(server, hub):
    publish(server, hub, REPO)
    files = server.branches["v1"]
    assert {name.split("/")[1] for name in files if "/" in name} == set(VARIANTS)
    assert f'get_kernel("{REPO}", version=1,'.encode() in files["README.md"]
    assert server.branches["main"] == {"README.md": files["README.md"]}

    stale, foreign = f"build/{CPU}/old.py", "build/torch-stable-abi210-cpu-other-linux/__init__.py"
    files.update({stale: b"", foreign: b""})
    publish(server, hub, REPO)
    assert (stale in files, foreign in files) == (False, True)
    with Ranks(2, None, server.env, as_a_build) as ranks:
        assert ranks.run(reduces, CPU, "shm") == [[], []]


@pytest.mark.slow
def test_a_signature_is_kept_for_as_long_as_it_holds(server, hub, tmp_path):
    shutil.copytree(hub, hub := tmp_path / "signed")
    ours, theirs = (f"build/{name}/metadata.json.sigstore" for name in (CPU, "torch-neuron"))
    (hub / ours).write_text("signed here")
    build_hub.lay_out(hub / "build" / CPU, *build_hub.VARIANTS[CPU])  # As make publish does.
    publish(server, hub, REPO)
    files = server.branches["v1"]
    files[theirs] = b"signed on the Hub"
    publish(server, hub, REPO)
    assert (files[ours], files[theirs]) == (b"signed here", b"signed on the Hub")

    for name in (CPU, "torch-neuron"):
        build_hub.lay_out(hub / "build" / name, "changed", *build_hub.VARIANTS[name][1:])
    publish(server, hub, REPO)
    assert not {ours, theirs} & files.keys()


def test_a_dry_run_sends_nothing(server, hub):
    assert f"build/{CPU}/_core.abi3.so" in publish(server, hub, REPO, "--dry-run").stdout
    assert "REPO=<org>/<name>" in publish(server, hub, "", status=2).stderr
    assert server.requests == []


def test_a_refusal_says_how_to_log_in(server, hub):
    server.env["HF_TOKEN"] = "wrong"
    assert "hf auth login" in publish(server, hub, REPO, status=1).stderr
