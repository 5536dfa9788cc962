"""`--minutes`, on a clock that only steps move."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastmcl import open_run
from fastmcl.engine.engine import Engine
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import last_checkpoint, settings
from helpers.engines import assert_same_tensors


@pytest.fixture
def clock(monkeypatch):
    """A phase takes half a second, and R1 four seconds."""
    clock, step = SimpleNamespace(now=0.0), Engine.step
    clock.perf_counter = lambda: clock.now

    def slow(engine):
        clock.now += sum(4 if phase.name == "r1" else 0.5 for phase in engine.recipe.due(engine.steps_done))
        step(engine)

    monkeypatch.setattr(Engine, "step", slow)
    for module in ("session", "time_limit"):
        monkeypatch.setattr(f"fastmcl.training.{module}.time", clock)
    return clock


@pytest.mark.parametrize("lazy", [{}, {"penalty.r1": 1.0, "penalty.r1_every": 8}])
def test_it_ends_on_time_as_the_run_of_that_many_steps(fastmcl, tiny, clock, lazy):
    fastmcl("train", *tiny, *settings(lazy), "--minutes", 1, "--out", "timed")
    assert clock.now == pytest.approx(60, rel=0.1)
    steps = open_run("timed").config.train.steps
    fastmcl("train", *tiny, *settings(lazy | {"schedule.steps": steps}), "--steps", steps, "--out", "counted")
    assert_same_tensors(*(Checkpoint.load(last_checkpoint(Path(run))).tensors for run in ("timed", "counted")))


def test_the_same_command_resumes_exactly_and_steps_extend(fastmcl, tiny, clock):
    command = "train", *tiny, "--set", "train.checkpoint_every=4", "--resume", "run"
    fastmcl(*command, "--minutes", 0.15)
    last = last_checkpoint(Path("run"))
    whole = last.read_bytes()
    last.unlink()
    fastmcl(*command, "--minutes", 0.15)
    assert last.read_bytes() == whole
    assert "give --steps" in fastmcl(*command, "--minutes", 1, status=2).err
    fastmcl(*command, "--steps", 12)
    assert open_run("run").step == 12


def test_a_dry_run_leaves_the_steps_open(fastmcl):
    printed = tomllib.loads(fastmcl("train", "ring", "--minutes", 2, "--dry-run").out)
    assert (printed["train"]["minutes"], printed["train"]["steps"], printed["schedule"]["steps"]) == (2, "auto", "auto")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--minutes", 1, "--steps", 5], "not both"),
        (["--minutes", -1], "train.minutes must be"),
        (["--minutes", "nan"], "train.minutes must be"),
        (["--minutes", 0], "--minutes must be above 0"),
        (["--set", "train.steps=auto"], "needs --minutes"),
    ],
)
def test_a_wrong_length_is_refused(fastmcl, options, message):
    assert message in fastmcl("train", "ring", *options, status=2).err
