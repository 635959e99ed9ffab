"""How the followers start and end: in scripts, in a notebook, and on Trainium."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.testing import assert_close

import all_reduce_hbm as ar
from all_reduce_hbm import errors
from all_reduce_hbm.followers import cores
from all_reduce_hbm.followers.caller import Followers
from families import EVEN, tiny, tokens, with_lora
from integrations.test_pretrained import save_with_code
from support import command

from .helpers import CLOSE, PROMPT, assert_they_end, children, plain

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    tiny("llama", **EVEN | {"hidden_size": 128}).save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def expected(folder):
    return plain(folder).generate(PROMPT, max_new_tokens=4).tolist()


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "two"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="positive integer or 'auto'"):
        ar.from_pretrained("name", processes=count)


@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ({"ranks": [0, 1]}, "leave out ranks"),
        ({"device_map": "cuda"}, "torchrun"),
        ({"sequence_parallel": True}, "torchrun"),
        ({"sharded_loss": True}, "torchrun"),
    ],
)
def test_what_needs_a_launcher_is_refused(options, cure):
    with pytest.raises(ValueError, match=cure):
        ar.from_pretrained("name", processes=2, **options)


@slow
def test_a_load_that_fails_raises_transformers_error_and_leaves_no_process(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(ValueError, match=r"config\.json") as kept:
        ar.from_pretrained(tmp_path, processes=1)
    assert_they_end(set(psutil.Process().children()) - before)
    assert "in a rank of the model" in str(kept.value.__cause__)


@slow
def test_two_models_live_side_by_side_and_each_ends_when_dropped(folder, tmp_path, expected):
    with_lora(plain(folder)).save_pretrained(tmp_path)
    first, second = (
        ar.from_pretrained(folder, processes="auto"),
        ar.from_pretrained(tmp_path, processes=2),
    )
    assert first.generate(PROMPT, max_new_tokens=4).tolist() == expected
    cache, processes = first(PROMPT).cache, children(first)
    with pytest.raises(RuntimeError, match="another model has filled"):
        second(PROMPT, cache=cache)
    gc.disable()  # It must not take a collection.
    try:
        del first
        assert_they_end(processes)
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="ended with the model"):
        cache.get_seq_length()
    assert_close(second(tokens(0)).logits, plain(tmp_path)(tokens(0)).logits, **CLOSE)


@slow
def test_another_head_is_drawn_from_the_callers_seed_and_reported(folder, capfd):
    from transformers import AutoModelForSequenceClassification as Classifier

    torch.manual_seed(3)
    whole = Classifier.from_pretrained(folder, num_labels=3)
    torch.manual_seed(3)
    capfd.readouterr()
    model, report = ar.from_pretrained(
        folder, processes=2, auto_class=Classifier, num_labels=3, output_loading_info=True
    )
    assert set(report["missing_keys"]) == {"score.weight"}
    assert capfd.readouterr().err.count("score.weight") == 1
    model.config.pad_token_id = whole.config.pad_token_id = int(tokens(0)[0, -1])
    assert_close(model(tokens(0)).logits, whole(tokens(0)).logits, **CLOSE)


REMOTE_CODE = """
import sys, torch, all_reduce_hbm as ar
model = ar.from_pretrained(sys.argv[1], processes=1, trust_remote_code=True)
print(type(model).__name__, model.generate(torch.tensor([[1, 2]]), max_new_tokens=4).tolist())
"""


@slow
def test_remote_code(tmp_path):
    wanted = save_with_code(tmp_path).generate(torch.tensor([[1, 2]]), max_new_tokens=4).tolist()
    env = {"HF_MODULES_CACHE": tmp_path / "modules"}
    assert (
        command(sys.executable, "-c", REMOTE_CODE, tmp_path, env=env).stdout == f"River {wanted}\n"
    )


def say_and_sum():
    print(f"last words of rank {torch.distributed.get_rank()}")
    ar.all_reduce(torch.ones(4))


def sum_for_ever():
    while True:
        ar.all_reduce(torch.ones(4))


@slow
@pytest.mark.parametrize(("rank", "busy"), [(1, True), (0, False)])
def test_a_follower_that_dies_is_named_within_2_s_with_its_log(rank, busy):
    followers = Followers(cores.shares(2), "gloo")
    followers.call(say_and_sum)
    processes = [psutil.Process(each.child.pid) for each in followers._server.processes]
    threading.Timer(0.3 * busy, processes[rank].kill).start()
    time.sleep(0.3 * (not busy))
    start, named = time.monotonic(), rf"(?s)rank {rank} .*signal 9.*last words of rank {rank}"
    with pytest.raises(ar.PeerLostError, match=named):
        followers.call(sum_for_ever)
    assert time.monotonic() - start < 2.3
    with pytest.raises(ar.PeerLostError, match=named):
        followers.call(say_and_sum)
    assert_they_end(processes)


def fail_on_rank_1():
    if torch.distributed.get_rank() == 1:
        raise MemoryError("only here")
    ar.all_reduce(torch.ones(4))


@slow
def test_a_rank_that_fails_alone_is_named_and_nothing_hangs(monkeypatch):
    monkeypatch.setattr(errors, "LONG_WAIT_SECONDS", 0.5)
    with pytest.raises(ar.PeerLostError, match=r"(?s)rank 1 .*load the model again.*only here"):
        Followers(cores.shares(2), "gloo").call(fail_on_rank_1)


# It has no __main__ guard, a world of its own, and a forked child that outlives it.
SCRIPT = """
import os, sys, time, torch, torch.distributed as dist
from kernels import get_kernel

