import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fastmcl import open_run
from fastmcl.evaluation import kept_scores, report
from fastmcl.evaluation.kept_scores import read_kept
from fastmcl.evaluation.names import format_score
from fastmcl.runs.folder import RunFolder
from helpers.commands import blobs, last_checkpoint, settings

PIXELS = "--features", "pixels", "--count", 20, "--json", "scores.json"
RUN = RunFolder(Path("run"))


def distance():
    return json.loads(Path("scores.json").read_bytes())["distance"]


def kept():
    return list(read_kept(RUN, lambda line: None).values())


@pytest.fixture(autouse=True)
def run(fastmcl, tiny, monkeypatch):
    monkeypatch.setattr(report, "curves", lambda by_axis: b"")
    monkeypatch.setattr(report, "_heads", lambda *arguments: "")
    fastmcl("train", *tiny, "--out", "run", "--steps", 4, "--set", "train.checkpoint_every=2")


def test_the_report_shows_each_step_and_set_apart_and_a_repeat_adds_nothing(fastmcl):
    np.save("<i>.npy", 255 - blobs(30)[0])
    distances = []
    for command in (["run"], ["run", "--step", 2], ["run", "--data", "<i>.npy"], [last_checkpoint(RUN.path)]):
        assert "evaluations/step-" in fastmcl("eval", *command, *PIXELS).out
        distances.append(distance())
    assert sorted(result.scores["distance"] for result in kept()) == sorted(distances[:3])
    fastmcl("report", "run")
    page = Path("run/report.html").read_text()
    assert all(f"<td>{format_score(value)}</td>" in page for value in distances)
    assert page.count("<h3>Against") == page.count("<figcaption>Closest pairs of run at step 4") == 2
    assert "&lt;i&gt;.npy" in page and "<i>" not in page and "None yet" not in page


def test_a_run_that_is_training_is_scored_and_none_of_its_files_change(fastmcl):
    before = {path: path.read_bytes() for path in RUN.path.rglob("*") if path.is_file()}
    with RUN.locked():
        fastmcl("eval", "run", *PIXELS)
    assert len(kept()) == 1 and all(path.read_bytes() == content for path, content in before.items())
    shutil.copy(last_checkpoint(RUN.path), "run/a-stranger.safetensors")
    assert "wrote" not in fastmcl("eval", "run/a-stranger.safetensors", *PIXELS, "--data", "blobs.npz").out


def test_a_resume_keeps_them_but_for_the_steps_that_it_undoes(fastmcl):
    for step in (2, 4):
        fastmcl("eval", "run", "--step", step, *PIXELS)
    last_checkpoint(RUN.path).unlink()
    fastmcl("train", "--resume", "run", "--steps", 6)
    Path("run/evaluations/step-torn.json").write_text("{")
    assert [result.step for result in kept()] == [2] and len([*RUN.path.glob("evaluations/*.png")]) == 2
    err = fastmcl("report", "run").err
    assert "has since undone" in err and "cannot be read" in err


def test_a_read_only_run_still_gives_its_scores(fastmcl, monkeypatch):
    def refuse(lock):
        raise OSError(errno.EROFS, "Read-only file system")

    def locked(path):
        monkeypatch.setattr("filelock.FileLock.acquire", refuse)  # Permissions would not stop root.
        return real_lock(path)

    real_lock = kept_scores.locked
    monkeypatch.setattr(kept_scores, "locked", locked)
    result = fastmcl("eval", "run", *PIXELS, "--pairs", "pairs.png")
    assert "not kept in the run" in result.err and "Read-only" in result.err and not kept()
    assert format_score(distance()) in result.out and Path("pairs.png").exists()


def test_the_report_takes_a_best_step_that_an_earlier_version_logged_without_kid(fastmcl):
    fastmcl(
        "train",
        "--resume",
        "run",
        "--steps",
        6,
        *settings({"eval.every": 1, "eval.count": 20, "eval.features": "pixels"}),
    )
    records = RUN.metrics()
    del records[-2]["scores"]["kernel_distance"]
    records[-2]["scores"]["distance"] = 0
    RUN.metrics_file.write_text("".join(json.dumps(record) + "\n" for record in records))
    fastmcl("report", "run")
    assert f"{format_score(records[-1]['scores']['kernel_distance'])} (–)" in Path("run/report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*too few")
def test_python_leaves_its_scores_too_and_no_output_may_replace_them(fastmcl):
    scores = open_run("run").evaluate(features="pixels", count=20)
    ((path, result),) = read_kept(RUN, pytest.fail).items()
    assert result.scores["distance"] == scores["distance"]
    assert "belongs to the run" in fastmcl("sample", "run", "--out", path.with_suffix(".png"), status=2).err
