"""`fastmcl.train` in a notebook's state, with a task of one's own, and on a system that lacks parts of POSIX."""

import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from api.running import resume, train

import fastmcl
from fastmcl.engine import Adam, Phase, Recipe
from fastmcl.tasks.mcl import MclTask
from helpers.commands import finish, last_checkpoint, start


@contextmanager
def switched(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


STATES = {
    "float64": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
    "default device": lambda: switched(torch.set_default_device, "meta", None),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "matmul": lambda: switched(torch.set_float32_matmul_precision, "medium", "highest"),
    "warn only": lambda: switched(lambda on: torch.use_deterministic_algorithms(on, warn_only=on), True, False),
    "no oneDNN": lambda: switched(lambda on: setattr(torch.backends.mkldnn, "enabled", on), False, True),
}


def torch_state():
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_float32_matmul_precision(),
        torch.get_deterministic_debug_mode(),
        torch.backends.mkldnn.enabled,
        torch.get_rng_state().numpy().tobytes(),
    ]


def test_torchs_global_state_neither_counts_nor_changes():
    usual = last_checkpoint(train(out="usual").path).read_bytes()
    torch.manual_seed(5)
    with ExitStack() as stack:
        for state in STATES.values():
            stack.enter_context(state())
        before = torch_state()
        train(out="run", settings={"train.steps": 2})
        resume("run", 4)
        assert torch_state() == before
    assert last_checkpoint(Path("run")).read_bytes() == usual


def test_paths_are_expanded_and_checked(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("mine.toml").write_text('base = "mnist"')
    assert train(preset=Path("~/mine.toml"), out="~/run").path == tmp_path / "run"
    with pytest.raises(fastmcl.UserError, match="the path for out is empty"):
        train(out="")


def test_dead_heads_are_warned_of_without_the_display(monkeypatch):
    monkeypatch.setattr("fastmcl.training.dead_heads.STEPS_TO_SETTLE", 0)
    monkeypatch.setattr("fastmcl.training.dead_heads.STEPS_TO_JUDGE", 1)
    with pytest.warns(UserWarning, match="of 40 heads have died by step 4"):  # Its 32 samples cannot use them all.
        train({"model.heads": 40, "loss.experts": 1})


@fastmcl.register_task("shrink")
class Shrink(fastmcl.Task):
    heads = None

    def networks(self, spec, new_head):
        return {"generator": self.family.build(spec)[0]}

    def recipe(self, context):
        def loss(step, stored):
            fake = context.networks["generator"](torch.randn(len(stored), context.noise_size))
            return context.config.loss.gamma * fake.square().mean(), {}

        phase = Phase("fit", ("generator",), context.batches.draw, loss)
        adam = Adam(0.0125, (context.config.optimizer.beta1, 0.99))
        return Recipe(context.networks, {"generator": adam}, [phase], context.batches)


SHRINK = {"train.recipe": "shrink", "loss.gamma": 0.5, "optimizer.beta1": 0.25, "penalty.r1": 0.0}


@pytest.mark.parametrize(
    "setting", [{"optimizer.lr": 0.5}, {"augment.adaptive": True}, {"train.ema": 0.5}, {"model.conditional": True}]
)
def test_a_setting_that_a_task_never_reads_is_refused(setting):
    with pytest.raises(fastmcl.UserError, match=f"the task shrink does not use {next(iter(setting))}\\."):
        train(SHRINK | setting, out="run")
    assert not Path("run").exists()


def test_the_first_lines_tell_what_a_task_does_and_a_resume_changes_only_that(capsys):
    train(SHRINK, out="run", display=True)
    out = capsys.readouterr().out
    assert "rates   generator 0.0125; EMA off" in out and "EMA on" not in out and "generated" not in out
    assert "generator.lr_schedule" in out.partition("shrink does not use")[2] and "loss.gamma" not in out
    with pytest.raises(fastmcl.UserError, match=r"does not use optimizer\.lr"):
        fastmcl.train(resume="run", settings={"train.steps": 5, "optimizer.lr": 0.5}, display=False)
    assert fastmcl.train(resume="run", settings={"train.steps": 5, "loss.gamma": 2.0}, display=False).step == 5


def test_a_presets_augmentation_is_named_as_unused_and_the_run_opens(capsys):
    run = train(SHRINK | {"penalty.path_length": 0.0}, preset="photos", display=True)
    assert "augment.adaptive" in capsys.readouterr().out.partition("shrink does not use")[2]
    assert run.sample(2).shape == (2, 8, 8, 3)


def test_a_task_that_builds_on_ours_takes_all_its_settings_and_trains_alike():
    fastmcl.register_task("heir")(type("Heir", (MclTask,), {"__module__": __name__}))
    given = {"optimizer.lr": 0.01, "generator.lr_final": 0.5, "loss.alpha": 0.3, "penalty.r1": 1.0, "train.ema": 0.5}
    given |= {"augment.probability": 0.5, "model.conditional": True, "schedule.balance_final": 0.5}
    ours, theirs = (train(given | {"train.recipe": name}).checkpoint.tensors for name in ("mcl", "heir"))
    assert all(tensor.equal(theirs[name]) for name, tensor in ours.items())


WITHOUT_POSIX = """
import mmap, os, signal, sys, filelock, torch
for module, names in {
    signal: "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU", os: "sysconf O_DIRECTORY sched_getaffinity", mmap: "MADV_DONTNEED"
}.items():
    for name in names.split():
        vars(module).pop(name, None)
sys.modules.update(dict.fromkeys(["resource", "fcntl", "pwd", "termios", "triton"]))
from fastmcl.cli.app import main
main()
"""


def test_it_trains_without_what_windows_lacks(tiny):
    arguments = ["train", *tiny, "--steps", 1, "--set", "data.placement=stream"]
    assert "finished at step 1" in finish(start(sys.executable, "-c", WITHOUT_POSIX, *arguments)).out
