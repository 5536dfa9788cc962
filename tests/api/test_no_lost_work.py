"""Interrupted scores, edited networks and runs that start together."""

import signal
from pathlib import Path

import pytest
from api.networks import Body, Generator
from api.running import resume, train
from torch import nn

import fastmcl
from fastmcl.evaluation.scorer import Scorer
from fastmcl.runs.folder import RunFolder
from helpers.commands import wait_until

SCORED = {"eval.every": 2, "eval.count": 20, "eval.features": "pixels"}


class Killed(BaseException):
    """Passes every handler, as a kill would."""


def history(run):
    return [(record["step"], record["generator.loss"], record.get("scores")) for record in run.metrics]


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize("ending", [KeyboardInterrupt, Killed])
def test_an_interrupted_score_is_taken_on_resume(monkeypatch, step, ending):
    whole, score = train(SCORED, out="whole"), Scorer.score_run

    def interrupted(scorer, trained):
        if trained.step == step:
            wait_until(RunFolder(Path("run"))._snapshots.joinpath(f"step-{step:010d}.safetensors").exists)
            if ending is Killed:
                raise Killed
            signal.raise_signal(signal.SIGINT)
        return score(scorer, trained)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(ending):
        patch.setattr(Scorer, "score_run", interrupted)
        train(SCORED, out="run")
    assert history(resume("run", 4)) == history(whole)
    assert Path("run/best.safetensors").read_bytes() == Path("whole/best.safetensors").read_bytes()


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, Killed])
def test_whatever_a_callback_raises_saves_the_step_whose_score_a_resume_takes(error):
    class Raising(fastmcl.Callback):
        def on_step(self, step, total):
            if step == 2:
                raise error

    with pytest.raises(error):
        train(SCORED, out="run", callbacks=[Raising()])
    assert fastmcl.open_run("run").step == 2
    assert [record["step"] for record in resume("run", 4).metrics if "scores" in record] == [2, 4]


def test_an_interrupt_before_the_first_step_ends_the_run_at_once():
    class Raising(fastmcl.Callback):
        def on_note(self, text):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(out="run", callbacks=[Raising()])
    assert not Path("run").exists()


def register(extra):
    def build(spec):
        generator = Generator(spec)
        if extra is not None:
            generator.extra = nn.Linear(1, extra)
        return generator, Body(spec)

    fastmcl.register_model("edited")(build)


@pytest.mark.parametrize(("before", "after"), [(2, None), (None, 2), (1, 3), (3, 2)])
def test_networks_that_no_longer_fit_are_refused_and_lose_nothing(before, after):
    register(before)
    train({"model.kind": "edited", "train.keep_checkpoints": 1}, out="run")
    files = {path: path.read_bytes() for path in Path("run").rglob("*.*")}
    register(after)
    with pytest.raises(fastmcl.UserError, match=r"no longer fit the checkpoint: network\.generator\.extra\.bias"):
        resume("run", 6)
    assert {path: path.read_bytes() for path in Path("run").rglob("*.*")} == files


def test_a_run_that_loses_the_race_for_the_default_folder_takes_the_next():
    class Rival(fastmcl.Callback):
        def on_note(self, text):
            Path("runs/mnist").mkdir(parents=True, exist_ok=True)

    assert train(callbacks=[Rival()]).path == Path("runs/mnist-2")
    assert not list(Path("runs/mnist").iterdir())
