"""One picture file to the square of pixels that training sees."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PAST_LIMIT = f"past the limit of {MAX_PIXELS // 10**6} megapixels"
_SRGB = ImageCms.createProfile("sRGB")


class UnreadablePicture(Exception):
    """Its message says why."""


def looks_like_picture(file: BinaryIO) -> bool:
    """Judge by the first bytes, for files whose names do not say."""
    Image.init()
    start = file.read(16)
    signatures = (Image.OPEN[name][1] for name in FORMATS if name in Image.OPEN and name not in ("BMP", "PPM"))
    return any(accepts is not None and accepts(start) is True for accepts in signatures)


def _grey_to_bytes(image: ImageFile.ImageFile) -> Image.Image:
    """Pillow clips deep grey instead of scaling it, and compares a transparent grey at the wrong depth."""
    stored = image.tile[0].args if image.tile else None
    levels = np.asarray(image)
    white = {"L": 255, "F": 1.0}.get(image.mode, 65535)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise UnreadablePicture(f"its values run from {levels.min()} to {levels.max()}, so its white is unknown")
    grey = np.rint(levels * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        grey[levels == image.info["transparency"] * {"L;2": 85, "L;4": 17}.get(str(stored), 1)] = 255
    result = Image.fromarray(grey)
    result.info["exif"] = image.getexif().tobytes()
    return result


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


def _as_shown(file: ImageFile.ImageFile) -> Image.Image:
    deep = file.mode.startswith(("I", "F")) or (file.mode == "L" and "transparency" in file.info)
    if "transparency" in file.info and file.tile and file.tile[0].args == "RGB;16B":
        file.info["transparency"] = tuple(level >> 8 for level in file.info["transparency"])  # As its pixels will be.
    image = _grey_to_bytes(file) if deep else file
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    profile = file.info.get("icc_profile")
    if not image.has_transparency_data:
        return _to_srgb(image.convert("RGB") if image.mode == "P" else image, profile)
    rgba = image.convert("RGBA")
    white = Image.new("RGB", rgba.size, "white")
    white.paste(_to_srgb(rgba.convert("RGB"), profile), mask=rgba.getchannel("A"))
    return white


def _fit(image: Image.Image, size: int, channels: int) -> np.ndarray:
    mode = "L" if channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert("RGB").convert(mode)
    if image.size != (size, size):
        side = min(image.size)
        # A whole-pixel crop, so that a picture whose short side already fits is not blurred.
        left, top = (image.width - side) // 2, (image.height - side) // 2
        image = image.resize((size, size), Image.Resampling.LANCZOS, box=(left, top, left + side, top + side))
    return np.asarray(image).reshape(size, size, channels)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[ImageFile.ImageFile]:
    try:
        Image.init()
        with Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadablePicture(f"refused: {image.width}×{image.height} pixels is {_PAST_LIMIT}")
            yield image
    except Image.DecompressionBombError as error:
        raise UnreadablePicture(f"refused: its number of pixels is {_PAST_LIMIT}") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadablePicture("not a picture in a format that fastmcl reads") from error
    except (UnreadablePicture, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders report damage with many types.
        raise UnreadablePicture(str(error) or type(error).__name__) from error


def picture_shape(file: BinaryIO) -> tuple[int, int, int]:
    with _opened(file) as image:
        return image.height, image.width, 1 if Image.getmodebase(image.mode) == "L" else 3


def decode_picture(file: BinaryIO, size: int, channels: int) -> np.ndarray:
    """The picture as a viewer shows it, resized on its short side and centre-cropped: uint8 HWC."""
    with _opened(file) as image:
        return _fit(_as_shown(image), size, channels)


def fit_pixels(pixels: np.ndarray, size: int, channels: int) -> np.ndarray:
    """The same for uint8 HWC pixels with 1, 3 or 4 channels."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return _fit(image, size, channels)
