"""Looking at a run while it trains: sample grids and scores, from a copy of its networks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastmcl.data.arrays import spread
from fastmcl.data.dataset import Dataset
from fastmcl.evaluation.by_head import clusters_of, generated_by_head, head_names, real_by_head
from fastmcl.evaluation.scorer import Scorer
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import comparable, grid, grid_by_condition, grid_by_head, png, preview_count, sample_grid
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.conditions import picker
from fastmcl.training.memory import memory_for

REAL_BY_HEAD, GENERATED_BY_HEAD = 2, 3


class Previews:
    def __init__(self, blank: Checkpoint, dataset: Dataset, device: torch.device, scorer: Scorer | None) -> None:
        self._config, self._device, self.scorer = blank.config, device, scorer
        self._count = preview_count(blank.shapes.sample)
        self._real = spread(dataset.array, self._count)
        self._dataset = dataset
        self._trained: TrainedRun | None = None

    @contextmanager
    def _loaded(self, checkpoint: Checkpoint, purpose: str) -> Iterator[TrainedRun]:
        # cuDNN's search for an algorithm takes whatever memory is free, which would hide what is really needed.
        searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
        try:
            with memory_for(purpose, self._config):
                if self._trained is None:
                    self._trained = TrainedRun(checkpoint, self._device)
                else:
                    self._trained.load(checkpoint)
                yield self._trained
        finally:
            torch.backends.cudnn.benchmark = searching

    def rehearse(self, checkpoint: Checkpoint) -> None:
        """Whatever will fail in a sample grid or a score does so now."""
        self.sample_grid(checkpoint)
        if self.scorer is not None:
            with self._loaded(checkpoint, "the scoring") as trained:
                self.scorer.rehearse(trained)

    def real_grid(self) -> bytes:
        return sample_grid(self._real)

    def sample_grid(self, checkpoint: Checkpoint) -> bytes:
        with self._loaded(checkpoint, "the sample grid") as trained:
            condition, clusters = trained.condition, clusters_of(checkpoint)
            if condition and clusters is not None:
                return self._by_head(trained, clusters)
            if condition.has_pairs:
                return self._of_pairs(trained, self._dataset.scored)
            values = condition.of_dataset(self._dataset) if condition.needs_dataset else condition.choices(trained)
            if values is None:
                samples = np.concatenate([*trained.generate(self._count, seed=0)])
                experts = trained.experts(samples) if samples.ndim == 2 and trained.heads else None
                return sample_grid(samples, experts, self._real)
            each = math.isqrt(self._count)
            shown = spread(values, each)
            samples = np.concatenate([*trained.generate(len(shown) * each, 0, picker(shown, each))])
            return (
                sample_grid(samples, shown.repeat(each), self._real)
                if samples.ndim == 2
                else grid_by_condition(samples, shown)
            )

    def _of_pairs(self, trained: TrainedRun, pairs: Dataset) -> bytes:
        """Input, output and target, side by side."""
        inputs, targets = (spread(pairs.columns[name], self._count // 3) for name in ("sources", "images"))
        outputs = np.concatenate([*trained.generate(len(inputs), 0, picker(inputs))])
        cells = np.stack([comparable(inputs, targets.shape[1:]), outputs, targets], 1)
        return png(grid(cells.reshape(-1, *targets.shape[1:]), 3 * math.ceil(math.sqrt(len(cells) / 3))))

    def _by_head(self, trained: TrainedRun, clusters: np.ndarray) -> bytes:
        real, _ = real_by_head(trained, self._dataset, clusters, REAL_BY_HEAD)
        captions = [f"{name}  (real | generated)" for name in head_names(trained)]
        return grid_by_head(real, generated_by_head(trained, GENERATED_BY_HEAD), captions)

    def scores(self, checkpoint: Checkpoint) -> dict[str, Any]:
        assert self.scorer is not None
        with self._loaded(checkpoint, "the scoring") as trained:
            return self.scorer.score_run(trained)
