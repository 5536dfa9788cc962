"""Rates, schedules and weights that change on a resume."""

import shutil
from pathlib import Path

import pytest

from fastmcl.runs.changes import Change
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from helpers.commands import last_checkpoint, settings, small_settings

RUN = RunFolder(Path("run"))
NEW = {"optimizer.lr": 0.002, "schedule.steps": 9, "loss.beta_g": 3.0, "penalty.r1": 2.0}
TO_ZERO = {"schedule.steps": 2, "generator.lr_final": 0.0, "discriminator.lr_final": 0.0}


def last(run="run"):
    return Checkpoint.load(last_checkpoint(Path(run)))


@pytest.fixture
def start(tiny):
    return ["train", *tiny, *settings({"optimizer.lr": 0.001, "train.checkpoint_every": 2}), "--resume", "run"]


def test_a_new_rate_acts_from_its_step_on(fastmcl, start):
    fastmcl(*start, "--steps", 2)
    before, moves = last().tensors["network.head.weight"], []
    for rate in (0.001, 0.004):
        shutil.copytree("run", str(rate))
        out = fastmcl("train", "--resume", rate, "--steps", 3, "--set", f"optimizer.lr={rate}").out
        moves.append(last(str(rate)).tensors["network.head.weight"] - before)
    assert moves[1].numpy() == pytest.approx(4 * moves[0].numpy(), abs=1e-6) and moves[0].abs().max() > 1e-4
    assert "optimizer.lr: 0.001 → 0.004 from step 2" in out and "rates   generator 0.004" in out
    assert last("0.004").changes == RunFolder(Path("0.004")).changes() == [Change(2, "optimizer.lr", 0.001, 0.004)]


def test_every_later_resume_ends_at_the_same_checkpoint(fastmcl, start):
    change = ["train", "--resume", "run", "--steps", 8, *settings(NEW)]
    fastmcl(*start, "--steps", 4, "--set", "train.keep_checkpoints=9")
    fastmcl(*change)
    whole = last_checkpoint(RUN.path).read_bytes()
    for kept, command in [(6, [*start, "--steps", 8]), (4, [*start, "--steps", 8]), (2, change[:3]), (2, change)]:
        for path in RUN.checkpoints()[kept // 2 :]:
            path.unlink()
        assert f"resuming from step {kept}" in fastmcl(*command).out
        assert last_checkpoint(RUN.path).read_bytes() == whole
    assert {(change.step, change.setting, change.after) for change in last().changes} == {(4, *x) for x in NEW.items()}


def test_the_first_value_comes_back_only_when_it_is_asked_for(fastmcl, start):
    fastmcl(*start, "--steps", 1)
    fastmcl(*start, "--steps", 2, "--set", "optimizer.lr=0.002")
    assert "keeps what a resume changed: optimizer.lr = 0.002" in fastmcl(*start, "--steps", 3).err
    fastmcl("train", "--resume", "run", "--steps", 4, "--set", "optimizer.lr=0.001")
    assert [(change.step, change.after) for change in last().changes] == [(1, 0.002), (3, 0.001)]


def test_a_preset_changes_nothing_by_itself(fastmcl, start):
    fastmcl(*start, "--steps", 1, "--set", "generator.lr_final=0.75")
    assert "generator.lr_final: 0.75 in the checkpoint" in fastmcl(*start, "--steps", 2, status=2).err


def test_the_path_length_penalty_and_its_state_come_and_go(fastmcl, data_for):
    small = settings(small_settings("photos") | {"penalty.path_length": 0.0, "penalty.r1": 0.0})
    fastmcl("train", "photos", *data_for("photos"), *small, "--out", "run", "--steps", 1)
    for steps, weight in ((2, 2.0), (3, 0.0)):
        fastmcl("train", "--resume", "run", "--steps", steps, "--set", f"penalty.path_length={weight}")
        assert bool(last().weights("network.path_length.")) == bool(weight)


def test_an_extension_at_a_rate_of_zero_is_refused_with_what_helps(fastmcl, start):
    fastmcl(*start, *settings(TO_ZERO), "--steps", 2)
    before, extend = last().weights("network.generator."), ["train", "--resume", "run", "--steps", 4]
    assert "Set schedule.steps = 4" in fastmcl(*extend, status=2).err
    assert fastmcl(*extend, "--set", "schedule.steps=4").err == ""
    assert not last().weights("network.generator.")["layers.0.weight"].equal(before["layers.0.weight"])


def test_a_new_run_that_outlasts_its_rate_is_told(fastmcl, start):
    assert "steps 3 to 5 cannot learn" in fastmcl(*start, *settings(TO_ZERO), "--steps", 5, "--dry-run").err


def test_fine_tuning_keeps_the_sources_average_unless_told_otherwise(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "old", "--steps", 3)
    tune = ["train", *tiny, "--init-from", "old", "--set", "train.ema=0.9999999999"]
    for steps in (2, 3):
        fastmcl(*tune, "--resume", "run", "--steps", steps)
    assert (last().config.train.ema_ramp, last().config.augment.ramp_images) == (0, 100_000)
    old, new = (last(run).tensors["average.generator.layers.0.weight"] for run in ("old", "run"))
    assert (old - new).abs().max() < 1e-8
    out = fastmcl(*tune, *settings({"train.ema_ramp": 5, "augment.ramp_images": 7}), "--dry-run").out
    assert "ema_ramp = 5\n" in out and "ramp_images = 7\n" in out
