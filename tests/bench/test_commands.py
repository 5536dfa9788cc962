import json
import os
from pathlib import Path

import pytest

from fastmcl.errors import FastmclError

QUICK = ["--seconds", 0.01, "--device", "cpu", "--json", "results.json"]
SMALL = ["--size", 16, "--width", 4, "--heads", 3, "--batch", 4]


def results():
    return json.loads(Path("results.json").read_bytes())


def test_step(fastmcl):
    out = fastmcl("bench", "step", *SMALL, *QUICK, "--rounds", 2, "--profile").out
    order = [line.rpartition(":")[0] for line in out.splitlines() if line.startswith("round")]
    assert len(order) == 18 and order[8:10] == ["round 1 of 2: gman, fastmcl", "round 2 of 2: one-head, eager fp32"]
    assert (
        "GMAN, 3 discriminators" in out
        and "one graph: n/a, since it needs a CUDA device" in out
        and "Time by kernel" in out
    )
    found = results()
    assert (
        found["machine"]["gpu"] is None and found["machine"]["torch"] and found["settings"]["train.latent_batch"] == 8
    )
    assert found["flops"]["one-head"] < found["flops"]["mcl"] < found["flops"]["gman"]
    cell, one_head = (found["columns"][column]["fastmcl"] for column in ("mcl", "one-head"))
    assert cell["ms"] == pytest.approx(sum(cell["rounds_ms"]) / 2) and cell["watts"] is None
    assert cell["overhead"] == pytest.approx(cell["ms"] / one_head["ms"] - 1)
    assert found["columns"]["mcl"]["one graph"] == {"not_run": "it needs a CUDA device"}
    assert json.loads(Path("trace.json").read_bytes())["traceEvents"]


@pytest.mark.parametrize("command", ["step", "loss"])
def test_a_benchmark_that_dies_keeps_what_it_had_measured_and_no_path(fastmcl, monkeypatch, tmp_path, command):
    measurements = []

    def in_this_process(function, *arguments, cache=None):
        if cache is not None and len(measurements) == (3 if command == "step" else 2):
            raise FastmclError("a measuring process was killed")
        found = function(*arguments)
        if cache is not None:
            measurements.append(found)
        return found | {"allocated_mib": 100 - len(measurements)} if isinstance(found, dict) else found

    monkeypatch.setattr(f"fastmcl.bench.{command}.in_fresh_process", in_this_process)
    monkeypatch.setattr("fastmcl.bench.step.matmul_rate", lambda *_: 1e9)
    paths = [f"--set={key}={tmp_path}/mine" for key in ("data.path", "eval.features")]
    options = ["--headline", *SMALL, *paths] if command == "step" else ["--shape", "8,4,32,3,fp32"]
    fastmcl("bench", command, *options, *QUICK, status=1)
    assert str(tmp_path) not in Path("results.json").read_text()
    if command == "loss":
        assert list(results()["shapes"][0]["variants"]) == ["fastmcl", "eager"]
    else:
        one_head, mcl = results()["columns"].values()
        assert [row for row, cell in mcl.items() if cell] == ["eager fp32", "fastmcl"]
        assert mcl["fastmcl"]["overhead"] == pytest.approx(mcl["fastmcl"]["ms"] / one_head["fastmcl"]["ms"] - 1)
        assert mcl["fastmcl"]["memory_overhead"] == pytest.approx(98 / 97 - 1)


def test_ablation_leaves_out_each_fast_path_that_is_on(fastmcl):
    on = ["--set", "engine.joint_batch=true", "--set", "engine.batch_orthogonal=true"]
    out = fastmcl("bench", "step", "--ablate", *SMALL, *QUICK, *on, "--rounds", 1).out
    timed = [row for row, cell in results()["columns"]["mcl"].items() if "ms" in cell]
    assert timed == ["fastmcl", "without joint_batch", "without sub_pixel", "without batch_orthogonal"]
    assert "without triton_norm: n/a, since engine.triton_norm is off here already" in out


@pytest.mark.slow
def test_loss(fastmcl):
    assert "the PyTorch reference" in fastmcl("bench", "loss", "--shape", "8,4,32,3,fp32", *QUICK, "--rounds", 1).out
    ((*_, copy_rate, variants),) = (shape.values() for shape in results()["shapes"])
    assert variants["eager"]["copy_share"] == pytest.approx(variants["eager"]["bytes_per_second"] / copy_rate)
    assert list(variants) == ["fastmcl", "eager", "compiled", "one head"]
    for cell in variants.values():
        assert (
            cell["bytes_per_second"] == pytest.approx(3 * 12 * 32 * 4 / cell["ms"] * 1000) and cell["graph_ms"] is None
        )


@pytest.mark.slow
def test_scaling(fastmcl, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    environment = os.environ.copy()
    fastmcl("bench", "scaling", *SMALL, *QUICK, "--rounds", 1)
    assert [key for key in os.environ.keys() - environment.keys() if key.startswith("FASTMCL")] == []
    strong, weak = results()["modes"].values()
    assert [(row["ranks"], row["batch"]) for row in strong + weak] == [(1, 4), (2, 4), (1, 4), (2, 8)]
    assert weak[1]["efficiency"] == pytest.approx(weak[0]["ms"] / weak[1]["ms"]) and weak[1]["gradient_bytes"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loss", "--shape", "64x128"], "--shape takes REAL,FAKE,F,M,DTYPE"),
        (["loss", "--shape", "1,1,1,300,bf16"], "M must be at most 256"),
        (["step", "--row", "fast"], "--row must be one of"),
        (["step", "--headline", "--ablate"], "--headline chooses its own rows"),
        (["step", "--size", 50], "data.size must be"),
        (["scaling", "--ranks", 3], "does not divide among 3 ranks"),
    ],
)
def test_mistakes(fastmcl, arguments, message):
    assert message in fastmcl("bench", *arguments, "--device", "cpu", status=2).err
