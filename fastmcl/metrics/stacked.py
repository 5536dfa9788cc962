"""Stacked MNIST's scores (Metz et al., 2017). Each channel shows one class, and each combination is a mode."""

import numpy as np

from fastmcl.metrics.clusters import kl_divergence

CHANNELS = 3


def channel_images(stacked: np.ndarray) -> np.ndarray:
    """`[N, H, W, 3]` as `[3N, H, W, 1]`: the first sample's red, green and blue, then the second's."""
    return stacked.transpose(0, 3, 1, 2).reshape(-1, *stacked.shape[1:3], 1)


def channel_labels(modes: np.ndarray, classes: int) -> np.ndarray:
    """The class of each of `channel_images`. A mode's number has them as its digits, red first."""
    return np.stack(np.unravel_index(modes, (classes,) * CHANNELS), axis=1).ravel()


def mode_counts(labels: np.ndarray, classes: int) -> np.ndarray:
    """How many samples are on each mode, from the classes of their `channel_images`."""
    modes = np.ravel_multi_index(tuple(labels.reshape(-1, CHANNELS).T), (classes,) * CHANNELS)
    return np.bincount(modes, minlength=classes**CHANNELS)


def modes_and_kl(counts: np.ndarray) -> tuple[int, float]:
    """The modes that have a sample, and KL(generated ‖ uniform) in nats."""
    return int(np.count_nonzero(counts)), kl_divergence(counts / counts.sum(), np.full(len(counts), 1 / len(counts)))
