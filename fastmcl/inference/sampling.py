"""What `fastmcl sample` draws and writes."""

from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.errors import UserError
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.choice import Choice
from fastmcl.inference.conditions import Conditions, like_the_data
from fastmcl.inference.latents import Latent, draw
from fastmcl.inference.seed_labels import write_labelled_folder, write_sheet_with_seeds
from fastmcl.inference.seeds import MOST_LATENTS
from fastmcl.inference.sheets import check_destination, write_samples
from fastmcl.inference.trained import Stored, picker

SAMPLES, SAMPLES_PER_INPUT = 64, 8


class Drawing(NamedTuple):
    drawn: Iterator[Stored]
    """Batches of samples, with their conditions unless `latents` has those."""
    total: int
    conditions: Conditions | None
    """Those that the user gave. Each has an equal run of the samples."""
    latents: list[Latent]
    """Each sample's, or none where they were neither given nor asked for."""

    @property
    def batches(self) -> Iterator[np.ndarray]:
        return (samples for samples, _ in self.drawn)


def _check_total(total: int) -> None:
    if total > MOST_LATENTS:
        raise UserError(f"--seeds, --latents and --save-latents take at most {MOST_LATENTS:,} samples; got {total:,}")


def _of_latents(choice: Choice, latents: list[Latent], conditions: Conditions | None) -> Drawing:
    return Drawing(((batch, None) for batch in draw(choice.trained, latents)), len(latents), conditions, latents)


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
    each, seed = whole_number("--count", each, 1), whole_number("--seed", seed, 0)
    if out is not None:  # Before the inputs are decoded.
        check_destination(out, each, trained.shapes.sample)
    conditions = choice.conditions()
    if conditions is None:
        pick, total = like_the_data(trained, seed, progress=choice.decoding), each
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
    return Drawing(trained.generate_with_conditions(total, seed, pick, head), total, conditions, [])


def _labelled(choice: Choice, drawing: Drawing) -> Iterator[tuple[np.ndarray, int | None, str]]:
    """Each picture with its seed, and the name of its class or its input."""
    classes, inputs = choice.trained.shapes.classes, drawing.conditions.names if drawing.conditions else []
    pictures: Any = chain.from_iterable(
        zip(batch, repeat(None) if conditions is None else conditions, strict=False)
        for batch, conditions in drawing.drawn
    )
    for number, (picture, condition) in enumerate(pictures):
        _, condition, seed = drawing.latents[number] if drawing.latents else (None, condition, None)
        if classes and condition is not None:
            yield picture, seed, classes[int(condition)]
        else:
            yield picture, seed, Path(inputs[number * len(inputs) // drawing.total]).stem if inputs else ""


def write_drawing(choice: Choice, drawing: Drawing, out: Path) -> None:
    """A sheet or a folder shows each picture's seed, where it has one, and a folder its class."""
    trained, (_, total, conditions, latents) = choice.trained, drawing
    pool, names = conditions or (None, [])
    seeds, shape, suffix = [latent.seed for latent in latents], trained.shapes.sample, out.suffix.lower()
    has_labels = any(seed is not None for seed in seeds) or (trained.shapes.classes and suffix != ".png")
    if suffix == ".npy" or trained.shapes.are_points or not has_labels:
        experts = trained.experts if trained.heads and not trained.task.condition else None
        write_samples(drawing.batches, total, shape, out, experts, pool, names)
        return
    check_destination(out, total, shape)
    if suffix == ".png":
        write_sheet_with_seeds(out, chain.from_iterable(drawing.batches), seeds, shape, pool)
    else:
        write_labelled_folder(out, _labelled(choice, drawing), len(set(seeds) - {None}) == total)
