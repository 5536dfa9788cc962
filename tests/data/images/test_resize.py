"""Sizes that are not square, the ways of fitting an image, and transparency."""

import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl.config.data import DataSettings
from fastmcl.data.images.decode import decode_image
from fastmcl.data.images.resize import ResizeSpec, can_resize_together, resize_together
from fastmcl.data.images.value_range import Ranges
from fastmcl.data.load import load_dataset, store_dataset

WIDE = np.random.default_rng(0).integers(1, 255, (16, 32, 3), np.uint8)
CLEAR = (128, 128, 128, 0)


def quiet(done, total):
    pass


def decoded(image, *spec, format="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return decode_image(file, ResizeSpec(*spec), Ranges()).pixels


def with_alpha(pixels, alpha=255):
    return np.dstack([pixels, np.broadcast_to(alpha, pixels.shape[:2]).astype(np.uint8)])


def red_square_over(hidden):
    pixels = np.full((64, 64, 4), (*hidden, 0), np.uint8)
    pixels[15:49, 15:49] = 200, 30, 30, 255
    return pixels


def test_a_crop_keeps_the_middle_of_either_side():
    assert np.array_equal(decoded(WIDE, 16, 24, 3), WIDE[:, 4:28])
    assert np.array_equal(decoded(WIDE, 8, 32, 3), WIDE[4:12])
    assert np.array_equal(decoded(WIDE.repeat(3, 0).repeat(3, 1), 16, 24, 3, "crop", "nearest"), WIDE[:, 4:28])


def test_padding_is_black_or_clear_and_white_round_an_image_laid_on_white():
    bars = ((8, 8), (0, 0), (0, 0))
    assert np.array_equal(decoded(WIDE, 32, 32, 3, "pad"), np.pad(WIDE, bars))
    assert np.array_equal(decoded(WIDE[..., 0], 16, 40, 1, "pad")[..., 0], np.pad(WIDE[..., 0], ((0, 0), (4, 4))))
    assert (decoded(with_alpha(WIDE, 0), 32, 32, 3, "pad") == 255).all()
    padded = decoded(WIDE, 32, 32, 4, "pad")
    assert np.array_equal(padded[8:24], with_alpha(WIDE)) and (padded[:8] == CLEAR).all()


def test_stretching_and_nearest_repeat_whole_pixels():
    assert np.array_equal(decoded(WIDE, 48, 64, 3, "stretch", "nearest"), WIDE.repeat(3, 0).repeat(2, 1))
    assert not np.array_equal(decoded(WIDE, 48, 64, 3, "stretch"), WIDE.repeat(3, 0).repeat(2, 1))


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("shape", [(1, 900, 4), (900, 1, 4)])
def test_a_sliver_still_shows(fit, shape):
    assert (decoded(np.full(shape, 77, np.uint8), 16, 24, 4, fit) == 77).all(2).any()


@pytest.mark.parametrize("resample", ["lanczos", "nearest"])
@pytest.mark.parametrize("side", [20, 64, 100])
def test_the_colour_under_clear_pixels_is_never_seen(resample, side):
    green, blue = (decoded(red_square_over(c), side, side, 4, "crop", resample) for c in ((0, 255, 0), (0, 0, 255)))
    shows = green[..., 3] > 0
    assert np.array_equal(green, blue) and green[..., 3].mean() / 255 == pytest.approx((34 / 64) ** 2, abs=0.04)
    assert (green[shows, :3] == (200, 30, 30)).all() and (green[~shows] == CLEAR).all()


def test_an_opaque_image_has_the_colours_that_three_channels_give_it():
    for image in (WIDE, WIDE[..., 0], with_alpha(WIDE)):
        assert np.array_equal(decoded(image, 12, 20, 4), with_alpha(decoded(image, 12, 20, 3)))


def test_every_way_of_storing_transparency_is_kept():
    grey = np.array([[10, 20], [30, 40]], np.uint8)
    expected = with_alpha(np.dstack([grey] * 3))
    expected[0, 1] = CLEAR
    palette = Image.fromarray(np.dstack([grey] * 3)).quantize(4)
    for stored in (
        decoded(palette, 2, 2, 4, transparency=palette.getpixel((1, 0))),
        decoded(palette, 2, 2, 4, format="GIF", transparency=palette.getpixel((1, 0))),
        decoded(grey, 2, 2, 4, transparency=20),
        decoded(grey.astype(np.uint16) * 257, 2, 2, 4, transparency=20 * 257),
        decoded(np.dstack([grey] * 3), 2, 2, 4, transparency=(20, 20, 20)),
        decoded(np.dstack([grey, expected[..., 3]]), 2, 2, 4),
        decoded(expected, 2, 2, 4, format="WEBP", lossless=True),
        decode_image(expected / 255, ResizeSpec(2, 2, 4), Ranges()).pixels,
    ):
        assert np.array_equal(stored, expected)


def test_a_clear_colour_of_twelve_bits_is_kept():
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    row = b"\0" + struct.pack(">6H", 4095, 0, 0, 4094, 0, 0)
    file = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", 2, 1, 16, 2, 0, 0, 0))
    file += chunk(b"tRNS", row[1:7]) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    pixels = decode_image(io.BytesIO(file), ResizeSpec(1, 2, 4), Ranges((0, 4095))).pixels
    assert pixels.tolist() == [[[*CLEAR], [255, 0, 0, 255]]]


def test_each_choice_has_its_own_cache_entry(load, write):
    write({"a.png": WIDE})
    choices = [{}, {"fit": "pad"}, {"fit": "stretch"}, {"resample": "nearest"}, {"channels": 4}, {"size": [20, 24]}]
    choices += [{"size": [24, 20]}, {"fit": "pad", "resample": "nearest"}]
    assert len({load("set", **{"size": 24} | choice).digest() for choice in choices}) == len(choices)
    assert load("set", size=[24, 24]).array.filename == load("set", size=24).array.filename


def test_every_form_of_data_is_fitted_alike(fastmcl, load, write):
    sprite = with_alpha(WIDE, WIDE[..., 0] // 128 * 255)
    expected = np.full((1, 48, 64, 4), CLEAR, np.uint8)
    expected[0, 8:40] = np.where(sprite[..., 3:], sprite, CLEAR).repeat(2, 0).repeat(2, 1)
    data = {"size": (48, 64), "channels": 4, "fit": "pad", "resample": "nearest"}
    write({"a.png": sprite})
    np.save("nchw.npy", sprite.transpose(2, 0, 1)[None])
    fastmcl(
        "pack", "set", "--size", "48x64", "--channels", 4, "--fit", "pad", "--resample", "nearest", "--out", "a.npy"
    )
    fastmcl("pack", "set", *(f"--set=data.{k}={v}" for k, v in (data | {"size": [48, 64]}).items()), "--out", "b.npy")
    paths = ["set", "nchw.npy", "a.npy", "b.npy", shutil.make_archive("z", "zip", "set")]
    for given in ([Image.fromarray(sprite)], torch.tensor(sprite).permute(2, 0, 1)[None] / 255):
        paths.append(store_dataset(given, DataSettings(**data), False, "", quiet)[0])
    for path in paths:
        assert np.array_equal(load(path, **data).array, expected), path
    assert np.array_equal(load_dataset(DataSettings(**data, split="test").for_other_files(), "set").array, expected)


def test_an_array_is_mapped_only_if_it_hides_no_colours():
    def loaded(hidden):
        np.save(path := Path(f"{hidden[0]}.npy"), red_square_over(hidden)[None])
        array = load_dataset(DataSettings(size=64, channels=4), path).array
        assert np.array_equal(array[0], red_square_over(CLEAR[:3]))
        return Path(array.filename).name

    assert loaded(CLEAR[:3]) == "128.npy" and loaded((0, 255, 0)) != "0.npy"


def test_the_account_says_what_the_crop_discards_and_what_to_set(load, write):
    def said(**data):
        return [line for line in load("set", **data).report.lines if line.startswith("crop")]

    write({"film.png": np.zeros((90, 160), np.uint8)})
    advice = 'of the average image; data.fit = "pad" or "stretch" keeps it all'
    wider = "data.size = [36, 64], if the model takes it, keeps 100%"
    assert said(size=64) == [f"crop    discards 44% {advice}, and {wider}"]
    assert said(size=[36, 64]) == said(size=64, fit="pad") == []
    write({"upright.png": np.zeros((160, 90), np.uint8)})
    assert said(size=64) == [f"crop    discards 44% {advice}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --size"),
        (["--size", "4x5x6"], "--size must be a side"),
        (["--size", "0x8"], "data.size must be from 1"),
        (["--size", "8x5000"], "at most 4096"),
        (["--size", 8, "--channels", 2], "data.channels must be 1, 3 or 4"),
        (["--size", 8, "--fit", "fill"], "data.fit must be 'crop', 'pad' or 'stretch'"),
        (["--size", 8, "--set", "model.heads=2"], "takes only the settings"),
    ],
)
def test_pack_names_a_mistake(fastmcl, write, arguments, message):
    write({"a.png": WIDE})
    assert message in fastmcl("pack", "set", "--out", "a.npy", *arguments, status=2).err


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_small_images_are_fitted_together_exactly_as_one_by_one(fit):
    rng = np.random.default_rng(0)
    sizes = [(28, 28, 32, 32), (20, 32, 20, 20), (9, 9, 9, 9), *rng.integers(1, 65, (30, 4)).tolist()]
    for height, width, *target in sizes:
        images = rng.integers(0, 256, (3, rng.choice([1, 3]), height, width), np.uint8).transpose(0, 2, 3, 1)
        spec, changes = ResizeSpec(*target, rng.choice([1, 3]), fit), []
        if not can_resize_together(images.shape[1:], spec):
            assert (height, width, *target) not in sizes[:3]
            continue
        each = [decode_image(image, spec, Ranges()) for image in images]
        assert np.array_equal(resize_together(images, spec, changes), [one.pixels for one in each])
        assert changes == each[0].changes
