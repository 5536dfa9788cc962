"""Points are standardised for training, and all that the user sees is in their own units."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from api.running import resume, train

import fastmcl
from fastmcl.data.normalise import point_units
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from fastmcl.tasks.real_data import load_real_data
from helpers.engines import assert_same_tensors

LABELS = np.arange(200) % 4
CORNERS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
# Multiples of 1/256, so that float32 holds them exactly in both units.
POINTS = (CORNERS[LABELS] + np.random.default_rng(0).integers(-20, 20, (200, 2)) / 256).astype(np.float32)
SCALE, OFFSET = 1024, np.array([4096, -64], np.float32)
RELEASED_RING = Path(__file__).parents[1] / "runs/released/format-1-ring.safetensors"


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    """Drawing them would take most of these tests' time."""
    monkeypatch.setattr("fastmcl.training.previews.sample_grid", lambda *_: b"")


@pytest.fixture
def runs():
    settings = {"model.kind": "points", "model.heads": 8, "optimizer.lr": 0.03, "train.steps": 10}
    return [train(settings, (points, LABELS), "ring") for points in (POINTS, POINTS * SCALE + OFFSET)]


def test_the_units_are_powers_of_two_and_a_constant_coordinate_is_kept():
    assert point_units(POINTS) == ((), ())
    assert point_units(POINTS * [1000, 0.001] + [4096, 0]) == ((4096, 0), (1024, 1 / 1024))
    centre, scale = point_units(np.full((9, 1), 7.25, np.float32))
    assert centre == (7.25,) and 0 < scale[0] < 1e-5


def test_a_scaled_set_trains_alike_and_is_sampled_in_its_own_units(runs):
    plain, scaled = runs
    assert_same_tensors(scaled.checkpoint.tensors, plain.checkpoint.tensors)
    assert_same_tensors(*(resume(run.path, 12).checkpoint.tensors for run in runs))
    assert np.array_equal(scaled.sample(9), plain.sample(9) * SCALE + OFFSET)
    noise = torch.randn(5, 6)
    expected = plain.generator(noise) * SCALE + torch.tensor(OFFSET)
    assert torch.equal(fastmcl.load_generator(scaled.path, step=10)(noise), expected)
    scaled.export("generator.pt2")
    torch.testing.assert_close(torch.export.load("generator.pt2").module()(noise), expected)


def test_scores_and_heads_do_not_depend_on_the_sets_units(runs):
    plain, scaled = (run.evaluate(count=100) for run in runs)
    assert scaled["distance"] == pytest.approx(plain["distance"], rel=1e-3)
    assert (scaled["purity"], scaled["on_mode"]) == (plain["purity"], plain["on_mode"])
    plain, scaled = (TrainedRun(run.checkpoint) for run in runs)
    heads = plain.experts(POINTS)
    assert len(set(heads)) > 1 and np.array_equal(scaled.experts(POINTS * SCALE + OFFSET), heads)


def test_a_released_run_resumes_in_the_units_that_it_learnt_in():
    released = Checkpoint.load(RELEASED_RING)
    points = load_real_data(released.config).array * SCALE
    np.save("points.npy", points)
    # Format 1 saw its points as they were. Only the fingerprint changes here, to one of points that are not standard.
    on_points = train({"model.kind": "mlp", "train.steps": 1}, "points.npy", "ring").checkpoint
    assert on_points.shapes.scale and not released.shapes.scale
    folder = RunFolder(Path("run"))
    folder.path.mkdir()
    folder.begin(released.config, 0, [])
    folder.save(replace(released, data=on_points.data))

    with pytest.warns(UserWarning, match="not bit-exact"):
        run = fastmcl.train(
            resume="run",
            data="points.npy",
            settings={"train.steps": released.step + 1, "engine.fused_adam": False},
            display=False,
        )
    assert run.checkpoint.shapes.scale == ()
    noise = torch.randn(50, run.generator.latent)
    torch.testing.assert_close(run.generator(noise), TrainedRun(released).generator(noise), atol=0.1, rtol=0)


def test_far_points_train_as_near_ones_do_and_keep_their_detail():
    settings, offset = {"model.kind": "points", "train.steps": 3}, np.array([1.7e9, 0])
    near, far = (train(settings, (POINTS + shift, LABELS), "ring") for shift in (0, offset))
    assert_same_tensors(far.checkpoint.tensors, near.checkpoint.tensors)
    resumed = resume(far.path, 4)
    assert_same_tensors(resumed.checkpoint.tensors, resume(near.path, 4).checkpoint.tensors)
    assert resumed.sample(9).dtype == np.float64
    np.testing.assert_allclose(far.sample(9) - offset, near.sample(9), atol=1e-6)
    scores = [run.evaluate(count=100)["distance"] for run in (far, near)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)
