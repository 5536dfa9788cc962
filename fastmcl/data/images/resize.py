"""Bringing an image of any size and colours to the height, width and channels that training sees."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fastmcl.config.data import DataSettings, Fit, Resample, size_text
from fastmcl.models.grid import GridSizes

HIDDEN_COLOUR = 128
"""Under a clear pixel. Files keep anything there, and the discriminator must not judge what nobody can see."""
FILTERS = {"lanczos": Image.Resampling.LANCZOS, "nearest": Image.Resampling.NEAREST}
MAX_SIDE_TOGETHER = 64
"""Larger images are resized sooner one by one, on every core."""
NOTABLE_CROP = 0.2

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class ResizeSpec:
    height: int
    width: int
    channels: int
    fit: Fit = "crop"
    resample: Resample = "lanczos"

    @staticmethod
    def of(settings: DataSettings) -> "ResizeSpec":
        channels, height, width = settings.image_shape
        return ResizeSpec(height, width, channels, settings.fit, settings.resample)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def keeps_alpha(self) -> bool:
        return self.channels == 4

    def part_of(self, image: Image.Image) -> tuple[Image.Image, "ResizeSpec"]:
        """What is taken of an image, and how that is fitted."""
        return image, self


def _largest_inside(outer: tuple[int, int], proportions: tuple[int, int]) -> Box:
    """Centred, in whole pixels, so that an image whose short side already fits is not blurred."""
    (outer_width, outer_height), (across, down) = outer, proportions
    width = max(1, min(outer_width, round(outer_height * across / down)))
    height = max(1, min(outer_height, round(outer_width * down / across)))
    left, top = (outer_width - width) // 2, (outer_height - height) // 2
    return left, top, left + width, top + height


def _size_of(box: Box) -> tuple[int, int]:
    return box[2] - box[0], box[3] - box[1]


def _resized_with_alpha(image: Image.Image, size: tuple[int, int], box: Box) -> Image.Image:
    """Each colour counts by its alpha. Pillow does that in 8 bits, which leaves faint pixels in false colours."""

    def resized(band: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(band).resize(size, Image.Resampling.LANCZOS, box))

    alpha = np.asarray(image.getchannel("A"), np.float32)
    coverage = resized(alpha)
    colours = [resized(alpha * np.asarray(image.getchannel(band))) / np.maximum(coverage, 0.5) for band in "RGB"]
    return Image.fromarray(np.rint(np.dstack([*colours, coverage])).clip(0, 255).astype(np.uint8))


def _resized(image: Image.Image, size: tuple[int, int], box: Box, resample: Resample) -> Image.Image:
    if size == _size_of(box):
        return image.crop(box)
    if image.mode == "RGBA" and resample == "lanczos":
        return _resized_with_alpha(image, size, box)
    return image.resize(size, FILTERS[resample], box)


def _in_colours_of(spec: ResizeSpec, image: Image.Image, changes: list[str]) -> Image.Image:
    """An opaque image gets its alpha only once it has its size."""
    if spec.keeps_alpha and image.mode == "RGBA":
        return image
    is_grey = spec.channels == 1
    if (Image.getmodebase(image.mode) == "L") != is_grey:
        changes.append("turned grey" if is_grey else "turned from grey to RGB")
    if spec.keeps_alpha:
        changes.append("with no transparency")
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert("RGB").convert(mode)


def _place(spec: ResizeSpec, size: tuple[int, int], changes: list[str]) -> tuple[Box, Box]:
    """The part of the image that is taken, and the part of the result that it fills."""
    target = spec.width, spec.height
    whole, full = (0, 0, *size), (0, 0, *target)
    taken = _largest_inside(size, target) if spec.fit == "crop" else whole
    filled = _largest_inside(target, size) if spec.fit == "pad" else full
    if taken != whole:
        changes.append("cropped to the central square" if spec.height == spec.width else "cropped to the middle")
    elif filled != full:
        changes.append("padded")
    elif spec.fit == "stretch" and size[0] * spec.height != size[1] * spec.width:
        changes.append("stretched")
    if _size_of(taken) != _size_of(filled):
        changes.append("shrunk" if np.prod(_size_of(taken)) > np.prod(_size_of(filled)) else "enlarged")
    return taken, filled


def has_stray_hidden_colour(pixels: np.ndarray) -> bool:
    """Whether a clear one of these RGBA pixels has another colour than `resize` gives it."""
    return bool((pixels[pixels[..., 3] == 0, :3] != HIDDEN_COLOUR).any())


def resize(image: Image.Image, spec: ResizeSpec, background: str, changes: list[str]) -> np.ndarray:
    """uint8 HWC. Padding has the colour `background`, or is clear if the result has alpha."""
    image, spec = spec.part_of(_in_colours_of(spec, image, changes))
    taken, filled = _place(spec, image.size, changes)
    mode, bars = ("RGBA", 0) if spec.keeps_alpha else (image.mode, background)
    canvas = Image.new(mode, (spec.width, spec.height), bars)
    canvas.paste(_resized(image, _size_of(filled), taken, spec.resample), filled)
    pixels = np.array(canvas).reshape(spec.shape)
    if spec.keeps_alpha:
        pixels[pixels[..., 3] == 0, :3] = HIDDEN_COLOUR
    return pixels


def _as_one_tall_image(images: np.ndarray) -> Image.Image:
    rows = images.reshape(-1, *images.shape[2:])
    return Image.fromarray(rows[..., 0] if rows.shape[2] == 1 else rows)


def _resized_across(images: np.ndarray, width: int, left: int, right: int) -> np.ndarray:
    """Each row is resized on its own, so all the images can be one tall one."""
    tall = _as_one_tall_image(images)
    resized = _resized(tall, (width, tall.height), (left, 0, right, tall.height), "lanczos")
    return np.asarray(resized).reshape(*images.shape[:2], width, -1)


def resize_together(images: np.ndarray, spec: ResizeSpec, changes: list[str]) -> np.ndarray:
    """`resize` for opaque uint8 NHWC images, all at once."""
    count, height, width, channels = images.shape
    if not images.flags.c_contiguous:  # From NCHW, this is twice as fast as numpy's own copy.
        images = np.stack([images[..., channel] for channel in range(channels)], axis=-1)
    if channels != spec.channels:
        converted = _in_colours_of(spec, _as_one_tall_image(images), changes)
        images = np.asarray(converted).reshape(count, height, width, spec.channels)
    (left, top, right, bottom), filled = _place(spec, (width, height), changes)
    if images.shape[1:] == spec.shape:
        return images
    across = _resized_across(images, _size_of(filled)[0], left, right)
    down = _resized_across(across.swapaxes(1, 2), _size_of(filled)[1], top, bottom).swapaxes(1, 2)
    canvas = np.zeros((count, *spec.shape), np.uint8)
    canvas[:, filled[1] : filled[3], filled[0] : filled[2]] = down
    return canvas


def can_resize_together(shape: tuple[int, ...], spec: ResizeSpec) -> bool:
    """Whether `resize_together` gives exactly what `resize` does for HWC images of this shape, and sooner."""
    if shape[2] == 4 or spec.keeps_alpha or type(spec) is not ResizeSpec:
        return False
    if shape[:2] == spec.shape[:2]:
        return True
    if max(*shape[:2], spec.height, spec.width) > MAX_SIDE_TOGETHER or spec.resample != "lanczos":
        return False
    # For some shapes Pillow resizes down and then across, which rounds otherwise. Its rule differs by version.
    noise = np.random.default_rng(0).integers(0, 256, (32, *shape), np.uint8)
    each = [resize(_as_one_tall_image(image[None]), spec, "black", []) for image in noise]
    return np.array_equal(resize_together(noise, spec, []), each)


def crop_advice(spec: ResizeSpec, aspects: Counter[float]) -> str:
    """What the crop discards, if that is much. `aspects` counts the images by their width over their height."""

    def discarded(size: tuple[int, int]) -> float:
        ratios = np.array(list(aspects)) * size[0] / size[1]
        return float(1 - np.average(np.minimum(ratios, 1 / ratios), weights=list(aspects.values())))

    size = spec.height, spec.width
    if spec.fit != "crop" or (lost := discarded(size)) < NOTABLE_CROP:
        return ""
    advice = f'discards {lost:.0%} of the average image; data.fit = "pad" or "stretch" keeps it all'
    best = min(GridSizes(max(size), max(size)).all(), key=discarded, default=size)
    if discarded(best) <= lost / 2:
        advice += f", and data.size = {size_text(*best)}, if the model takes it, keeps {1 - discarded(best):.0%}"
    return advice
