import json
import os
import re
import sys

import pytest

from all_reduce_hbm.cli import libraries, machine, main, report
from all_reduce_hbm.core.settings import read_settings
from all_reduce_hbm.decode import matvec
from ranks import Ranks
from support import BIN, TORCHRUN, command

MODULE = sys.executable, "-m", "all_reduce_hbm"


def findings(done):
    return {item["name"].strip(): item for item in json.loads(done.stdout)["findings"]}


def test_doctor_alone():
    text = command(BIN / "all-reduce-hbm", "doctor").stdout
    for wanted in (
        "torch-stable-abi210-",
        "instruction set",
        "NUMA",
        "threads",
        "nki-library",
        "Llama layers",
        "transformers",
        "Failures: 0",
    ):
        assert wanted in text
    assert "Self-test" not in text


@pytest.mark.slow
def test_doctor_with_ranks():
    found = findings(
        command(
            *MODULE, "doctor", "--ranks", "3", "--json", env={"OMP_NUM_THREADS": os.cpu_count()}
        )
    )
    tests = [item for item in found.values() if item["section"] == "Self-test"]
    assert len(tests) == 12
    assert {(item["value"], item["status"]) for item in tests} == {("shm", "ok")}
    assert any(item["value"] == "ranks 0, 1, 2, sharing memory" for item in found.values())
    assert found["oversubscribed"]["cure"]
    assert re.fullmatch(
        r"cores \S+, NUMA nodes \S+, threads \d+, \d+ in the engine", found["rank 2"]["value"]
    )


@pytest.mark.slow
def test_doctor_on_the_stand_in(on_stand_in):
    found = findings(command(*MODULE, "doctor", "--ranks", "2", "--json", env=on_stand_in))
    assert [found[name]["value"] for name in ("Hub variant", "LNC")] == ["torch-neuron", "2"]
    assert found["all_reduce [256, 1024] bfloat16"]["value"] == "nki"
    assert "retile=True" in found["Neuron decode, [1, 1, 4096] bf16"]["value"]


