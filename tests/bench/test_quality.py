import json

import numpy as np
import pytest

from fastmcl.bench import quality
from fastmcl.config.resolve import load_config
from helpers.commands import TINY, blobs, settings

SCORING = {"eval.features": "pixels", "eval.count": 40, "train.steps": 6}


@pytest.fixture
def bench(fastmcl, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "FIRST_SCORED_STEP", 2)
    np.save(tmp_path / "set.npy", blobs(40)[0])

    def run(*arguments):
        options = "--data", tmp_path / "set.npy", "--json", tmp_path / "out.json", *settings(TINY | SCORING)
        printed = fastmcl("bench", "quality", "mnist", *options, *arguments).out
        return json.loads((tmp_path / "out.json").read_text())["rows"], printed

    return run


def test_a_run_stops_at_the_distance_that_eval_would_give(bench, fastmcl, tmp_path):
    rows, _ = bench("--distance", 1e6, "--seeds", 2)
    assert [(row["reached"], row["steps"]) for row in rows.values()] == [(2, 2)] * 3
    run, options = tmp_path / "run", settings(TINY | SCORING | {"train.steps": 2, "train.seed": 1})
    fastmcl("train", "mnist", "--data", tmp_path / "set.npy", "--out", run, *options)
    fastmcl("eval", run, "--json", tmp_path / "eval.json")
    distance = json.loads((tmp_path / "eval.json").read_text())["distance"]
    assert rows["fastmcl"]["runs"][1]["curve"] == [[2, pytest.approx(distance, abs=2e-3)]]


def test_a_run_that_gives_up_gets_no_ratio(bench):
    rows, printed = bench("--distance", 1e-6, "--seeds", 1, "--row", "fastmcl", "--row", "textbook")
    assert [step for step, _ in rows["textbook"]["runs"][0]["curve"]] == [2, 4, 6]
    assert not rows["fastmcl"]["reached"] and "0 of 1" in printed and "n/a" in printed


def test_the_textbook_has_none_of_our_settings_and_the_tuned_loop_has_all_but_the_heads():
    ours = load_config("mnist", {"loss.lcnn_real": 0.1, "generator.lr": 0.01, "train.batch": 32})
    textbook, tuned = (quality.row_config(ours, row, 0).flat() for row in ("textbook", "tuned"))
    assert {key for key, value in ours.flat().items() if tuned[key] != value} == {"model.heads"}
    expected = {"model.heads": 1, "loss.lcnn_real": 0, "generator.lr": "auto", "optimizer.lr": 2e-4, "train.batch": 64}
    assert expected.items() <= textbook.items() and textbook["optimizer.orthogonalise"] == "none"


@pytest.mark.parametrize(("distance", "step"), [(10.1, 1100), (22.5, 1500), (1000, 2000)])
def test_scoring_grows_denser_near_the_target(distance, step):
    assert quality.next_scored_step(1000, distance, 10) == pytest.approx(step, abs=1)


def test_a_conditional_run_is_refused(fastmcl):
    assert "unconditional" in fastmcl("bench", "quality", "mnist-conditional", "--distance", 1, status=2).err
