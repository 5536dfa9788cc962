"""KID's formula (Bińkowski et al., 2018), on any features."""

import math

import numpy as np

BLOCK = 1000


def _kernel(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    linear = (first @ second.T).astype(np.float64) / first.shape[1] + 1
    return linear * linear * linear


def _mean_within(rows: np.ndarray) -> float:
    kernel = _kernel(rows, rows)
    return float((kernel.sum() - kernel.trace()) / (len(rows) * (len(rows) - 1)))


def kernel_distance(generated: np.ndarray, real: np.ndarray) -> float:
    """The unbiased squared MMD under a cubic kernel, which can be slightly negative. The rows must be in random order.

    Each block of rows meets itself and one block of the other set, so the time is linear in the rows.
    """
    ours, theirs = (np.array_split(rows, math.ceil(len(rows) / BLOCK)) for rows in (generated, real))
    meetings = range(max(len(ours), len(theirs)))
    across = np.mean([_kernel(ours[i % len(ours)], theirs[i % len(theirs)]).mean() for i in meetings])
    return float(np.mean([*map(_mean_within, ours)]) + np.mean([*map(_mean_within, theirs)]) - 2 * across)
