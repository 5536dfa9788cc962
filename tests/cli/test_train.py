import os
import pty
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmcl.config.resolve import load_config
from fastmcl.data.builtin import RING_CENTRES, RING_SIGMA, ring_points
from fastmcl.data.dataset import Dataset
from fastmcl.display.progress import Display
from fastmcl.engine.engine import Engine
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from fastmcl.training.callbacks import Callbacks
from fastmcl.training.dead_heads import DeadHeads
from helpers.commands import FASTMCL, finish, last_checkpoint, settings, start


def test_a_run_says_what_is_on_and_fills_its_folder(fastmcl, tiny):
    every = {"train.log_every": 2, "train.sample_every": 4, "train.checkpoint_every": 2, "train.keep_checkpoints": 2}
    out = fastmcl("train", *tiny, "--steps", 7, *settings(every)).out
    assert out.startswith("device  cpu (no GPU in use)\nengine  PyTorch reference loss, fp32, torch.compile off, CUDA")
    assert "step 4/7" in out and "images/s" in out and "| heads " in out and "\x1b" not in out

    run = RunFolder(Path("runs/mnist"))
    assert [path.name for path in run.checkpoints()] == [f"step-000000000{step}.safetensors" for step in (6, 7)]
    assert sorted(path.name for path in run.samples.iterdir()) == ["step-0000000004.png", "step-0000000007.png"]
    assert [record["step"] for record in run.metrics()] == [2, 4, 6, 7]
    record = run.metrics()[-1]
    assert record["ms_per_step"] > 0 and record["nvml_process_mib"] is None
    assert sum(record["discriminator.share"]) == pytest.approx(1)
    assert Checkpoint.load(run.checkpoints()[-1]).config == load_config(run.config_file, {"data.path": "(local path)"})
    first_real = np.asarray(Image.open(run.path / "real.png"))[:16, :16, None]
    assert np.array_equal(first_real, np.load("blobs.npz")["images"][0])


def test_a_folder_is_never_overwritten(fastmcl, tiny):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("keep")
    assert "already exists" in fastmcl("train", *tiny, "--out", "mine", status=2).err
    assert "is not a run" in fastmcl("train", *tiny, "--resume", "mine", status=2).err
    assert [path.name for path in Path("mine").iterdir()] == ["notes.txt"]
    for _ in range(2):
        fastmcl("train", *tiny, "--steps", 1)
    assert sorted(path.name for path in Path("runs").iterdir()) == ["mnist", "mnist-2"]


def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(fastmcl, tiny, monkeypatch):
    step = Engine.step

    def spoiled(engine):
        if engine.steps_done == 5:
            engine.recipe.networks["head"].bias.data[0] = float("nan")
        step(engine)

    monkeypatch.setattr(Engine, "step", spoiled)
    err = fastmcl("train", *tiny, "--out", "run", "--steps", 20, "--set", "train.checkpoint_every=4", status=1).err
    assert "the loss is not finite at step 6" in err and "step-0000000004.safetensors" in err
    checkpoint = Checkpoint.load(last_checkpoint(Path("run")))
    assert checkpoint.step == 4 and checkpoint.non_finite() is None


def test_the_ring_finds_all_its_modes(fastmcl):
    fastmcl("train", "ring", "--out", "run", "--device", "cpu")
    fastmcl("sample", "run", "--count", 4000, "--out", "points.npy")
    near = np.linalg.norm(np.load("points.npy")[:, None] - RING_CENTRES, axis=2) < 3 * RING_SIGMA
    assert (near.mean(axis=0) >= 0.01).all() and near.any(axis=1).mean() >= 0.85
    colours = np.unique(np.asarray(Image.open("run/samples/step-0000004000.png").convert("RGB")).reshape(-1, 3), axis=0)
    assert (np.ptp(colours, axis=1) > 100).sum() > 8

    # One head can find every mode too, so the heads must also have taken a mode each.
    points = ring_points(per_mode=100)
    experts = TrainedRun.open("run").real_experts(Dataset({"points": points}), np.arange(len(points)))
    modes = np.linalg.norm(points[:, None] - RING_CENTRES, axis=2).argmin(axis=1)
    shares = np.stack([np.bincount(experts[modes == mode], minlength=8) / 100 for mode in range(8)])
    assert sorted(shares.argmax(axis=1)) == list(range(8)) and shares.max(axis=1).min() >= 0.9


def test_dead_heads_are_reported_once_and_not_at_the_start(capsys):
    watcher = DeadHeads(Callbacks([Display()]))
    for step, shares in enumerate([[1, 0, 0], [1, 0, 0], [0.4, 0.3, 0.3], [0.5, 0, 0.5], [0.5, 0, 0.5]], start=1):
        watcher.on_log({"step": 100 * step, "discriminator.share": shares})
    (warning,) = capsys.readouterr().err.splitlines()
    assert "1 of 3 heads have died by step 400 (head 1)" in warning


def test_a_terminal_gets_the_live_display(tiny):
    ours, theirs = pty.openpty()
    command = [*FASTMCL, "train", *map(str, tiny), "--steps", "150", "--set", "train.log_every=5"]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm-256color"})
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.wait() == 0
    assert all(part in shown.decode() for part in ("━", "images/s", " left", "heads", "finished at step 150"))
    assert b" | " not in shown


def test_an_ascii_locale_does_not_stop_a_run(tiny):
    process = start(*FASTMCL, "train", *tiny, "--steps", 1, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert "finished at step 1" in finish(process).out


def test_profiling_shows_the_phases_and_does_not_change_the_run(fastmcl, tiny):
    out = fastmcl("train", *tiny, "--out", "profiled", "--steps", 3, "--profile").out
    assert all(part in out for part in ("generator: backward", "communication", "aten::convolution_backward"))
    fastmcl("train", *tiny, "--out", "plain", "--steps", 3)
    assert last_checkpoint(Path("profiled")).read_bytes() == last_checkpoint(Path("plain")).read_bytes()
