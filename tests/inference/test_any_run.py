"""Seeds, walks and projection on NVIDIA's files, users' networks, earlier steps and other shapes."""

from pathlib import Path

import numpy as np
import pytest
import torch
from api.networks import SMALL, Body, Generator
from PIL import Image

from fastmcl import UserError, open_run, register_model
from helpers import nvidia
from helpers.untrained import untrained


class Noisy(Generator):
    def forward(self, noise, classes=None):
        return super().forward(noise + torch.randn_like(noise) / 10, classes)


class NoGradient(Generator):
    forward = torch.no_grad()(Generator.forward)


register_model("noisy")(lambda spec: (Noisy(spec), Body(spec)))
register_model("no-gradient")(lambda spec: (NoGradient(spec), Body(spec)))


def test_a_seed_gives_an_nvidia_file_the_image_that_their_code_gives(fastmcl):
    entries = nvidia.snapshot(classes=3)
    nvidia.write(Path("net.pkl"), entries, 4)
    said = fastmcl("sample", "net.pkl", "--seeds", 85, "--class", 2, "--out", "out").out
    noise = torch.tensor(np.random.RandomState(85).randn(1, nvidia.LATENT)).float()
    image = nvidia.images(entries["G_ema"], noise, torch.tensor([2]))[0].permute(1, 2, 0)
    expected = (image * 127.5 + 128).clamp(0, 255).int().numpy()
    assert (
        np.abs(np.asarray(Image.open("out/seed0085.png")) - expected).max() <= 1 and said == "wrote 1 sample to out\n"
    )
    fastmcl("interpolate", "net.pkl", "--seeds", 85, "--class", 2, "--class", 0, "--frames", 4, "--out", "walk.npy")
    assert np.abs(np.load("walk.npy")[0] - expected).max() <= 1


def test_a_users_generator_gets_the_same_random_numbers_each_time():
    run = open_run(untrained("mnist", SMALL | {"model.kind": "noisy"}))
    state = torch.get_rng_state()
    assert np.array_equal(run.sample(seeds="1,2")[::-1], run.interpolate("2,1", frames=2))
    assert torch.equal(torch.get_rng_state(), state)
    run.save_samples("a.png", seeds=3)
    assert run.project("a.png", steps=60).errors[0] < 0.5
    with pytest.raises(UserError, match="needs the generator's gradient"):
        open_run(untrained("mnist", SMALL | {"model.kind": "no-gradient"})).project("a.png")


def test_transparent_rectangles():
    run = open_run(untrained("cifar10", {"data.size": [16, 24], "data.channels": 4}))
    images = run.sample(seeds="1,2")
    run.save_samples("grid.png", seeds="1,2")
    grid = np.asarray(Image.open("grid.png"))
    assert np.array_equal(grid[:16, 25:], images[1]) and (grid[16:, :, 3] == 255).all()
    run.save_samples("one.png", seeds=2)
    assert np.array_equal(run.project("one.png", steps=1).targets[0], images[1])
    run.save_interpolation("walk.gif", "1,2", frames=2)
    with Image.open("walk.gif") as gif:
        assert gif.size == (24 * 11, 16 * 11)


def test_an_earlier_step(fastmcl, tiny):
    every_step = ["--set", "train.checkpoint_every=1", "--set", "train.ema=0.0", "--set", "optimizer.lr=0.1"]
    fastmcl("train", *tiny, "--out", "run", "--steps", 2, *every_step)
    first, last = (open_run("run", step=step).sample(seeds="1,2") for step in (1, 2))
    fastmcl("interpolate", "run", "--step", 1, "--seeds", "1,2", "--frames", 2, "--out", "walk")
    assert np.array_equal(Image.open("walk/000001.png"), first[1, ..., 0]) and not np.array_equal(first, last)
    fastmcl("project", "run", "--step", 1, "--input", "walk/000001.png", "--steps", 2, "--out", "a.png")
    assert np.array_equal(Image.open("a.png"), open_run("run", step=1).sample(latents="a.npz")[0, ..., 0])
