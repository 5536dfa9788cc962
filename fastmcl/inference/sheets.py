"""Samples as pictures and files."""

import io
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from fastmcl.data.decode import write_npy_header
from fastmcl.errors import UserError
from fastmcl.files import atomic_file, require_disk_space, write_atomically

MAX_SHEET_PIXELS = 2**26
MAX_PLOTTED_POINTS = 10**6
DISK_BLOCK = 4096


def png(pixels: np.ndarray) -> bytes:
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(content, "PNG", compress_level=3)
    return content.getvalue()


def grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """uint8 NHWC images side by side, with a grey line between them."""
    count, height, width, channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + 1, width + 1, channels), 128, np.uint8)
    cells[..., 3:] = 255  # The lines are opaque.
    cells[:count, :height, :width] = images
    sheet = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return sheet.reshape(rows * (height + 1), columns * (width + 1), channels)[:-1, :-1]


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


def sheet(samples: np.ndarray, experts: np.ndarray | None = None, real: np.ndarray | None = None) -> bytes:
    return scatter(samples, experts, real) if samples.ndim == 2 else png(grid(samples))


def rows_sheet(images: np.ndarray, conditions: np.ndarray) -> bytes:
    """A row for each condition. One that is itself a picture starts its row."""
    rows = images.reshape(len(conditions), -1, *images.shape[1:])
    if conditions.ndim == 4:
        rows = np.concatenate([conditions[:, None], rows], axis=1)
    return png(grid(rows.reshape(-1, *images.shape[1:]), rows.shape[1]))


def sheet_count(shape: tuple[int, ...]) -> int:
    """How many samples a run's own sheets show."""
    pixels = math.prod(shape[1:])
    return 2048 if len(shape) == 1 else 100 if pixels <= 64**2 else 36 if pixels <= 256**2 else 9


def _write_array(batches: Iterable[np.ndarray], count: int, path: Path) -> None:
    with atomic_file(path) as file:
        for batch in batches:
            if file.tell() == 0:
                write_npy_header(file, (count, *batch.shape[1:]), batch.dtype.type)
            file.write(batch.tobytes())


def _write_folder(batches: Iterable[np.ndarray], folder: Path, count: int, names: list[str]) -> None:
    for index, image in enumerate(image for batch in batches for image in batch):
        source, number = divmod(index, count // len(names) if names else count)
        # The first number keeps apart inputs of one name from different folders.
        stem = f"{source:06d}-{Path(names[source]).stem[:40]}-{number}" if names else f"{number:06d}"
        write_atomically(folder / f"{stem}.png", png(image), durable=False)


def _looks_like_a_file(out: Path) -> bool:
    """walk.mp4 does, and samples-0.5 does not."""
    extension = out.suffix[1:]
    return extension.isalpha() or (extension.isalnum() and len(extension) <= 4 and not extension.isdigit())


def check_destination(out: Path, count: int, shape: tuple[int, ...]) -> None:
    """Raise unless `write_samples` can put that many samples of this shape at `out`."""
    suffix, are_points = out.suffix.lower(), len(shape) == 1
    if suffix in (".npy", ".png") and out.is_dir():
        raise UserError(f"{out} is a folder")
    if suffix == ".npy":
        size = count * math.prod(shape) * (4 if are_points else 1)
        require_disk_space(out, size, f"{count:,} samples", "lower --count")
    elif suffix == ".png":
        most = MAX_PLOTTED_POINTS if are_points else MAX_SHEET_PIXELS // math.prod(shape[1:])
        if count > most:
            raise UserError(f"one picture holds at most {most:,} of these samples; write a .npy file instead")
    elif are_points or (_looks_like_a_file(out) and not out.is_dir()):
        raise UserError(f"--out must be FILE.png, FILE.npy or, for images, a folder; got {out}")
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists and is not an empty folder")
    else:  # A file takes a block at least, and a generated picture hardly compresses to a quarter.
        require_disk_space(out, count * max(DISK_BLOCK, math.prod(shape) // 4), f"{count:,} pictures", "lower --count")


def write_samples(
    batches: Iterable[np.ndarray],
    count: int,
    shape: tuple[int, ...],
    out: Path,
    experts: Callable[[np.ndarray], np.ndarray] | None,
    conditions: np.ndarray | None,
    names: list[str],
) -> None:
    """A sheet, an array or a folder of pictures, as `out` says. Each of `conditions` has an equal run of samples."""
    check_destination(out, count, shape)
    suffix, are_points = out.suffix.lower(), len(shape) == 1
    if suffix == ".npy":
        _write_array(batches, count, out)
    elif suffix == ".png":
        samples = np.concatenate([*batches])
        if not are_points and conditions is not None and (len(conditions) > 1 or conditions.ndim == 4):
            write_atomically(out, rows_sheet(samples, conditions))
        else:
            write_atomically(out, sheet(samples, experts(samples) if are_points and experts else None))
    else:
        _write_folder(batches, out, count, names)
