"""The Inception Score's formula, on any classifier's logits."""

import numpy as np
import torch


def _entropy(probability: np.ndarray) -> np.ndarray:
    return torch.special.entr(torch.from_numpy(probability)).sum(1).numpy()


class ClassScore:
    """exp(mean KL(p(y|x) ‖ p(y))) within each of several consecutive splits of `count` samples."""

    def __init__(self, count: int, splits: int = 10) -> None:
        self._edges = np.arange(splits + 1) * count // splits
        self._seen = 0
        self._entropy = np.zeros(splits)
        self._probability = np.zeros((splits, 1))

    def add(self, logits: np.ndarray) -> None:
        probability = torch.from_numpy(logits.astype(np.float64)).softmax(1).numpy()
        split = np.searchsorted(self._edges, self._seen + np.arange(len(logits)), side="right") - 1
        membership = split == np.arange(len(self._entropy))[:, None]
        self._entropy += membership @ _entropy(probability)
        self._probability = self._probability + membership @ probability
        self._seen += len(logits)

    def result(self) -> tuple[float, float]:
        """The mean and standard deviation over the splits."""
        sizes = np.diff(self._edges)
        scores = np.exp(_entropy(self._probability / sizes[:, None]) - self._entropy / sizes)
        return float(scores.mean()), float(scores.std())
