"""How the heads divide the samples."""

import numpy as np

IN_USE = 0.1
"""A head is in use when it has at least this fraction of an even share."""


def dead_heads(shares: np.ndarray) -> list[int]:
    return np.flatnonzero(shares < IN_USE * shares.sum() / len(shares)).tolist()


def purity(experts: np.ndarray, labels: np.ndarray) -> float:
    """The share of the samples whose head's commonest class is their own."""
    return sum(int(np.bincount(labels[experts == head]).max()) for head in np.unique(experts)) / len(labels)
