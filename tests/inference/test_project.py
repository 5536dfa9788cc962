from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmcl import open_run
from helpers.untrained import untrained


@pytest.mark.parametrize("preset", ["mnist-conditional", "photos"])
def test_a_generated_image_is_recovered(fastmcl, preset):
    run = open_run(untrained(preset), "cpu")
    run.save_samples("mine.png", seeds=5, save_latents="true.npz")
    said = fastmcl("project", run.path, "--input", "mine.png", "--steps", 120, "--device", "cpu").out
    assert "projecting 60/120" in said and said.count("projecting 120/120") == 1
    target, redrawn = (np.atleast_3d(Image.open(name)).astype(int) for name in ("mine.png", "mine-projected.png"))
    assert np.abs(redrawn - target).mean() < 0.5 < 5 < np.abs(run.sample(seeds=8) - target).mean()
    assert np.array_equal(run.sample(latents="mine-projected.npz")[0], redrawn)
    if run.classes:
        found, true = np.load("mine-projected.npz"), np.load("true.npz")
        assert found["classes"] == true["classes"] and np.abs(found["z"] - true["z"]).max() < 0.1


def test_a_set_is_read_as_the_runs_own_and_shown_over_its_redrawings():
    run = open_run(untrained("mnist-conditional", {"data.fit": "stretch", "data.resample": "nearest"}), "cpu")
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 16, 1), np.uint8)
    np.save("set.npy", images)
    found = run.project("set.npy", "out.npz", steps=8, classes="west")
    assert np.array_equal(found.targets, images.repeat(2, 1))
    assert np.array_equal(
        np.asarray(Image.open("out.png"))[:, 17:], np.vstack([found.targets[1], found.pictures[1]])[..., 0]
    )
    assert found.latents["classes"].tolist() == ["west", "west"]
    assert np.array_equal(run.interpolate(latents=found.latents, frames=2), found.pictures)
    for in_memory in (images[1:], images[1], Image.fromarray(images[1, ..., 0])):
        assert np.array_equal(run.project(in_memory, steps=8, classes="west").pictures, found.pictures[1:])


def test_mistakes_are_refused_before_the_work_and_change_nothing(fastmcl):
    run = untrained("mnist")
    points, text = untrained("ring", name="a.safetensors"), untrained("text-to-image", name="b.safetensors")
    for name in ("photo.png", "other.png", "data.png"):
        Image.new("L", (16, 16)).save(name)
    Path("broken.png").write_text("no image")
    np.savez("data.npz", images=np.zeros(3))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for *arguments, cause in [
        (points, "makes points"),
        (text, "not from a text or an image"),
        (run, "--class", "1", "needs a class-conditional run"),
        (run, "--steps", 0, "--steps must be from 1"),
        (run, "--input", "absent.png", "absent.png"),
        (run, "--input", "broken.png", "broken.png"),
        (run, "--out", "photo.png", "would overwrite"),
        (run, "--out", "other.npz", "would also write other.png"),
        (run, "--out", "data.png", "does not hold latents"),
        (run, "--out", "a.jpg", "must end in .png or .npz"),
    ]:
        result = fastmcl("project", "--input", "photo.png", *arguments, status=2)
        assert cause in result.err and "projecting" not in result.out, arguments
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
