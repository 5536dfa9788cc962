from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastmcl.errors import UserError

RAMP = np.arange(256).reshape(16, 16)
PAIR = np.stack([RAMP, RAMP // 8])
"""The dark image would get another range if it were judged alone."""


def save(form, images):
    if form == "array":
        np.save("set.npy", images)
        return "set.npy"
    Path("set").mkdir()
    for index, image in enumerate(images):
        if form == "npy":
            np.save(f"set/{index}.npy", image)
        else:
            colour = form == "colour TIFF"
            tifffile.imwrite(f"set/{index}.tif", np.dstack([image] * 3) if colour else image,
                             photometric="rgb" if colour else None, compression="zlib" if index else None)  # fmt: skip
    return "set"


@pytest.mark.parametrize("form", ["array", "npy", "grey TIFF", "colour TIFF"])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("u2", 0, 255), ("u2", 0, 1023), ("u2", 0, 4095), (">u2", 0, 16383), ("u2", 0, 65535), ("f4", 0, 1), ("f4", -1, 1),
     ("f4", 0, 255), ("f8", 0, 4095)],
)  # fmt: skip
def test_every_form_has_one_rule_over_the_whole_set(load, form, dtype, black, white):
    values = black + PAIR * (white - black) / 255
    samples = load(save(form, (np.rint(values) if white > 1 else values).astype(dtype)))
    assert np.array_equal(samples.array[..., 1], PAIR)
    assert (
        sum(
            f"with {black} as black and {white} as white" in line
            for line in samples.report.warnings + samples.report.lines
        )
        == 1
    )


@pytest.mark.parametrize("form", ["array", "grey TIFF"])
@pytest.mark.parametrize(("white", "overshoot"), [(1, 0.002), (1, 0.08), (255, 3.5)])
def test_overshoot_is_clipped_and_black_stays_black(load, form, white, overshoot):
    values = (PAIR * white / 255).astype(np.float32)
    values[0, 0, 0], values[0, -1, -1] = -overshoot, white + overshoot
    samples = load(save(form, values))
    assert np.array_equal(samples.array[..., 0], PAIR) and "clipped" in samples.report.warnings[0]


@pytest.mark.parametrize("form", ["array", "npy", "grey TIFF"])
@pytest.mark.parametrize(("dtype", "black", "white"), [("f4", -0.3, 1), ("i2", -1020, 1020), ("u2", 0, 5100)])
def test_any_other_range_must_be_stated(load, form, dtype, black, white):
    path = save(form, (black + PAIR * (white - black) / 255).astype(dtype))
    with pytest.raises(UserError, match=rf"ambiguous. State them, as in --set 'data.range=\[{black}, {white}\]'"):
        load(path)
    assert np.array_equal(load(path, range=[black, white]).array[..., 0], PAIR)


def test_a_stated_range_overrules_the_guess_but_leaves_bytes_alone(fastmcl, load):
    path = save("grey TIFF", (PAIR * 16).astype(np.uint16))
    assert load(path).array.max() == 254
    fastmcl("pack", path, "--size", 16, "--out", "a.npy", "--set", "data.range=[0, 65535]")
    assert np.array_equal(np.load("a.npy")[..., 0], np.rint(PAIR * 16 / 257))
    np.save("bytes.npy", PAIR.astype(np.uint8)[..., None])
    np.save("masks.npy", (PAIR > 99).astype(np.uint8)[..., None])
    assert np.array_equal(load("bytes.npy", channels=1, range=[0, 1]).array[..., 0], PAIR)
    assert np.array_equal(load("masks.npy", channels=1, range=[0, 1]).array[..., 0], 255 * (PAIR > 99))


def test_deep_images_keep_their_rows_among_bytes_and_skipped_files(load, write):
    deep = np.rint(RAMP * 4095 / 255).astype(np.uint16)
    write({"0.png": b"", "1.png": RAMP.T.astype(np.uint8), "2.png": deep, "4.png": deep[::-1]})
    Image.fromarray(np.full((16, 16), np.nan, np.float32)).save("set/3.tif")
    samples = load("set", channels=1)
    assert np.array_equal(samples.array[..., 0], [RAMP.T, RAMP, RAMP[::-1]])
    assert "skipped 3.tif: it holds values that are not finite" in samples.report.warnings


def test_twelve_bit_colour_in_planes(load):
    levels = np.rint(np.stack([RAMP, RAMP.T, 255 - RAMP]) * 4095 / 255).astype(np.uint16)
    tifffile.imwrite("planes.tif", levels, photometric="rgb", planarconfig="separate")
    assert np.array_equal(load("planes.tif").array[0], np.dstack([RAMP, RAMP.T, 255 - RAMP]))


@pytest.mark.parametrize("value", ["[1, 1]", "[0]", "0,4095", "[0, true]", "12"])
def test_a_bad_range_is_explained(fastmcl, value):
    err = fastmcl("train", "mnist", "--set", f"data.range={value}", status=2).err
    assert 'data.range must be "auto" or [black, white]' in err
