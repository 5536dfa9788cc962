"""What `fastmcl sample` gives a conditional generator: the user's classes, texts or pictures, or else the run's."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.decode import Progress
from fastmcl.data.load import cache_folder, load_images
from fastmcl.data.sentences import embed
from fastmcl.errors import UserError, nearest
from fastmcl.inference.trained import TrainedRun
from fastmcl.tasks.samples import load_samples


class Conditions(NamedTuple):
    pool: np.ndarray
    names: list[str]


def run_conditions(trained: TrainedRun, progress: Progress = lambda done, total: None) -> np.ndarray | None:
    """Every class, or the conditions in the run's own data."""
    if trained.shapes.classes:
        return np.arange(len(trained.shapes.classes))
    if trained.task.condition is None:
        return None
    return load_samples(trained.config, progress, trained.is_reversed, training=False).conditions


def check_conditions(trained: TrainedRun, classes: list[str], texts: list[str], pictures: Path | None) -> None:
    """Refuse a kind of condition that the run does not take."""
    for option, given, condition, kind in (
        ("--class", classes, "class", "class-conditional"),
        ("--text", texts, "text", "text-to-image"),
        ("--input", pictures, "image", "translation"),
    ):
        if given and trained.task.condition != condition:
            raise UserError(f"{option} needs a {kind} run")


def given_conditions(
    trained: TrainedRun,
    classes: list[str],
    texts: list[str],
    pictures: Path | None,
    progress: Progress,
    warn: Callable[[str], None],
) -> Conditions | None:
    """They must have passed `check_conditions`."""
    config, known = trained.config, trained.shapes.classes
    if classes:
        for name in classes:
            if name not in known:
                raise UserError(
                    f"this run has no class {name!r}; the nearest of its {len(known)} is {nearest(name, known)!r}"
                )
        return Conditions(np.array([known.index(name) for name in classes]), [])
    if texts:
        if not all(text.strip() for text in texts):
            raise UserError("--text is empty")
        return Conditions(embed(texts, config.text.encoder), [])
    if pictures is None:
        return None
    settings = DataSettings(range=config.data.range)  # The run's other ways of reading belong to its own files.
    samples = load_images(pictures, config.data.size, config.data.channels, cache_folder(), progress, settings=settings)
    for note in samples.notes:
        warn(note)
    return Conditions(samples.array, samples.names)
