import contextlib
import io
import re
import sys

import pytest
import torch
import torch.distributed as dist

import all_reduce_hbm as ar
from all_reduce_hbm.core.settings import PREFIX, Settings
from ranks import ROOT, Ranks, stand_in
from support import TORCHRUN, command

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def snippets():
    return re.findall(r"```python\n(.*?)```", PAGES[0].read_text().replace("<org>", "local"), re.S)


def first_snippet(route):
    names, printed = {}, io.StringIO()
    with contextlib.redirect_stdout(printed):
        exec(snippets()[0], names)
    assert f"route='{route}'" in printed.getvalue()
    assert {name: calls for name, calls in names["ar"].stats().items() if calls} == {route: 2}

    torch.manual_seed(0)
    x, up, down = (torch.randn(shape) for shape in [(128, 512), (2048, 512), (512, 2048)])
    x, up, down = (leaf.double().requires_grad_() for leaf in (x, up, down))
    y = (x @ up.T).relu() @ down.T
    y.square().mean().backward()
    rank, size = dist.get_rank(), dist.get_world_size()
    for ours, whole in [
        (names["y"], y),
        (names["x"].grad, x.grad),
        (names["up"].grad, up.grad.chunk(size, 0)[rank]),
        (names["down"].grad, down.grad.chunk(size, 1)[rank]),
    ]:
        assert (ours.cpu() - whole).norm() < 1e-3 * whole.norm()  # A relu may round the other way.


@pytest.mark.parametrize(("route", "size", "setup"), [("nki", 4, stand_in), ("shm", 2, None)])
def test_the_readmes_first_snippet_trains_as_the_whole_layer_does(hub, route, size, setup):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {
        "LOCAL_KERNELS": f"local/all-reduce-hbm-neuron-kernels={hub}",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": store.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    with Ranks(size, None, env, setup) as ranks:
        ranks.run(first_snippet, route)


@pytest.mark.slow
def test_the_readmes_code_for_torchrun_runs_under_it(hub, tmp_path):
    launched = [each for each in snippets() if "processes=" not in each]
    checks = """
grads = [torch.empty_like(x) for _ in range(2)]
torch.distributed.all_gather(grads, x.grad)
assert torch.equal(*grads)
assert ar.stats()["shm"] > 60 and ar.stats()["dist"] == 0
"""
    (tmp_path / "readme.py").write_text("\n".join([*launched, checks]))
    env = {"LOCAL_KERNELS": f"local/all-reduce-hbm-neuron-kernels={hub}"}
    done = command(*TORCHRUN, "--nproc-per-node=2", tmp_path / "readme.py", env=env)
    assert done.stdout.count("route='shm'") == 2


@pytest.mark.slow
def test_the_readmes_code_for_a_plain_script_runs_in_one(tmp_path):
    (snippet,) = [each for each in snippets() if "processes=" in each]
    (tmp_path / "readme.py").write_text(f"""
import all_reduce_hbm as ar
from transformers import AutoTokenizer, pipeline
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
{snippet.replace("pipeline(", "(answer,) = pipeline(").replace('are")', 'are", max_new_tokens=4)')}
print(answer["generated_text"])
""")
    assert re.search(r"^Rivers are \w+", command(sys.executable, tmp_path / "readme.py").stdout)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_public_name_is_listed():
    listed = re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text())
    assert set(ar.__all__) <= set(listed)


def test_every_setting_is_in_the_table():
    listed = re.findall(rf"^\| `{PREFIX}(\w+)`", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert listed == [name.upper() for name in Settings._fields]
