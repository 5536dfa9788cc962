"""Bringing a picture of any size and colours to the height, width and channels that training sees."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from fastmcl.config.data import DataSettings, Fit, Resample, Size, height_and_width

HIDDEN_COLOUR = 128
"""Under a clear pixel. Files keep anything there, and the discriminator must not judge what nobody can see."""
FILTERS = {"lanczos": Image.Resampling.LANCZOS, "nearest": Image.Resampling.NEAREST}
MAX_SIDE_TOGETHER = 64
"""Larger images are resized sooner one by one, on every core."""

Box = tuple[int, int, int, int]


@dataclass(frozen=True)
class Frame:
    height: int
    width: int
    channels: int
    fit: Fit = "crop"
    resample: Resample = "lanczos"

    @staticmethod
    def of(size: Size, channels: int, settings: DataSettings) -> "Frame":
        return Frame(*height_and_width(size), channels, settings.fit, settings.resample)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    @property
    def keeps_alpha(self) -> bool:
        return self.channels == 4


def _largest_inside(outer: tuple[int, int], proportions: tuple[int, int]) -> Box:
    """Centred, in whole pixels, so that a picture whose short side already fits is not blurred."""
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


def _in_colours_of(frame: Frame, image: Image.Image, changes: list[str]) -> Image.Image:
    """An opaque picture gets its alpha only once it has its size."""
    if frame.keeps_alpha and image.mode == "RGBA":
        return image
    is_grey = frame.channels == 1
    if (Image.getmodebase(image.mode) == "L") != is_grey:
        changes.append("turned grey" if is_grey else "turned from grey to RGB")
    if frame.keeps_alpha:
        changes.append("with no transparency")
    mode = "L" if is_grey else "RGB"
    return image if image.mode == mode else image.convert("RGB").convert(mode)


def _place(frame: Frame, size: tuple[int, int], changes: list[str]) -> tuple[Box, Box]:
    """The part of the picture that is taken, and the part of the frame that it fills."""
    target = frame.width, frame.height
    whole, full = (0, 0, *size), (0, 0, *target)
    taken = _largest_inside(size, target) if frame.fit == "crop" else whole
    filled = _largest_inside(target, size) if frame.fit == "pad" else full
    if taken != whole:
        changes.append("cropped to the central square" if frame.height == frame.width else "cropped to the middle")
    elif filled != full:
        changes.append("padded")
    elif frame.fit == "stretch" and size[0] * frame.height != size[1] * frame.width:
        changes.append("stretched")
    if _size_of(taken) != _size_of(filled):
        changes.append("shrunk" if np.prod(_size_of(taken)) > np.prod(_size_of(filled)) else "enlarged")
    return taken, filled


def has_stray_hidden_colour(pixels: np.ndarray) -> bool:
    """Whether a clear one of these RGBA pixels has another colour than `framed` gives it."""
    return bool((pixels[pixels[..., 3] == 0, :3] != HIDDEN_COLOUR).any())


def framed(image: Image.Image, frame: Frame, background: str, changes: list[str]) -> np.ndarray:
    """uint8 HWC. Padding has the colour `background`, or is clear if the frame has alpha."""
    image = _in_colours_of(frame, image, changes)
    taken, filled = _place(frame, image.size, changes)
    mode, bars = ("RGBA", 0) if frame.keeps_alpha else (image.mode, background)
    canvas = Image.new(mode, (frame.width, frame.height), bars)
    canvas.paste(_resized(image, _size_of(filled), taken, frame.resample), filled)
    pixels = np.array(canvas).reshape(frame.shape)
    if frame.keeps_alpha:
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


def framed_together(images: np.ndarray, frame: Frame, changes: list[str]) -> np.ndarray:
    """`framed` for opaque uint8 NHWC images, all at once."""
    count, height, width, channels = images.shape
    if not images.flags.c_contiguous:  # From NCHW, this is twice as fast as numpy's own copy.
        images = np.stack([images[..., channel] for channel in range(channels)], axis=-1)
    if channels != frame.channels:
        converted = _in_colours_of(frame, _as_one_tall_image(images), changes)
        images = np.asarray(converted).reshape(count, height, width, frame.channels)
    (left, top, right, bottom), filled = _place(frame, (width, height), changes)
    if images.shape[1:] == frame.shape:
        return images
    across = _resized_across(images, _size_of(filled)[0], left, right)
    down = _resized_across(across.swapaxes(1, 2), _size_of(filled)[1], top, bottom).swapaxes(1, 2)
    canvas = np.zeros((count, *frame.shape), np.uint8)
    canvas[:, filled[1] : filled[3], filled[0] : filled[2]] = down
    return canvas


def can_frame_together(shape: tuple[int, ...], frame: Frame) -> bool:
    """Whether `framed_together` gives exactly what `framed` does for HWC images of this shape, and sooner."""
    if shape[2] == 4 or frame.keeps_alpha:
        return False
    if shape[:2] == frame.shape[:2]:
        return True
    if max(*shape[:2], frame.height, frame.width) > MAX_SIDE_TOGETHER or frame.resample != "lanczos":
        return False
    # For some shapes Pillow resizes down and then across, which rounds otherwise. Its rule differs by version.
    noise = np.random.default_rng(0).integers(0, 256, (32, *shape), np.uint8)
    each = [framed(_as_one_tall_image(image[None]), frame, "black", []) for image in noise]
    return np.array_equal(framed_together(noise, frame, []), each)
