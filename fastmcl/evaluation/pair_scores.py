"""How near each output is to its own target, beside how near the input already was."""

from collections import defaultdict
from typing import Any

import numpy as np

from fastmcl.data.dataset import Dataset
from fastmcl.evaluation.perceptual import Lpips
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import comparable
from fastmcl.pretrained import loading
from fastmcl.tasks.conditions import Pick, picker

MOST_DECIBELS = 100.0
"""What an exact copy scores, in place of infinity."""


def pair_scores(trained: TrainedRun, pairs: Dataset, seed: int, lpips: Lpips | None = None) -> dict[str, float]:
    """Means over the pairs. An input is enlarged by bicubic interpolation, and given its target's channels."""
    with loading("PSNR and SSIM", "Install scikit-image"):
        from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    found, done = defaultdict[str, list[float]](list), 0
    for batch in trained.batches(len(pairs), seed, picker(pairs.conditions)):
        assert batch.conditions is not None
        targets, done = pairs.array[done : done + len(batch.samples)], done + len(batch.samples)
        for prefix, images in (("", batch.samples), ("input_", comparable(batch.conditions, targets.shape[1:]))):
            for image, target in zip(images, targets, strict=True):
                with np.errstate(divide="ignore"):
                    found[f"{prefix}psnr"].append(min(peak_signal_noise_ratio(target, image), MOST_DECIBELS))
                found[f"{prefix}ssim"].append(structural_similarity(target, image, channel_axis=2))
            if lpips is not None:
                found[f"{prefix}target_lpips"] += lpips(images, targets).tolist()
    return {name: float(np.mean(values)) for name, values in found.items()}


class FewPairs:
    """In the place of a `Scorer`, for too few pairs to be compared as two sets."""

    def __init__(self, pairs: Dataset, seed: int) -> None:
        self._pairs, self._seed = pairs, seed
        self.warnings = [f"{len(pairs)} pairs are too few for a Fréchet distance; raise held_out in the run's settings"]

    def conditions(self, trained: TrainedRun) -> Pick | None:
        return picker(self._pairs.conditions)

    def score_run(self, trained: TrainedRun) -> dict[str, Any]:
        method = {"features": "pixels", "generated_count": len(self._pairs), "seed": self._seed}
        return {"method": method, **pair_scores(trained, self._pairs, self._seed)}
