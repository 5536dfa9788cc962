"""One picture, as a file or an array, to the pixels that training sees."""

import io
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps

from fastmcl.data.frame import Frame, framed
from fastmcl.data.picture_formats import UnreadablePicture, is_deep_colour, low_bytes, opened
from fastmcl.data.ranges import SIXTEEN_BITS, Extent, Ranges, to_bytes
from fastmcl.data.tiff_pages import TiffPage

FIRST_FRAME = "cut to the first frame"
_SRGB = ImageCms.createProfile("sRGB")


class Decoded(NamedTuple):
    pixels: np.ndarray
    """uint8 HWC."""
    changes: list[str]
    """What was done to the picture, in words that follow a count."""
    extent: Extent | None
    """Of its values, unless it is an 8-bit picture file."""
    aspect: float
    """Its own width over its height."""


def _finite_extent(levels: np.ndarray) -> Extent:
    extent = Extent.of(levels)
    if not extent.is_finite:
        raise UnreadablePicture("it holds values that are not finite")
    return extent


def _in_place_of(image: Image.Image, pixels: np.ndarray) -> Image.Image:
    result = Image.fromarray(pixels)
    result.info["exif"] = image.getexif().tobytes()
    return result


def _with_alpha(pixels: np.ndarray, is_opaque: np.ndarray) -> np.ndarray:
    return np.dstack([pixels, is_opaque * np.uint8(255)])


def _grey_to_bytes(image: ImageFile.ImageFile, ranges: Ranges) -> tuple[Image.Image, Extent | None]:
    """Pillow clips deep grey instead of scaling it, and compares a transparent grey at the wrong depth."""
    stored = image.tile[0].args if image.tile else None
    levels = np.asarray(image)
    extent = None if image.mode == "L" else _finite_extent(levels)
    grey = levels if extent is None else to_bytes(levels, ranges.of(extent.kind))
    if "transparency" in image.info:
        grey = _with_alpha(grey, levels != image.info["transparency"] * {"L;2": 85, "L;4": 17}.get(str(stored), 1))
    return _in_place_of(image, grey), extent


def _colour_to_bytes(
    image: ImageFile.ImageFile, file: BinaryIO, ranges: Ranges, keeps_alpha: bool
) -> tuple[Image.Image, Extent]:
    """Pillow keeps the high byte of 16-bit colour, which is right only if the values fill all 16 bits."""
    if clear := image.info.get("transparency"):
        image.info["transparency"] = tuple(level >> 8 for level in clear)  # As its pixels will be.
    high = np.asarray(image).astype(np.uint16)
    fills = ranges.of("uint16") == SIXTEEN_BITS
    # The low bytes cost a second decoding, and a bright picture shows the depth without them.
    levels = high * 257 if fills and high.max() >= 64 else high << 8 | low_bytes(file)
    if fills:
        return image, Extent.of(levels)
    pixels = to_bytes(levels, ranges.of("uint16"))
    if clear and keeps_alpha:  # Laying these on white would change the fingerprints of sets in use.
        pixels = _with_alpha(pixels, (levels != clear).any(2))
    return _in_place_of(image, pixels), Extent.of(levels)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Apply an embedded colour profile. Like a viewer, pass over one that is broken or is for other channels."""
    if profile:
        try:
            embedded = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "sRGB" not in (embedded.profile.profile_description or ""):
                return ImageCms.profileToProfile(image, embedded, _SRGB, outputMode="RGB") or image
        except (OSError, ImageCms.PyCMSError):
            pass
    return image


def _as_shown(image: Image.Image, profile: bytes | None, changes: list[str]) -> tuple[Image.Image, Image.Image | None]:
    """Its colours, and its alpha unless it is opaque."""
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "CMYK":
        changes.append("converted from CMYK")
    if not image.has_transparency_data:
        return _to_srgb(image.convert("RGB") if image.mode == "P" else image, profile), None
    rgba = image.convert("RGBA")
    alpha = rgba.getchannel("A")
    return _to_srgb(rgba.convert("RGB"), profile), None if alpha.getextrema()[0] == 255 else alpha


def as_shown(image: Image.Image) -> Image.Image:
    """A copy of an open image, with its EXIF rotation and its colour profile applied as a file's are."""
    shown, alpha = _as_shown(image.copy(), image.info.get("icc_profile"), [])
    if alpha is not None:
        shown.putalpha(alpha)
    return shown


def _decoded(
    image: Image.Image, alpha: Image.Image | None, frame: Frame, changes: list[str], extent: Extent | None
) -> Decoded:
    if alpha is not None and frame.keeps_alpha:
        image.putalpha(alpha)
    elif alpha is not None:
        changes.append("laid on white")
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    pixels = framed(image, frame, "black" if alpha is None else "white", changes)
    return Decoded(pixels, changes, extent, image.width / image.height)


def _decode_levels(levels: np.ndarray, frame: Frame, ranges: Ranges) -> Decoded:
    extent = _finite_extent(levels)
    pixels = to_bytes(levels, ranges.of(extent.kind))
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
    is_opaque = pixels.shape[2] < 4 or pixels[..., 3].min() == 255
    return _decoded(image, None if is_opaque else Image.fromarray(pixels[..., 3]), frame, [], extent)


def picture_shape(picture: BinaryIO | np.ndarray) -> tuple[int, ...]:
    """Height, width and channels."""
    if isinstance(picture, np.ndarray):
        return picture.shape
    with opened(picture) as image:
        if isinstance(image, np.ndarray):
            return image.shape
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode_picture(picture: BinaryIO | np.ndarray, frame: Frame, ranges: Ranges) -> Decoded:
    """A file as a viewer shows it, or an HWC array, fitted to the frame."""
    if isinstance(picture, np.ndarray):
        return _decode_levels(picture, frame, ranges)
    with opened(picture) as stored:
        if isinstance(stored, np.ndarray):
            return _decode_levels(stored, frame, ranges)
        # A camera's JPEG (MPO) holds previews, depth or gain maps of the one photo.
        is_one = isinstance(picture, TiffPage) or stored.format == "MPO" or not getattr(stored, "is_animated", False)
        changes = [] if is_one else [FIRST_FRAME]
        image: Image.Image = stored
        extent = None
        if stored.mode.startswith(("I", "F")) or (stored.mode == "L" and "transparency" in stored.info):
            image, extent = _grey_to_bytes(stored, ranges)
        elif is_deep_colour(stored):
            image, extent = _colour_to_bytes(stored, picture, ranges, frame.keeps_alpha)
        return _decoded(*_as_shown(image, stored.info.get("icc_profile"), changes), frame, changes, extent)
