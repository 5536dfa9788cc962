"""What `fastmcl sample` draws and writes."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastmcl.errors import UserError
from fastmcl.inference.choice import Choice
from fastmcl.inference.conditions import Conditions, run_conditions
from fastmcl.inference.latents import Latent, draw
from fastmcl.inference.seed_labels import write_folder_with_seeds, write_sheet_with_seeds
from fastmcl.inference.seeds import MOST_LATENTS
from fastmcl.inference.sheets import check_destination, write_samples
from fastmcl.inference.trained import picker

SAMPLES, SAMPLES_PER_INPUT = 64, 8


class Drawing(NamedTuple):
    batches: Iterator[np.ndarray]
    total: int
    conditions: Conditions | None
    """Those that the user gave. Each has an equal run of the samples."""
    latents: list[Latent]
    """Each sample's, or none where they were neither given nor asked for."""


def _check_total(total: int) -> None:
    if total > MOST_LATENTS:
        raise UserError(f"--seeds, --latents and --save-latents take at most {MOST_LATENTS:,} samples; got {total:,}")


def _of_latents(choice: Choice, latents: list[Latent], conditions: Conditions | None) -> Drawing:
    return Drawing((draw(choice.trained, latent)[None] for latent in latents), len(latents), conditions, latents)


def named_samples(choice: Choice) -> Drawing:
    """Every latent, once for each condition given."""
    latents, conditions = choice.latents(), choice.conditions()
    _check_total(len(latents) * (1 if conditions is None else len(conditions.pool)))
    if conditions is not None:
        latents = [latent._replace(condition=condition) for condition in conditions.pool for latent in latents]
    return _of_latents(choice, latents, conditions)


def random_samples(
    choice: Choice, count: int | None, seed: int, head: int | None, keep_latents: bool, out: Path | None
) -> Drawing:
    """`count` for each condition given, from one stream of noise."""
    trained = choice.trained
    each = count if count is not None else SAMPLES_PER_INPUT if choice.pictures else SAMPLES
    if each < 1 or seed < 0:
        raise UserError(f"the count must be at least 1, and the seed at least 0; got {each} and {seed}")
    if out is not None:  # Before the inputs are decoded.
        check_destination(out, each, trained.shapes.sample)
    conditions = choice.conditions()
    if conditions is None:
        pick, total = picker(run_conditions(trained, choice.decoding), seed=seed), each
    else:
        pick, total = picker(conditions.pool, each), each * len(conditions.pool)
    if head is not None and total > each:
        raise UserError("--head takes one class, text or picture at a time")
    if keep_latents:  # They are drawn as they will be when read back.
        _check_total(total)
        latents = [
            Latent(noise, None if pick is None else pick(np.array([number]))[0])
            for number, noise in trained.numbered_noise(total, seed, pick, head)
        ]
        return _of_latents(choice, latents, conditions)
    if head is None:
        return Drawing(trained.generate(total, seed, pick), total, conditions, [])
    return Drawing(trained.generate_for_head(head, total, seed, pick), total, conditions, [])


def write_drawing(choice: Choice, drawing: Drawing, out: Path) -> None:
    """A sheet or a folder shows each picture's seed, where it has one."""
    trained, (batches, total, conditions, latents) = choice.trained, drawing
    pool, names = conditions or (None, [])
    seeds, shape, suffix = [latent.seed for latent in latents], trained.shapes.sample, out.suffix.lower()
    if suffix == ".npy" or trained.shapes.are_points or all(seed is None for seed in seeds):
        experts = trained.experts if trained.heads and not trained.task.condition else None
        write_samples(batches, total, shape, out, experts, pool, names)
        return
    check_destination(out, total, shape)
    pictures = (picture for batch in batches for picture in batch)
    if suffix == ".png":
        write_sheet_with_seeds(out, pictures, seeds, shape, pool)
    else:
        write_folder_with_seeds(out, pictures, seeds, choice.classes or [Path(name).stem for name in names])
