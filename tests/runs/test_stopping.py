"""Stop signals and failing output, in this process. test_real_processes.py has what needs real ones."""

import errno
import io
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fastmcl.display import outlet, progress
from fastmcl.engine.engine import Engine
from fastmcl.errors import STOPPED_STATUS
from fastmcl.evaluation.scorer import Scorer
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, step_of
from helpers.commands import settings, wait_until

RUN = RunFolder(Path("run"))
SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "XCPU")]


def saved_steps():
    return [*map(step_of, RUN.checkpoints())]


@pytest.fixture(autouse=True)
def own_handlers():
    """A signal that fastmcl misses fails the test, and does not end pytest."""

    def missed(number, frame):
        pytest.fail(f"signal {number} was not caught")

    before = {number: signal.signal(number, missed) for number in SIGNALS}
    yield missed
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def at_step_3(monkeypatch):
    def arrange(*numbers):
        step = Engine.step

        def signalling(engine):
            step(engine)
            if engine.steps_done == 3:
                for number in numbers:
                    signal.raise_signal(number)

        monkeypatch.setattr(Engine, "step", signalling)

    return arrange


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_sent_twice_saves_its_step_and_a_later_one_changes_nothing(fastmcl, tiny, at_step_3, number):
    at_step_3(number, number)
    out = fastmcl("train", *tiny, "--out", "run", "--steps", 9, status=STOPPED_STATUS).out
    assert f"stopped by {number.name} and saved at step 3" in out and saved_steps() == [3]
    for later in SIGNALS:  # Between the command's end and the process's.
        signal.raise_signal(later)


def test_a_finished_run_leaves_the_handlers(fastmcl, tiny, own_handlers):
    fastmcl("train", *tiny, "--out", "run", "--steps", 1)
    assert {signal.getsignal(number) for number in SIGNALS} == {own_handlers}


def test_nohup_keeps_a_run_going(fastmcl, tiny, at_step_3):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step_3(signal.SIGHUP)
    assert "finished at step 5" in fastmcl("train", *tiny, "--out", "run", "--steps", 5).out


def test_a_stop_that_cannot_save_is_not_status_75(fastmcl, tiny, at_step_3, monkeypatch):
    Path("in-the-way").touch()
    save = Checkpoint.save
    monkeypatch.setattr(Checkpoint, "save", lambda checkpoint, path: save(checkpoint, Path("in-the-way", path.name)))
    at_step_3(signal.SIGTERM)
    result = fastmcl("train", *tiny, "--out", "run", status=2)
    assert "No checkpoint had been written" in result.err and "saved" not in result.out


def test_scoring_comes_after_its_checkpoint_and_gives_way_to_a_signal(fastmcl, tiny, monkeypatch):
    def endless(scorer, trained):
        wait_until(lambda: saved_steps() == [3], timeout=30)
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the scoring went on")

    monkeypatch.setattr(Scorer, "score_run", endless)
    scored = settings({"eval.every": 3, "eval.count": 40, "eval.features": "pixels"})
    result = fastmcl("train", *tiny, "--out", "run", *scored, status=STOPPED_STATUS)
    assert "saved at step 3" in result.out and "cut the scoring of step 3 short" in result.err
    assert [record["step"] for record in RUN.metrics()] == [3]


@pytest.mark.parametrize("code", [errno.EPIPE, errno.EIO, errno.ENOSPC], ids=errno.errorcode.get)
def test_output_that_fails_costs_no_step(fastmcl, tiny, monkeypatch, code):
    class Failing(io.StringIO):
        def write(self, text):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(sys, "stdout", Failing())
    fastmcl("train", *tiny, "--out", "run", "--steps", 4, "--set", "train.log_every=1")
    assert saved_steps() == [4]


def test_a_fault_in_the_display_costs_no_step(fastmcl, tiny, monkeypatch):
    monkeypatch.setattr(progress, "_percentages", lambda shares: 1 / 0)
    with pytest.warns(UserWarning, match="the display failed"):
        fastmcl("train", *tiny, "--out", "run", "--steps", 4, "--set", "train.log_every=1")
    assert saved_steps() == [4]


def test_a_log_that_cannot_be_written_ends_the_run_with_its_step_saved(fastmcl, tiny, monkeypatch):
    step = Engine.step

    def spoiled(engine):
        step(engine)
        if engine.steps_done == 3:
            RUN.metrics_file.unlink()
            RUN.metrics_file.mkdir()

    monkeypatch.setattr(Engine, "step", spoiled)
    err = fastmcl("train", *tiny, "--out", "run", "--set", "train.log_every=1", status=2).err
    assert "cannot write run/metrics.jsonl" in err and saved_steps() == [3]


@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_reader_gets_everything_in_order_and_holds_nothing_up(blocking):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, blocking)
    lines = [f"{number:0999d}\n" for number in range(500)]  # Several times what a pipe holds.
    with os.fdopen(ours) as reader, os.fdopen(theirs, "w") as writer, closing(outlet.Outlet(writer)) as stream:
        stream.writelines(lines)
        assert [reader.readline() for _ in lines] == lines
