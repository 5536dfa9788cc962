"""Style mixing (Karras et al., 2019): each row's image, with some layers' styles taken from each column's."""

from pathlib import Path
from typing import Any

import numpy as np

from fastmcl.errors import UserError
from fastmcl.files import require_suffix
from fastmcl.inference.generator import Batch, TrainedRun
from fastmcl.inference.latents import Latent, draw, in_w
from fastmcl.inference.sample import SampleRequest, SampleStream
from fastmcl.inference.seeds import MOST_LATENTS, Seeds, listed_seeds
from fastmcl.inference.write import Labeller, check_destination, grid, write_png
from fastmcl.models.registry import StyleBased


def _styles(trained: TrainedRun, seeds: list[int], classes: Any) -> list[Latent]:
    stream = SampleRequest(trained, seeds=seeds, classes=classes).named()
    if stream.total != len(seeds):
        raise UserError("style mixing takes one --class at a time")
    return in_w(trained, list(stream.latents))


def _mixed(rows: list[Latent], columns: list[Latent], layers: Seeds | None) -> list[Latent]:
    """The table, row by row. Its corner repeats the first column."""
    count = len(rows[0].value)
    taken = range(count // 2) if layers is None else listed_seeds(layers, "--layers")
    if max(taken) >= count:
        raise UserError(f"--layers must be from 0 to {count - 1}; got {max(taken)}")
    is_taken, latents = np.isin(np.arange(count), taken)[:, None], [columns[0], *columns]
    for row in rows:
        latents += [row, *(Latent(np.where(is_taken, column.value, row.value)) for column in columns)]
    return latents


def style_mixing(
    trained: TrainedRun, rows: Seeds, columns: Seeds, layers: Seeds | None, classes: Any, out: Path | None
) -> np.ndarray:
    if not isinstance(trained.generator, StyleBased):
        raise UserError(f"style mixing needs a StyleGAN2 run; this one's model is {trained.config.model.kind}")
    down, across = listed_seeds(rows, "--rows"), listed_seeds(columns, "--columns")
    if (count := (1 + len(down)) * (1 + len(across))) > MOST_LATENTS:
        raise UserError(f"--rows and --columns may give at most {MOST_LATENTS:,} images; got {count:,}")
    label = Labeller(trained.shapes.sample, len(str(max(down + across))))
    if out is not None:
        require_suffix(out, ".png")
        check_destination(out, count, label.shape)
    latents = _mixed(_styles(trained, down, classes), _styles(trained, across, classes), layers)
    images = SampleStream(trained, map(Batch, draw(trained, latents)), count).gather("give fewer rows or columns")
    images[0] = 255
    if out is not None:
        seeds = [None, *across, *(seed for row in down for seed in [row, *[None] * len(across)])]
        write_png(out, grid(np.stack([*map(label, images, seeds)]), 1 + len(across)))
    return images.reshape(1 + len(down), -1, *images.shape[1:])
