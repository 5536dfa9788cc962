"""A run's methods check and expand what the commands do, whatever state the caller has left torch in."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from fastmcl import UserError, open_run
from helpers.commands import blobs
from helpers.untrained import untrained

pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


def test_what_a_command_refuses_is_refused():
    run = open_run(untrained("mnist"), "cpu")
    for call, cause in [
        (lambda: run.sample(10**15), "of memory"),
        (lambda: run.sample(2.5), "a whole number; got 2.5"),
        (lambda: run.sample(seed=-1), "--seed must be from 0"),
        (lambda: run.sample(head=0.5), "--head must be from"),
        (lambda: run.save_samples(""), "expected a path"),
        (lambda: run.interpolate("1,2", frames=10.5), "a whole number; got 10.5"),
        (lambda: run.project(blobs(1)[0], steps=0), "--steps must be"),
        (lambda: run.evaluate(count=0), "--count must be from 20"),
        (lambda: run.evaluate(seed=-1), "--seed must be"),
        (lambda: run.evaluate(pairs="pairs.jpg"), "ends in .png"),
        (lambda: open_run(run.path, step="1"), "--step must be"),
    ]:
        with pytest.raises(UserError, match=cause):
            call()


def test_frames_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("fastmcl.runs.host_memory.host_capacity", lambda: 10**8)
    with pytest.raises(UserError, match="use save_interpolation"):
        open_run(untrained("mnist"), "cpu").interpolate("1,2", frames=10**6)


def test_every_path_may_start_at_home(monkeypatch):
    home = Path("home").absolute()
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    untrained("mnist", name=home / "run.safetensors")
    run = open_run("~/run.safetensors", "cpu")
    run.save_samples("~/a.npy", 20, save_latents="~/z.npz")
    run.save_interpolation("~/a.gif", latents="~/z.npz", frames=20)
    run.save_samples("~/one.png", seeds=1)
    run.project("~/one.png", "~/found.png", steps=1)
    run.evaluate(data="~/a.npy", features="pixels", count=20, pairs="~/pairs.png")
    assert list(Path().iterdir()) == [Path("home")]
    assert {"a.gif", "found.npz", "pairs.png"} < {path.name for path in home.iterdir()}


@contextmanager
def a_notebooks_state():
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
            yield
            assert torch.get_default_dtype() == torch.float64 and torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")


def test_results_neither_depend_on_torchs_global_state_nor_change_it():
    path, images = untrained("mnist"), blobs(20)[0]

    def results():
        run = open_run(path, "cpu")
        distance = run.evaluate(data=images, features="pixels", count=20)["distance"]
        drawn = run.sample(3), run.sample(seeds=3), run.interpolate("1,2", frames=3)
        return *drawn, run.project(images[0], steps=8).pictures, distance, next(run.generator.parameters()).numpy()

    expected, random_state = results(), torch.get_rng_state()
    with a_notebooks_state():
        found = results()
    assert all(map(np.array_equal, found, expected)) and found[-1].dtype == np.float32
    assert torch.equal(torch.get_rng_state(), random_state)