ar = get_kernel("local/ar", version=1, trust_remote_code=True, backend="cpu")
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
state = lambda: (dist.group.WORLD, {**os.environ}, os.sched_getaffinity(0), torch.get_num_threads())
import transformers.modeling_utils
before = state()
model = ar.from_pretrained(sys.argv[1], processes=2)
tokens = model.generate(torch.tensor([[5, 9, 100, 5, 9, 3]]), max_new_tokens=4).tolist()
assert state() == before and dist.get_world_size() == 1
assert model.link.followers.call(ar.stats)["shm"] and "all_reduce_hbm" not in sys.modules
if os.fork():
    print(tokens, flush=True)
time.sleep(300)
"""


@slow
def test_a_plain_script_on_the_hub_copy_takes_its_followers_along_when_killed(
    hub, folder, expected, tmp_path
):
    (tmp_path / "script.py").write_text(SCRIPT)
    env = os.environ | {"LOCAL_KERNELS": f"local/ar={hub}", "TMPDIR": str(tmp_path)}
    words = [sys.executable, tmp_path / "script.py", folder]
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, start_new_session=True) as script:
        try:
            assert script.stdout.readline().decode() == f"{expected}\n"
            found = psutil.Process(script.pid).children()
            followers = [each for each in found if os.getsid(each.pid) != script.pid]
            assert len(followers) == 2
            script.kill()
            assert_they_end(followers)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("tmp*"))


@slow
def test_a_notebook_keeps_the_model_from_cell_to_cell_and_through_an_interrupt(
    folder, expected, tmp_path, monkeypatch
):
    from jupyter_client import KernelManager

    def run(code):
        printed = []

        def on_output(message):
            if message["content"].get("name") == "stdout":
                printed.append(message["content"]["text"])
                if "press stop" in printed[-1]:
                    threading.Timer(0.2, kernel.interrupt_kernel).start()

        reply = client.execute_interactive(code, timeout=120, output_hook=on_output)["content"]
        return reply.get("ename") or "".join(printed).strip()

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    kernel.start_kernel(cwd=tmp_path)
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        run("import torch, all_reduce_hbm as ar")
        assert run(f"model = ar.from_pretrained('{folder}', processes=2)") == ""
        ask = f"model.generate(torch.tensor({PROMPT.tolist()}), max_new_tokens=4).tolist()"
        assert run(f"print({ask})") == str(expected)
        assert run(f"print('press stop', flush=True)\nwhile True: {ask}") == "KeyboardInterrupt"
        assert run(f"print({ask})") == str(expected)
        followers = psutil.Process(kernel.provisioner.pid).children()
        assert len(followers) == 2
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert_they_end(followers)


ON_TRAINIUM = """
import sys, pytest, torch, all_reduce_hbm as ar

with pytest.raises(ValueError, match="say how many logical cores"):
    ar.from_pretrained(sys.argv[1], processes="auto")
model = ar.from_pretrained(sys.argv[1], processes=2)
with pytest.raises(RuntimeError, match="keep the inputs .* on the CPU"):
    model.to("neuron")
for cache in ("static", None):
    prompt = torch.tensor([[5, 9, 100, 5, 9, 3]])
    print(model.generate(prompt, max_new_tokens=4, cache_implementation=cache).tolist())
assert model.link.followers.call(ar.stats)["nki"] >= 2 * 4 * 5
assert not torch.neuron.started, "the caller has taken a NeuronCore"
"""


@slow
def test_on_trainium_the_ranks_use_the_kernel_and_the_caller_no_core(folder, expected, on_stand_in):
    done = command(sys.executable, "-c", ON_TRAINIUM, folder, env=on_stand_in)
    assert done.stdout.splitlines() == [str(expected)] * 2
