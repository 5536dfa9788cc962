"""Samples for the user's input images, each at its own size and proportions."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from fastmcl.data.dataset import Dataset
from fastmcl.data.images.decode import decode_image
from fastmcl.data.images.parts import OwnSize
from fastmcl.data.load import reader_of
from fastmcl.errors import UserError
from fastmcl.files import atomic_file
from fastmcl.inference.latents import repeatably
from fastmcl.inference.sample import SampleStream
from fastmcl.inference.tiles import translate
from fastmcl.inference.write import MOST_GRID_PIXELS, Labeller, check_destination, comparable, grid, write_png


class Translated(NamedTuple):
    source: np.ndarray
    samples: Iterator[tuple[np.ndarray, int | None]]
    """Each with its seed, if it has one."""


def _as_first_read(stream: SampleStream) -> Dataset:
    assert stream.given is not None and stream.given.images is not None
    return stream.given.images


def _translated(stream: SampleStream, path: Path) -> Iterator[Translated]:
    """The stream gives the noise, and how a first reading of the inputs went."""
    trained, read = stream.trained, _as_first_read(stream)
    reader, latents = reader_of(trained.config.data.for_other_files(), path), iter(stream.latents)
    spec, ranges = OwnSize(0, 0, read.array.shape[3]), replace(reader.ranges(), chosen=read.report.ranges)
    rows, progress = set(read.source_rows().tolist()), trained.feedback.progress("sampling")

    def samples(image: np.ndarray) -> Iterator[tuple[np.ndarray, int | None]]:
        for latent in islice(latents, stream.total // len(rows)):
            with repeatably(trained):
                sample = translate(trained, latent.value, image)
            yield sample, latent.seed

    for done, item in enumerate((item for row, item in enumerate(reader.items()) if row in rows), 1):
        with item.opened() as source:
            image = decode_image(source, spec, ranges).pixels
        yield Translated(image, samples(image))
        progress(done, len(rows))


def as_array(stream: SampleStream, path: Path) -> np.ndarray:
    samples: list[np.ndarray] = []
    for sample in (sample for each in _translated(stream, path) for sample, _ in each.samples):
        if samples and sample.shape != samples[0].shape:
            raise UserError("the inputs differ in size, so no array can hold their samples; write them to a folder")
        samples.append(sample)
    return np.stack(samples)


def _as_one_image(stream: SampleStream, path: Path) -> np.ndarray:
    """One sample alone, or else a row for each input, which starts it. Seeds are shown under their samples."""
    cells: list[tuple[np.ndarray, int | None]] = []
    height = width = 0
    for source, samples in _translated(stream, path):
        first = len(cells)
        for sample, seed in samples:
            if stream.total == 1:
                return sample
            cells.append((sample, seed))
            height, width = max(height, sample.shape[0]), max(width, sample.shape[1])
            if stream.total * height * width > MOST_GRID_PIXELS:
                raise UserError("one image cannot hold so many samples of this size; give a folder as --out")
        cells.insert(first, (comparable(source[None], sample.shape)[0], None))
    images = [np.pad(x, ((0, height - len(x)), (0, width - x.shape[1]), (0, 0)), constant_values=128) for x, _ in cells]
    if known := {seed for _, seed in cells if seed is not None}:
        label = Labeller((sample.shape[2], height, width), len(str(max(known))))
        images = [label(image, seed) for image, (_, seed) in zip(images, cells, strict=True)]
    return grid(np.stack(images), len(cells) - first)


def _file_stems(images: Dataset) -> list[str]:
    """Without their extensions, unless those tell two apart. An archive's names may point anywhere, so `..` goes."""
    files = [PurePosixPath(name).parts for name in images.names]
    paths = [PurePosixPath(*(part for part in parts if part not in ("..", "/"))) for parts in files]
    for stems in ([str(path.with_suffix("")) for path in paths], [*map(str, paths)]):
        if files and max(Counter(map(str.casefold, stems)).values()) == 1:
            return stems
    return [f"{number:06d}" for number in range(len(images))]


def write_own_size(stream: SampleStream, path: Path, out: Path) -> None:
    """An image, an array, or a folder with the inputs' own names."""
    check_destination(out, 1, stream.trained.shapes.sample)
    if out.suffix.lower() == ".png":
        write_png(out, _as_one_image(stream, path))
    elif out.suffix.lower() == ".npy":
        samples = as_array(stream, path)
        with atomic_file(out) as file:
            np.save(file, samples)
    else:
        stems = _file_stems(_as_first_read(stream))
        for stem, each in zip(stems, _translated(stream, path), strict=True):
            for number, (sample, seed) in enumerate(each.samples):
                variant = f"-{number}" * (stream.total > len(stems)) + ("" if seed is None else f"-seed{seed:04d}")
                write_png(out / f"{stem}{variant}.png", sample, durable=False)
