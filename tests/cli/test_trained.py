"""What can be done with a trained run: sample, load, export, and start another from it."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl import load_generator
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import blobs, finish, last_checkpoint, settings, start
from helpers.engines import DEFAULT_TERMS

RUN_EXPORTED = """
import sys, torch
generator = torch.export.load("g.pt2").module()
torch.save([generator(torch.ones(count, 8)) for count in (1, 5)], "images.pt")
assert not any(name.startswith("fastmcl") for name in sys.modules)
"""


@pytest.fixture
def run(fastmcl, tiny):
    spread_over_three_heads = settings(DEFAULT_TERMS | {"model.heads": 3, "optimizer.lr": 0.003})
    fastmcl("train", "paper-mnist", *tiny[1:], "--out", "run", "--steps", 30, *spread_over_three_heads)
    return Path("run")


def test_the_three_outputs_hold_the_same_samples(fastmcl, run):
    for out in ("a.npy", "a.png", "folder"):
        fastmcl("sample", run, "--count", 5, "--seed", 3, "--out", out)
    images = np.load("a.npy")
    assert images.shape == (5, 16, 16, 1) and images.dtype == np.uint8
    assert np.array_equal(np.asarray(Image.open("folder/000004.png")), images[4, ..., 0])
    assert np.array_equal(np.asarray(Image.open("a.png"))[17:33, 17:33], images[4, ..., 0])
    fastmcl("sample", last_checkpoint(run), "--count", 300, "--seed", 3, "--out", "more.npy")
    fastmcl("sample", run, "--count", 5, "--seed", 4, "--out", "other.npy")
    assert np.array_equal(np.load("more.npy")[:5], images) and not np.array_equal(np.load("other.npy"), images)
    assert "not an empty folder" in fastmcl("sample", run, "--out", "folder", status=2).err
    assert "--out must be" in fastmcl("sample", run, "--out", "a.jpg", status=2).err


def test_sampling_one_head(fastmcl, run):
    trained = TrainedRun.open(run)
    experts = trained.experts(np.concatenate([*trained.generate(500, 0)]))
    head = int(np.bincount(experts).argmax())
    assert (experts != head).any()
    fastmcl("sample", run, "--count", 300, "--head", head, "--out", "head.npy")
    assert trained.experts(np.load("head.npy")).tolist() == [head] * 300
    assert "--head must be from 0 to 2" in fastmcl("sample", run, "--head", 3, "--out", "x.npy", status=2).err


def test_load_generator_gives_the_averaged_weights_and_export_runs_with_torch_alone(fastmcl, run):
    generator, tensors = load_generator(run), Checkpoint.load(last_checkpoint(run)).tensors
    assert not generator.training
    assert torch.equal(generator.project.weight, tensors["average.generator.project.weight"])
    assert not torch.equal(generator.project.weight, tensors["network.generator.project.weight"])
    fastmcl("export", run, "--out", "g.pt2")
    finish(start(sys.executable, "-c", RUN_EXPORTED))
    for images in torch.load("images.pt"):
        torch.testing.assert_close(images, generator(torch.ones(len(images), 8)))


def test_init_from_takes_what_fits_on_new_data(fastmcl, tiny, run):
    np.save("new.npy", blobs(9, seed=1)[0])
    new = ["train", *tiny, "--data", "new.npy", "--init-from", run, "--steps", 1, *settings({"optimizer.lr": 1e-9})]
    assert "the head starts fresh" in fastmcl(*new, "--out", "new", "--set", "model.heads=5").out
    before, after = (Checkpoint.load(last_checkpoint(path)) for path in (run, Path("new")))
    assert after.step == 1 and after.tensors["network.head.weight"].shape[0] == 5
    for name in ("network.generator.project.weight", "network.discriminator.layers.0.weight"):
        torch.testing.assert_close(after.tensors[name], before.tensors[name])
    assert "the generator does not fit" in fastmcl(*new, "--out", "no", "--set", "model.width=8", status=2).err
    assert not Path("no").exists()


def test_importing_the_package_loads_only_the_op():
    script = "import sys, fastmcl; print(*sys.modules)"
    loaded = set(finish(start(sys.executable, "-c", script)).out.split())
    assert not loaded & {"pydantic", "rich", "PIL", "typer", "fastmcl.training", "fastmcl_kernels"}


def test_a_dry_run_refuses_an_init_from_that_cannot_fit(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "run", "--steps", 1)
    dry = ["--dry-run", "--init-from", "run"]
    fastmcl("train", *tiny, *dry)
    assert "the generator does not fit" in fastmcl("train", *tiny, *dry, "--set", "model.width=8", status=2).err
    assert "not a fastmcl checkpoint" in fastmcl("train", *tiny, "--dry-run", "--init-from", "blobs.npz", status=2).err

    fastmcl("train", *tiny, "--out", "classes", "--steps", 1, "--set", "model.conditional=true")
    images, labels = blobs(9, classes=3)
    np.savez("three.npz", images=images, labels=labels)
    dry = ["--dry-run", "--init-from", "classes", "--set", "model.conditional=true"]
    fastmcl("train", *tiny, *dry)
    assert "class_codes" in fastmcl("train", *tiny, *dry, "--data", "three.npz", status=2).err
