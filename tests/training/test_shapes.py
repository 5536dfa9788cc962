"""Training on images that are not square, and on transparency."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from api.running import train
from PIL import Image
from torch import nn

import fastmcl as package
from fastmcl.config import flatten
from fastmcl.config.load import to_toml
from fastmcl.config.resolve import build_config, load_config
from fastmcl.errors import UserError
from fastmcl.inference.write import grid
from fastmcl.models import dcgan
from fastmcl.models.grid import GridSizes, base_grid
from fastmcl.models.registry import FAMILIES
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.real_data import smallest_shapes
from fastmcl.tasks.task import task_for
from helpers.commands import settings, small_settings


def test_the_base_grid():
    sizes = [(16, 16), (256, 256), (28, 28), (40, 56), (144, 256), (128, 32)]
    assert [base_grid(*size) for size in sizes] == [(4, 4, 2), (4, 4, 6), (7, 7, 2), (5, 7, 3), (9, 16, 4), (16, 4, 3)]


def test_dcgan_builds_every_size_that_it_declares():
    sizes = FAMILIES.get("dcgan", "model.kind").sizes.all()
    assert {(16, 16), (40, 56), (144, 256), (256, 256)} < set(sizes)
    for size in sizes[::23]:
        images, body = dcgan.Generator(2, size, 4, 1)(torch.randn(2, 2)), dcgan.Discriminator(size, 4, 1)
        assert images.shape == (2, 4, *size) and body(images).shape == (2, body.feature_count)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_dcgans_discriminator_can_learn_to_tell_clear_from_hazy(channels):
    config = load_config("mnist", {"data.size": 16, "data.channels": channels, "model.width": 4})
    body = build_networks(task_for(config), smallest_shapes(config))["discriminator"]
    images = torch.randn(8, channels, 16, 16).sign()
    for weight in body.parameters():
        nn.init.normal_(weight)
    assert (body(images) - body(images / 2)).abs().mean() > 0.01


@pytest.mark.parametrize(
    ("preset", "size", "message"),
    [
        ("mnist", [41, 57], "for dcgan; got [41, 57]. The nearest are [40, 56], "),
        ("mnist", [1080, 1920], "The nearest are [144, 256], "),
        ("mnist", 100, "The nearest are 104, 96, 112"),
        ("mnist", [16, 256], "The nearest are [32, 128], "),
        ("translation", [32, 64], "for drit, which takes only squares; got [32, 64]"),
        ("text-to-image", 48, "must be one of 32, 64, 128, 256 for stackgan; got 48"),
        *(("mnist", size, "or [height, width]") for size in ("40x56", [40], [3, 40, 56], [40.0, 56], True)),
        ("mnist", [0, 56], "data.size must be from 1"),
    ],
)
def test_a_size_that_does_not_fit_is_refused(preset, size, message):
    with pytest.raises(UserError) as refusal:
        task_for(load_config(preset, {"data.size": size}))
    assert message in str(refusal.value)


def test_the_nearest_size_to_one_that_fits_is_itself():
    sizes = GridSizes(32, 64)
    assert all(sizes.nearest(*size)[0] == size for size in sizes.all()[::7])


@pytest.mark.parametrize(
    ("given", "kept"), [([40, 56], (40, 56)), (np.array([40, 56]), (40, 56)), ((np.int64(48), 48), 48), (64, 64)]
)
def test_a_size_has_one_form_and_survives_the_config_file(given, kept):
    config = build_config({"data.size": given})
    assert config.data.size == kept and build_config(flatten(tomllib.loads(to_toml(config)))) == config


def test_derived_settings_follow_the_number_of_pixels():
    wide, square = (load_config("photos", {"data.size": size}) for size in ([128, 512], 256))
    assert (wide.train.batch, wide.penalty.r1) == (square.train.batch, square.penalty.r1) == (16, 0.8192)


def test_an_own_family_gets_the_shape_and_may_keep_to_squares(monkeypatch):
    def build(spec):
        count = int(np.prod(spec.shape))
        generator = nn.Sequential(nn.Linear(spec.latent, count), nn.Unflatten(1, spec.shape))
        return generator, nn.Sequential(nn.Flatten(), nn.Linear(count, 5))

    monkeypatch.setattr(FAMILIES, "_entries", dict(FAMILIES.entries()))
    package.register_model("any-size")(build)
    package.register_model("squares", sizes=range(4, 9))(build)
    assert train({"model.kind": "any-size", "data.size": (5, 7)}).sample(2).shape == (2, 5, 7, 1)
    with pytest.raises(UserError, match="takes only squares"):
        train({"model.kind": "squares", "data.size": (5, 7)})


def test_a_sheets_lines_are_opaque_and_its_pictures_keep_their_alpha():
    assert grid(np.zeros((2, 1, 2, 4), np.uint8))[..., 3].tolist() == [[0, 0, 255, 0, 0]]


@pytest.mark.parametrize("preset", ["mnist", "photos"])
def test_wide_transparent_images_train_resume_exactly_and_sample(fastmcl, preset):
    np.save("sprites.npy", np.random.default_rng(0).integers(256, size=(8, 20, 20, 4), dtype=np.uint8))
    chosen = {"data.size": [24, 40], "data.channels": 4, "data.fit": "pad", "augment.probability": 0.5}
    start = ["train", preset, "--data", "sprites.npy", "--device", "cpu", *settings(small_settings(preset) | chosen)]
    fastmcl(*start, "--out", "whole", "--steps", 2)
    fastmcl(*start, "--out", "halves", "--steps", 1)
    refusal = fastmcl("train", "--resume", "halves", "--set", "data.size=[40,24]", status=2).err
    assert "data.size: [24, 40] in the checkpoint, [40, 24] now" in refusal
    fastmcl(*start, "--resume", "halves", "--steps", 2)
    samples = package.Run("whole").sample(2)
    assert samples.shape == (2, 24, 40, 4) and np.array_equal(package.Run("halves").sample(2), samples)
    fastmcl("sample", "whole", "--count", 2, "--out", "pictures")
    assert np.array_equal([Image.open(path) for path in sorted(Path("pictures").iterdir())], samples)
    assert {Image.open(path).mode for path in Path("whole").rglob("*.png")} == {"RGBA"}
