"""No command writes over an input, or over a file that a run keeps."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastmcl.errors import UserError
from fastmcl.evaluation.evaluate import Evaluation
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.outputs import check_output
from helpers.commands import blobs, last_checkpoint

PIXELS = ["--features", "pixels", "--count", 20]


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def run(fastmcl, tiny):
    np.save("set.npy", blobs(24)[0])
    fastmcl("train", *tiny, "--data", "set.npy", "--out", "run", "--steps", 2)
    shutil.copytree("run", "other")
    return Path("run")


def test_every_command_refuses_before_its_work_and_changes_nothing(fastmcl, tiny, run, monkeypatch):
    checkpoint = last_checkpoint(run)
    Path("soft.npy").symlink_to("set.npy")
    Path("hard.npy").hardlink_to("set.npy")
    Path("alias").symlink_to("other")
    Path("real.png").hardlink_to("run/real.png")
    Path("page.html").symlink_to("other/config.toml")
    shutil.copy(checkpoint, "renamed.pt2")
    Path("notes.json").write_text("not results")
    os.mkfifo("pipe.json")
    for owner, method in ((TrainedRun, "generate"), (Evaluation, "of_run"), (Evaluation, "of_samples")):
        monkeypatch.setattr(owner, method, lambda *arguments: pytest.fail("the work began"))
    before = everything()
    for *command, cause in [
        ("sample", run, "--out", "set.npy", "overwrite the data"),
        ("sample", checkpoint, "--out", "soft.npy", "overwrite the data"),
        ("sample", run, "--out", "other/../hard.npy", "overwrite the data"),
        ("sample", run, "--out", "real.png", "belongs to the run"),
        ("sample", run, "--out", "alias/real.png", "belongs to the run"),
        ("sample", run, "--out", "other/samples/step-0000002000.png", "belongs to the run"),
        ("sample", run, "--out", "other/snapshots/more", "belongs to the run"),
        ("sample", run, "--out", "set.npy/a.png", "is not a folder"),
        ("sample", run, "--out", "walk.mp4", "--out must be"),
        ("export", run, "--out", "renamed.pt2", "is a checkpoint"),
        ("report", run, "--out", "page.html", "belongs to the run"),
        ("eval", run, "--json", checkpoint, "belongs to the run"),
        ("eval", run, "--json", "other/best.safetensors", "belongs to the run"),
        ("eval", run, "--json", "notes.json", "is not JSON"),
        ("eval", run, "--json", "pipe.json", "not an ordinary file"),
        ("eval", "--samples", "set.npy", "--data", "blobs.npz", "--json", "blobs.npz", "is not JSON"),
        ("bench", "loss", "--json", "other/metrics.jsonl", "belongs to the run"),
        ("train", *tiny, "--out", "other/tensorboard", "belongs to the run"),
    ]:
        assert cause in fastmcl(*command, status=2).err, command
    assert everything() == before and not Path("walk.mp4").exists()


def test_earlier_results_are_replaced_even_in_the_runs_folder(fastmcl, run):
    for _ in range(2):
        fastmcl("sample", run, "--out", "run/samples/mine.png")
        fastmcl("sample", run, "--out", "mine.npy")
        fastmcl("eval", run, *PIXELS, "--json", "run/scores.json")
    fastmcl("sample", run, "--count", 2, "--out", "truncation-0.5")


def test_the_data_is_guarded_where_it_has_moved_to(fastmcl, run):
    Path("set.npy").rename("moved.npy")
    fastmcl("train", "--resume", run, "--data", "moved.npy", "--steps", 3)
    assert (
        "overwrite the data"
        in fastmcl("sample", run / "checkpoints" / "step-0000000002.safetensors", "--out", "moved.npy", status=2).err
    )


def test_a_folder_of_data_gains_and_loses_nothing(run):
    Path("pictures/cats").mkdir(parents=True)
    Path("elsewhere").mkdir()
    for name in ("elsewhere/a.png", "pictures/cats/b.json"):
        Path(name).touch()
    Path("pictures/linked").symlink_to("../elsewhere")
    Path("pictures/cats/loop").symlink_to("..")
    for out in (
        "pictures/new.png",
        "pictures/birds",
        "pictures/dataset.json",
        "pictures/cats/b.json",
        "elsewhere/a.png",
    ):
        with pytest.raises(UserError, match=r"an input|the data itself"):
            check_output(Path(out), "pictures")
    for out in ("scores.json", "report.html", "run/mine.png"):
        check_output(Path(out), ".")
    check_output(Path("set.npy"), "pictures", None, "")
