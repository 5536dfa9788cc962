import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastmcl import open_run
from fastmcl.bench.reproduce.sweep import swept_values
from helpers.commands import settings, small_settings

SCORED = settings({"eval.features": "pixels", "eval.count": 40})


def test_values_are_toml_or_text():
    assert swept_values(["a.b=1, 2.5", "c.d=hinge,bce", "e.f=[4, 8],16", "g.h=auto,1"]) == {
        "a.b": [1, 2.5], "c.d": ["hinge", "bce"], "e.f": [[4, 8], 16], "g.h": ["auto", 1],
    }  # fmt: skip


def test_the_printed_command_continues_the_best_and_the_sweep_still_repeats(fastmcl, tiny):
    command = ["sweep", *tiny, *SCORED, "--vary", "optimizer.lr=1e-9,0.01,1e30", "--seeds", 2, "--steps", 3]
    said = fastmcl(*command).out
    results = json.loads(Path("runs/sweep/results.json").read_bytes())
    *rows, diverged = results["rows"]
    assert "(2 diverged)" in said and all(run["diverged"] for run in diverged["runs"])
    best = min(rows, key=lambda row: np.mean([run["scores"]["distance"] for run in row["runs"]]))
    seed = min(best["runs"], key=lambda run: run["scores"]["distance"])["seed"]

    copy, resume = map(shlex.split, said[said.index("cp -r") :].split("&&"))
    shutil.copytree(*copy[2:])
    fastmcl(*resume[1:])
    continued = open_run(copy[3])
    assert (continued.step, continued.config.train.seed) == (6, seed)
    assert continued.config.optimizer.lr == best["settings"]["optimizer.lr"]
    fastmcl(*command)
    assert json.loads(Path("runs/sweep/results.json").read_bytes())["rows"] == results["rows"]


def test_a_timed_preset_keeps_to_its_time_and_to_the_datas_size(fastmcl, data_for):
    small = {key: value for key, value in small_settings("quick").items() if key != "data.size"}
    command = ["sweep", "quick", *data_for("quick"), *settings(small), *SCORED, "--minutes", 0.002]
    for _ in range(2):
        fastmcl(*command)
        (run,) = map(open_run, Path("runs/sweep/runs").iterdir())
        assert run.config.data.size == 16 and run.step == run.config.schedule.steps < 1000


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["ring", "--vary", "model.heads"], "--vary takes"),
        (["ring", "--vary", "model.head=1,2"], "the nearest is 'model.heads'"),
        (["ring", "--vary", "model.heads=1,0"], "model.heads must be"),
        (["ring", "--vary", "model.heads=1,2", "--set", "model.heads=3"], "both varied and set"),
        (["ring", "--score", "memory"], "ranks the runs"),
        (["quick"], "give --data PATH"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_any_run(fastmcl, arguments, said):
    assert said in " ".join(fastmcl("sweep", *arguments, status=2).err.split()) and not Path("runs").exists()
