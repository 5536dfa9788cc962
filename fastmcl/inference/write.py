"""Samples as grids, plots and files."""

import io
import math
import re
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from fastmcl.data.arrays import write_npy_header
from fastmcl.data.normalise import to_network, to_stored
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, require_disk_space, write_atomically
from fastmcl.inference.sample import SampleStream
from fastmcl.models.pair_networks import bicubic

MOST_GRID_PIXELS = 2**26
MOST_PLOTTED_POINTS = 10**6
DISK_BLOCK = 4096
SMALLEST_FONT = 10


def as_pil(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)


def _save_png(image: np.ndarray, file: BinaryIO) -> None:
    as_pil(image).save(file, "PNG", compress_level=3)


def png(image: np.ndarray) -> bytes:
    _save_png(image, content := io.BytesIO())
    return content.getvalue()


def write_png(path: Path, image: np.ndarray, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        _save_png(image, file)


def grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """uint8 NHWC images side by side, with a grey line between them."""
    count, height, width, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + 1, width + 1, channels), 128, np.uint8)
    cells[..., 3:] = 255  # The lines are opaque.
    cells[:count, :height, :width] = images
    rows_of_cells = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return rows_of_cells.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]


def scatter(points: np.ndarray, experts: np.ndarray | None = None, real: np.ndarray | None = None) -> bytes:
    """The first two coordinates, coloured by expert, over the real points in grey."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    def plane(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[:, 0], values[:, 1] if values.shape[1] > 1 else np.linspace(0, 1, len(values))

    figure = Figure(figsize=(5, 5))
    axes = figure.add_axes((0.1, 0.08, 0.86, 0.86))
    if real is not None:
        axes.scatter(*plane(real), s=14, color="0.85", linewidths=0)
    palette = colormaps["tab10" if experts is None or experts.max() < 10 else "tab20"]
    axes.scatter(*plane(points), s=4, color=palette(0 if experts is None else experts % palette.N), linewidths=0)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def sample_grid(samples: np.ndarray, experts: np.ndarray | None = None, real: np.ndarray | None = None) -> bytes:
    return scatter(samples, experts, real) if samples.ndim == 2 else png(grid(samples))


def comparable(inputs: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Input images with the height, width and channels of their outputs."""
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[shape[2]]
    converted = np.array([as_pil(image).convert(mode) for image in inputs]).reshape(*inputs.shape[:3], -1)
    return to_stored(bicubic(to_network(torch.from_numpy(converted)), shape[0] // inputs.shape[1])).numpy()


def grid_by_condition(images: np.ndarray, conditions: np.ndarray) -> bytes:
    """A row for each condition. One that is itself an image starts its row."""
    rows = images.reshape(len(conditions), -1, *images.shape[1:])
    if conditions.ndim == 4:
        rows = np.concatenate([comparable(conditions, images.shape[1:])[:, None], rows], axis=1)
    return png(grid(rows.reshape(-1, *images.shape[1:]), rows.shape[1]))


def grid_by_head(real: np.ndarray, generated: np.ndarray, captions: list[str]) -> bytes:
    """Both are `[M, count, H, W, C]`. Each head has a block: its real images, a gap, its generated ones, a caption."""
    gap = np.full((real.shape[2], 4, real.shape[4]), 255, np.uint8)
    pairs = zip(real, generated, strict=True)
    blocks = np.stack([np.concatenate([*ours, gap, *theirs, gap, gap, gap], 1) for ours, theirs in pairs])
    label = Labeller((blocks.shape[3], *blocks.shape[1:3]), 1, SMALLEST_FONT + 2)
    return png(grid(np.stack([*map(label, blocks, captions)]), math.ceil(math.sqrt(len(blocks)) / 2)))


def preview_count(shape: tuple[int, ...]) -> int:
    """How many samples a run's own grids show."""
    pixels = math.prod(shape[1:])
    return 2048 if len(shape) == 1 else 100 if pixels <= 64**2 else 36 if pixels <= 256**2 else 9


def looks_like_a_file(out: Path) -> bool:
    """walk.mp4 does, and samples-0.5 does not."""
    extension = out.suffix[1:]
    is_extension = extension.isalpha() or (extension.isalnum() and len(extension) <= 4 and not extension.isdigit())
    return is_extension and not out.is_dir()


def require_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder")


def check_destination(out: Path, count: int, shape: tuple[int, ...]) -> None:
    """Raise unless `write_samples` can put that many samples of this shape at `out`."""
    suffix, are_points = out.suffix.lower(), len(shape) == 1
    if suffix in (".npy", ".png") and out.is_dir():
        raise UserError(f"{out} is a folder")
    if suffix == ".npy":
        size = count * math.prod(shape) * (4 if are_points else 1)
        require_disk_space(out, size, f"{count:,} samples", "lower --count")
    elif suffix == ".png":
        most = MOST_PLOTTED_POINTS if are_points else MOST_GRID_PIXELS // math.prod(shape[1:])
        if count > most:
            raise UserError(f"one image holds at most {most:,} of these samples; write a .npy file instead")
    elif are_points or looks_like_a_file(out):
        raise UserError(f"--out must be FILE.png, FILE.npy or, for images, a folder; got {out}")
    else:
        require_new_folder(out)
        # A file takes a block at least, and a generated image hardly compresses to a quarter.
        require_disk_space(out, count * max(DISK_BLOCK, math.prod(shape) // 4), f"{count:,} images", "lower --count")


class Labeller:
    """Puts a seed under an image, on a cell that is wide enough for the longest."""

    def __init__(self, shape: tuple[int, ...], digits: int, size: int = 0) -> None:
        channels, height, width = shape
        size = size or max(SMALLEST_FONT, width // 16)
        self._font = ImageFont.load_default(size)
        self.shape = channels, height + size + 2, max(width, int(self._font.getlength("0" * digits)) + 4)

    def __call__(self, image: np.ndarray, seed: int | str | None = None) -> np.ndarray:
        (channels, height, width), (top, inner, _) = self.shape, image.shape
        strip = Image.new("L", (width, height - top), 255)
        if seed is not None:
            ImageDraw.Draw(strip).text((width // 2, strip.height // 2), str(seed), 0, self._font, "mm")
        cell = np.full((height, width, channels), 255, np.uint8)
        cell[:top, (width - inner) // 2 :][:, :inner] = image
        cell[top:, :, :3] = np.asarray(strip)[..., None]
        return cell


def _as_png(stream: SampleStream, out: Path) -> bytes:
    """Seeds are shown under their images, unless there is only one. Several conditions have a row each."""
    trained, seeds = stream.trained, [latent.seed for latent in stream.latents]
    if trained.shapes.are_points:
        points = stream.gather("write a .npy file instead")
        return scatter(points, trained.experts(points) if trained.heads and not trained.condition else None)
    images, conditions = stream.samples(), None if stream.given is None else stream.given.values
    if known := set(seeds) - {None}:
        if stream.total == 1:
            return png(*images)
        label = Labeller(trained.shapes.sample, max(len(str(seed)) for seed in known))
        check_destination(out, stream.total, label.shape)
        images = map(label, images, seeds)
    cells = np.stack([*images])
    if conditions is not None and len(conditions) > 1:
        return grid_by_condition(cells, conditions)
    return png(grid(cells))


def _labelled(stream: SampleStream) -> Iterator[tuple[np.ndarray, str]]:
    """Each image with its condition's label, if it has one."""
    trained, latents = stream.trained, iter(stream.latents)
    for samples, conditions, _ in stream.batches:
        values = [next(latents).condition for _ in samples] if stream.latents else conditions
        for image, value in zip(samples, repeat(None) if values is None else values, strict=False):
            has_label = value is not None and trained.condition.label_option
            yield image, trained.condition.labels(trained, np.array([value]))[0] if has_label else ""


def _write_folder(stream: SampleStream, folder: Path) -> None:
    """seed0003.png or, where seeds do not tell the images apart, 000007-CONDITION-seed0003.png."""
    seeds = [latent.seed for latent in stream.latents]
    known = set(seeds) - {None}
    for number, ((image, label), seed) in enumerate(zip(_labelled(stream), chain(seeds, repeat(None)), strict=False)):
        if len(known) == stream.total:
            name = f"seed{seed:04d}"
        else:
            parts = f"{number:06d}", re.sub(r"\W+", "_", label)[:40], "" if seed is None else f"seed{seed:04d}"
            name = "-".join(filter(None, parts))
        write_png(folder / f"{name}.png", image, durable=False)


def _write_array(stream: SampleStream, path: Path) -> None:
    with atomic_file(path) as file:
        for samples, _, _ in stream.batches:
            if file.tell() == 0:
                write_npy_header(file, (stream.total, *samples.shape[1:]), samples.dtype.type)
            file.write(samples.tobytes())


def write_samples(stream: SampleStream, out: Path) -> None:
    """A grid, an array or a folder of images, as `out` says."""
    check_destination(out, stream.total, stream.trained.shapes.sample)
    if out.suffix.lower() == ".npy":
        _write_array(stream, out)
    elif out.suffix.lower() == ".png":
        write_atomically(out, _as_png(stream, out))
    else:
        _write_folder(stream, out)
