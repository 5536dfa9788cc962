"""The modes of a stacked set, as a classifier of its single channels finds them."""

import itertools
from pathlib import Path

import numpy as np

from fastmcl.data.load import Samples
from fastmcl.evaluation.classifier import Classifier, train_classifier
from fastmcl.metrics.stacked import CHANNELS, channel_labels, channel_pictures, mode_counts, modes_and_kl

MOST_SAMPLES = 30_000


def stacked_classifier(real: np.ndarray, modes: np.ndarray, classes: int, cache: Path) -> Classifier:
    """Trained on the channels of `real`, whose samples are on these `modes`, such as 100·red + 10·green + blue."""
    return train_classifier(channel_pictures(real[:MOST_SAMPLES]), channel_labels(modes[:MOST_SAMPLES], classes), cache)


def classifier_for(real: Samples, cache: Path) -> Classifier:
    """For a set that `data.stack_channels` made."""
    modes = real.read_classes()
    assert modes is not None
    classes = next(count for count in itertools.count(1) if count**CHANNELS > modes.max())
    return stacked_classifier(real.array, modes, classes, cache)


def count_modes(classifier: Classifier, samples: np.ndarray) -> np.ndarray:
    return mode_counts(classifier(channel_pictures(samples)), classifier.classes)


def stacked_scores(classifier: Classifier, counts: np.ndarray) -> dict[str, float]:
    covered, divergence = modes_and_kl(counts)
    return {
        "modes": len(counts),
        "modes_covered": covered,
        "mode_kl": divergence,
        "classifier_accuracy": classifier.accuracy,
    }
