"""Counting the samples on each mode, for the datasets whose modes are known."""

import itertools

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.builtin import RING_CENTRES, RING_SIGMA, is_ring
from fastmcl.data.cache import cache_folder
from fastmcl.data.dataset import Dataset
from fastmcl.evaluation.classifier import train_classifier
from fastmcl.metrics.modes import Modes, coverage
from fastmcl.metrics.moments import Standardiser
from fastmcl.metrics.stacked import CHANNELS, channel_images, channel_labels, mode_counts, modes_and_kl

MOST_CLASSIFIED = 30_000


class PointModes:
    def __init__(self, modes: Modes, standard: Standardiser | None = None) -> None:
        self._modes, self._standard = modes, standard

    def count(self, points: np.ndarray) -> np.ndarray:
        return self._modes.hits(points if self._standard is None else self._standard(points))

    def scores(self, counts: np.ndarray, total: int) -> dict[str, float]:
        return dict(zip(("modes_covered", "on_mode"), coverage(counts, total), strict=True))


class StackedModes:
    """A classifier of single channels finds them. A real sample's class is its mode, as 100·red + 10·green + blue."""

    def __init__(self, real: Dataset, data: DataSettings) -> None:
        modes = real.classes[real.required_labels("data.stack_channels")]
        classes = next(count for count in itertools.count(1) if count**CHANNELS > modes.max())
        images, labels = channel_images(real.array[:MOST_CLASSIFIED]), channel_labels(modes[:MOST_CLASSIFIED], classes)
        self._classifier = train_classifier(images, labels, cache_folder(data.cache))

    def count(self, images: np.ndarray) -> np.ndarray:
        return mode_counts(self._classifier(channel_images(images)), self._classifier.classes)

    def scores(self, counts: np.ndarray, total: int) -> dict[str, float]:
        covered, divergence = modes_and_kl(counts)
        return {"modes_covered": covered, "mode_kl": divergence, "classifier_accuracy": self._classifier.accuracy}


def modes_of(real: Dataset, data: DataSettings, standard: Standardiser | None) -> PointModes | StackedModes | None:
    """Points have a mode for each label, or the ring's."""
    if standard is not None and real.labels is not None:
        return PointModes(Modes.of_classes(standard(real.array), real.labels), standard)
    if is_ring(data):
        return PointModes(Modes(RING_CENTRES, np.full(len(RING_CENTRES), RING_SIGMA)))
    return StackedModes(real, data) if data.stack_channels else None
