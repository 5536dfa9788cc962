"""What a conditional generator is given: the user's classes, texts or pictures, or else the run's."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fastmcl.config.local_paths import require_paths
from fastmcl.data.datasets import decode_in_memory
from fastmcl.data.decode import Progress
from fastmcl.data.load import Samples, load_like
from fastmcl.data.sentences import embed
from fastmcl.errors import UserError, nearest
from fastmcl.inference.trained import Pick, TrainedRun, picker
from fastmcl.tasks.samples import load_samples

OPTIONS = {"class": "--class", "text": "--text", "image": "--input"}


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


def _in_proportion(counts: list[int], seed: int) -> np.ndarray:
    """A cycle of class numbers, any stretch of which has about these proportions."""
    rng, shares = np.random.default_rng(seed), np.array(counts) // np.gcd.reduce(counts)
    order = rng.permutation(len(shares))
    turns = [
        (np.arange(shares[number]) + (rank + 0.5) / len(order)) / shares[number] for rank, number in enumerate(order)
    ]
    cycle = order.repeat(shares[order])[np.concatenate(turns).argsort(kind="stable")]
    # Or every seed would start with the commonest class.
    return cycle if shares.max() == 1 else np.roll(cycle, rng.integers(len(cycle)))


def like_the_data(
    trained: TrainedRun, seed: int, repeat: int = 1, progress: Progress = lambda done, total: None
) -> Pick | None:
    """The conditions of samples that are given none: each as often as the run's data has it."""
    if trained.shapes.classes:
        return picker(_in_proportion(trained.class_counts, seed), repeat)
    return picker(run_conditions(trained, progress), repeat, seed)


def check_conditions(trained: TrainedRun, classes: list[str], texts: list[str], pictures: Path | None) -> None:
    """Refuse a kind of condition that the run does not take."""
    for given, condition, kind in (
        (classes, "class", "class-conditional"),
        (texts, "text", "text-to-image"),
        (pictures, "image", "translation"),
    ):
        if given and trained.task.condition != condition:
            raise UserError(f"{OPTIONS[condition]} needs a {kind} run")


def class_numbers(trained: TrainedRun, names: list[str]) -> np.ndarray:
    known = {name: number for number, name in enumerate(trained.shapes.classes)}
    for name in names:
        if name not in known:
            raise UserError(
                f"this run has no class {name!r}; the nearest of its {len(known)} is {nearest(name, known)!r}"
            )
    return np.array([known[name] for name in names])


def read_pictures(trained: TrainedRun, path: Path, progress: Progress, warn: Callable[[str], None]) -> Samples:
    """A picture, or a set of them, brought to the run's size as its own were."""
    samples = load_like(path, trained.config.data, progress)
    for note in samples.notes:
        warn(note)
    return samples


def pictures_in_memory(trained: TrainedRun, given: Any, progress: Progress, warn: Callable[[str], None]) -> np.ndarray:
    """A PIL image, an HWC array or a CHW tensor, or several, read as `read_pictures` reads files."""
    is_one = isinstance(given, Image.Image) or getattr(given, "ndim", 4) < 4
    images, warnings = decode_in_memory([given] if is_one else given, trained.config.data, progress)
    for line in warnings:
        warn(line)
    return images


def given_conditions(
    trained: TrainedRun,
    classes: list[str],
    texts: list[str],
    pictures: Path | None,
    progress: Progress,
    warn: Callable[[str], None],
) -> Conditions | None:
    """They must have passed `check_conditions`."""
    if classes:
        return Conditions(class_numbers(trained, classes), [])
    if texts:
        if not all(text.strip() for text in texts):
            raise UserError("--text is empty")
        require_paths(trained.config, "text.encoder")
        return Conditions(embed(texts, trained.config.text.encoder), [])
    if pictures is None:
        return None
    samples = read_pictures(trained, pictures, progress, warn)
    return Conditions(samples.array, samples.names)