def doctor_with(fault, port):
    from all_reduce_hbm import collectives
    from all_reduce_hbm.routes.shm import native

    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True"
    )
    rank, all_gather = int(os.environ["RANK"]), collectives.all_gather
    if fault == "wrong result":
        collectives.all_gather = lambda x: all_gather(x) + rank
    elif fault == "no core":
        native.core, native._import_error = None, "not built"
    elif fault == "bad setting":
        os.environ["ALL_REDUCE_HBM_ISA"] = "mmx"
    elif rank == 1:
        return None
    return main(["doctor", "--deadline", "2" if fault == "absent rank" else "60"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["wrong result", "no core", "bad setting", "absent rank"])
def test_doctor_fails(fault):
    import torch.distributed as dist

    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    with Ranks(2, None) as ranks:
        assert ranks.run(doctor_with, fault, server.port, deadline=60)[0] == 1


@pytest.mark.slow
def test_bench_checks_and_times_every_collective(tmp_path):
    collectives = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
    contenders = ["ours", "shared", "backend", "framework", "openmpi", "openmpi-alloc", "copy"]
    options = "--sizes", "8K", "--rounds", "2", "--json", "--plot", tmp_path / "chart.png"
    options += "--threads", "2"
    words = "bench", "--collective", *collectives, "--contenders", *contenders, *options
    results = json.loads(command(*MODULE, *words, env={"OMP_PROC_BIND": "true"}).stdout)
    assert results["machine"].startswith(f"{len(machine.cores())} cores of ")
    assert {(row["collective"], row["contender"]) for row in results["rows"]} == {
        (collective, contender) for collective in collectives for contender in contenders
    }
    for row in results["rows"]:
        assert (row["wrong"], row["route"]) == (0, "shm" if row["contender"] == "ours" else None)
        assert row["algbw_gbs"] == pytest.approx(8192 / row["time_us"] / 1000)
        share = 1 if row["collective"] in ("all_reduce", "broadcast") else 0.5
        assert row["busbw_gbs"] == pytest.approx(row["algbw_gbs"] * share)
    assert len(results["advice"]) == len(collectives)
    assert "#wrong" in report.table(results)
    assert "2 ranks of 2 threads" in report.table(results)
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_bench_under_torchrun_on_the_stand_in(on_stand_in):
    words = "--nproc-per-node=2", "-m", "all_reduce_hbm", "bench", "--sizes", "8K", "--rounds", "1"
    text = command(*TORCHRUN, *words, env=on_stand_in).stdout
    assert "ours (nki)" in text
    assert re.search(
        r"a stand-in.*verdict.*all_reduce, eager: .*all_reduce, compiled: ", text, re.S
    )


def judged(forms, route="nki", wrong=0):
    """`forms` gives each contender's and form's times, for sizes of 1, 2, 4, ... bytes."""
    rows = [
        {"collective": "all_reduce", "form": form, "size": 2**i, "contender": name}
        | {"time_us": time, "wrong": wrong, "route": route if name == "ours" else None}
        for (name, form), times in forms.items()
        for i, time in enumerate(times)
    ]
    return report.judged({"rows": rows})


@pytest.mark.parametrize(
    ("theirs", "size", "said"),
    [
        ([9] * 5, None, "nki won at every size, with 4.50x to 4.50x .* Keep the defaults."),
        ([1] * 5, 1, "the framework won at every size; .* Set ALL_REDUCE_HBM_ROUTE=dist."),
        ([9, 1, 9, 2, 1], 8, "nki won except at 2 B, 8 B, 16 B, .*_NKI_MAX_BYTES=8."),
        ([1, 9, 9, 9, 9], None, "nki won except at 1 B, .*ROUTE=dist only if .*"),
    ],
)
def test_the_verdict_says_who_won_and_what_to_set(theirs, size, said):
    results = judged({("ours", "out of place"): [2] * 5, ("framework", "in place"): theirs})
    assert results["framework_catches_up_at"] == {"all_reduce": size}
    (advice,) = results["advice"]
    assert re.fullmatch(f"all_reduce, eager: {said}", advice)


def test_the_verdict_takes_each_sides_best_eager_form_and_compiled_calls_apart():
    times = {"out of place": (2, 9), "in place": (3, 1), "compiled": (4, 5)}
    forms = {("ours", form): [ours] for form, (ours, _) in times.items()}
    forms |= {("framework", form): [theirs] for form, (_, theirs) in times.items()}
    eager, compiled = judged(forms)["advice"]
    assert "eager: the framework won at every size; nki had 0.50x" in eager
    assert "compiled: nki won at every size, with 1.25x" in compiled
    assert all("nothing to choose" in line for line in judged(forms, "dist")["advice"])
    assert all("no verdict" in line for line in judged(forms, wrong=1)["advice"])


def test_doctor_names_the_libraries_that_are_outside_their_ranges(tmp_path, monkeypatch):
    for name, version in [("transformers", "5.16.1"), ("peft", "1.0.0")]:
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    warned = {each.name: each for each in libraries.ranges() if each.status == "warn"}
    assert warned.keys() == {"transformers", "peft"}
    assert warned["transformers"].value.startswith("5.16.1 is outside")
    assert warned["peft"].cure.startswith("pip install 'peft>=")


def test_doctor_says_which_layers_are_unknown_to_the_decoding_kernels(monkeypatch):
    (known,) = libraries.COMPARED["Qwen2"]
    monkeypatch.setitem(libraries.COMPARED, "Qwen2", {"0" * 16: "4.0 to 4.1"})
    (off,) = [each for each in libraries.decoding(read_settings()) if each.status != "ok"]
    assert (off.name, off.status) == ("Qwen2 layers", "warn")
    assert f"not compared with this source (hash {known})" in off.value
    assert off.cure.endswith("install transformers 4.0 to 4.1")


@pytest.mark.parametrize(("name", "value"), [("ROUTE", "dist"), ("ISA", "portable")])
def test_doctor_names_the_setting_that_turns_the_decoding_kernels_off(monkeypatch, name, value):
    monkeypatch.setenv(f"ALL_REDUCE_HBM_{name}", value)
    monkeypatch.setattr(matvec, "kernels", matvec.kernels.__wrapped__)
    (off,) = libraries.decoding(read_settings())
    assert off.value.startswith("off: ")
    assert f"ALL_REDUCE_HBM_{name}" in off.value + off.cure


def test_bad_options_are_refused_before_any_rank_starts(capsys):
    assert main(["bench", "--plot", "/nowhere/chart.png"]) == 2
    assert main(["bench", "--contenders", "vllm", "--ranks", "5"]) == 2
    with pytest.raises(SystemExit):
        main(["bench", "--sizes", "big"])
    errors = capsys.readouterr().err
    assert "folder does not exist" in errors
    assert re.search("vllm is not installed|takes 2, 3, 4 or 8 ranks", errors)
    assert "'big' is not a size" in errors


def test_cores_are_ordered_by_node_and_shown_as_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.placement, "CPUS", tmp_path)
    for core in range(8):  # Two nodes of two cores of two threads, numbered as Linux does.
        (tmp_path / f"cpu{core}/node{core % 4 // 2}").mkdir(parents=True)
        (folder := tmp_path / f"cpu{core}/topology").mkdir()
        (folder / "thread_siblings_list").write_text(f"{core % 4},{core % 4 + 4}\n")
    assert sorted(range(8), key=machine.neighbourhood) == [0, 4, 1, 5, 2, 6, 3, 7]
    assert machine.as_ranges([0, 1, 2, 5, 7, 8]) == "0-2,5,7-8"
