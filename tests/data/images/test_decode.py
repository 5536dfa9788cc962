import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from fastmcl.data.images.decode import UnreadableImage, decode_image
from fastmcl.data.images.resize import ResizeSpec
from fastmcl.data.images.value_range import Ranges

QUARTERS = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [240, 240, 10]]], np.uint8)
PICTURE = QUARTERS.repeat(16, 0).repeat(16, 1)


def decoded(image, format="PNG", size=32, channels=3, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return decode_image(file, ResizeSpec(size, size, channels), Ranges()).pixels.astype(int)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, np.fliplr(PICTURE)), (3, np.rot90(PICTURE, 2)),
                                                     (6, np.rot90(PICTURE)), (8, np.rot90(PICTURE, -1))])  # fmt: skip
def test_exif_rotation_is_applied(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.abs(decoded(stored.copy(), format, exif=exif)[8::16, 8::16] - QUARTERS).max() < 8


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(format):
    levels = np.arange(1024).reshape(32, 32) // 4
    assert np.array_equal(decoded((levels * 257).astype(np.uint16), format, channels=1)[..., 0], levels)


def test_transparency_is_composited_on_white():
    alpha = np.full((32, 32, 1), 51, np.uint8)
    assert np.abs(decoded(np.dstack([PICTURE, alpha])) - (0.2 * PICTURE + 204)).max() <= 1
    assert (decoded(np.dstack([0 * alpha, alpha])) == 204).all()
    palette = Image.fromarray(PICTURE).quantize(4)
    keyed = decoded(palette, "GIF", transparency=palette.getpixel((0, 0)))
    assert (keyed[:16, :16] == 255).all() and np.array_equal(keyed[16:], PICTURE[16:])


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("RGB", "BMP")])
def test_other_colour_modes(mode, format):
    image = Image.fromarray(PICTURE)
    image = image.quantize(4) if mode == "P" else image.convert(mode)
    assert np.abs(decoded(image, format)[8::16, 8::16] - QUARTERS).max() < 4


def test_the_centre_is_cropped_and_shrunk_with_antialiasing():
    assert np.array_equal(decoded(np.pad(PICTURE, ((0, 0), (20, 20), (0, 0)))), PICTURE)
    stripes = np.tile(np.array([0, 255], np.uint8), (300, 64))
    assert np.abs(decoded(stripes)[:, 2:-2] - 127.5).max() <= 1


@pytest.mark.parametrize("side", [9000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    with pytest.raises(UnreadableImage, match="past the limit of 80 megapixels"):
        decode_image(io.BytesIO(header + chunk(b"IDAT", b"")), ResizeSpec(32, 32, 3), Ranges())
