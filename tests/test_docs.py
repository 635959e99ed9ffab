import re

from all_reduce_hbm.settings import PREFIX, Settings
from ranks import ROOT
from support import TORCHRUN, command

PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def test_the_readmes_code_runs(hub, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)
    checks = """
shards = [torch.empty_like(partial) for _ in range(2)]
torch.distributed.all_gather(shards, partial)
assert torch.equal(y, shards[0] + shards[1]) and not torch.equal(*shards)
assert ar.stats()["shm"] > 60 and ar.stats()["dist"] == 0
"""
    (tmp_path / "readme.py").write_text("\n".join([*blocks, checks]).replace("<org>", "example"))
    env = {"LOCAL_KERNELS": f"example/all-reduce-hbm-neuron-kernels={hub}"}
    done = command(*TORCHRUN, "--nproc-per-node=2", tmp_path / "readme.py", env=env)
    assert done.stdout.count("route='shm'") == 2


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_setting_is_in_the_table():
    listed = re.findall(rf"^\| `{PREFIX}(\w+)`", (ROOT / "docs" / "api.md").read_text(), re.M)
    assert listed == [name.upper() for name in Settings._fields]
