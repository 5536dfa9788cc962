"""What callbacks hear, and how they and signals stop a script's run."""

import signal

import pytest
from api.running import resume, train

import fastmcl
from fastmcl.display import terminal
from helpers.engines import assert_same_tensors

QUICK = {"model.kind": "tutorial"}
BUSY = QUICK | {"train.log_every": 1, "train.sample_every": 2, "train.checkpoint_every": 2}
SCORED = {"eval.every": 2, "eval.features": "pixels", "eval.count": 20}
pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


class Listener(fastmcl.Callback):
    def __init__(self, fail_at=None, error=None):
        self.heard, self.fail_at, self.error = [], fail_at, error

    def hear(self, *event):
        self.heard.append(event)
        if event == self.fail_at:
            raise self.error

    def on_start(self, config, folder, step):
        self.hear("start", step)

    def on_step(self, step, total):
        self.hear("step", step)

    def on_log(self, record):
        self.hear("log", record["step"])

    def on_sheet(self, step, path):
        self.hear("sheet" if path.exists() else "no file", step)

    def on_scores(self, step, scores):
        self.hear("scores", step)

    def on_checkpoint(self, step, path):
        self.hear("checkpoint", fastmcl.open_run(path).step)

    def on_end(self, outcome):
        self.hear("end", outcome.step, outcome.finished)


def test_the_order_of_events():
    listener, logs = Listener(), []
    run = train(BUSY | SCORED | {"eval.every": 4}, callbacks=[listener, logs.append])
    assert [" ".join(map(str, event)) for event in listener.heard] == [
        "start 0", "step 1", "log 1", "step 2", "log 2", "sheet 2", "checkpoint 2", "step 3", "log 3",
        "step 4", "sheet 4", "log 4", "scores 4", "checkpoint 4", "end 4 True",
    ]  # fmt: skip
    assert logs == run.metrics


@pytest.mark.parametrize(
    "event", [("start", 0), ("step", 1), ("log", 3), ("sheet", 2), ("scores", 2), ("checkpoint", 2)], ids=str
)
def test_stopping_saves_that_very_step_and_resumes_exactly(event):
    listener = Listener(event, fastmcl.StopTraining)
    settings = BUSY | (SCORED if event[0] == "scores" else {"train.checkpoint_every": 9 if "sheet" in event else 2})
    run = train(settings, callbacks=[listener])
    assert run.step == event[1] and listener.heard[-2:] == [("checkpoint", run.step), ("end", run.step, False)]
    assert_same_tensors(resume(run.path, 4).checkpoint.tensors, train(QUICK).checkpoint.tensors)


@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_an_exception_is_raised_again_once_the_step_is_saved(error):
    other = Listener()
    with pytest.raises(error):
        train(BUSY, out="run", callbacks=[Listener(("log", 3), error), other])
    assert fastmcl.open_run("run").step == 3 and ("log", 3) in other.heard


@pytest.mark.parametrize("step", [3, 4])
def test_ctrl_c_saves_and_then_interrupts_the_script(step):
    def press(record):
        if record["step"] == step:
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(BUSY, out="run", callbacks=[press])
        assert fastmcl.open_run("run").step == step and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_closed_pipe_does_not_end_a_scripts_run(monkeypatch):
    def as_rich_does(*_, **__):
        raise SystemExit(1)

    monkeypatch.setattr(terminal.out, "print", as_rich_does)
    with pytest.warns(UserWarning, match="the display failed"):
        assert train(QUICK, display=True).step == 4


@pytest.mark.parametrize("callbacks", [print, [Listener], ["print"]])
def test_what_is_not_a_list_of_callbacks_is_refused(callbacks):
    with pytest.raises(fastmcl.UserError, match="callback"):
        train(callbacks=callbacks)
