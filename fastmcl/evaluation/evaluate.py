"""What `fastmcl eval` does with a run, or with a set of samples."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config import EvalSettings
from fastmcl.config.data import DataSettings
from fastmcl.config_files import build_config
from fastmcl.data.decode import Progress
from fastmcl.data.load import Samples, cache_folder, load_images, load_points
from fastmcl.data.real_set import is_ring
from fastmcl.data.sources import find_source
from fastmcl.errors import UserError
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.saved_statistics import SavedStatistics, read_statistics
from fastmcl.evaluation.scorer import Scorer, choose, features_for, shuffled_batches, too_few_samples
from fastmcl.inference.conditions import run_conditions
from fastmcl.inference.trained import TrainedRun, picker
from fastmcl.tasks.samples import load_samples, shapes_of


@dataclass(frozen=True)
class Evaluation:
    data: Path | None
    features: str | None
    count: int | None
    seed: int
    device: torch.device
    warn: Callable[[str], None]
    decoding: Progress
    scoring: Progress
    reading: dict[str, Any]
    """Settings that say how to read the real set, over the run's own."""

    def _noted(self, samples: Samples) -> Samples:
        for note in samples.notes:
            self.warn(note)
        return samples

    def of_run(self, trained: TrainedRun, reverse: bool = False) -> dict[str, Any]:
        trained.steer(reverse=reverse)
        if self.data is not None and (saved := read_statistics(self.data)) is not None:
            return {"step": trained.step, **self._of_run_against(saved, trained)}
        real_set = trained.task.real_set_setting(reverse)
        given = {real_set: self.data and str(self.data), "eval.features": self.features, "eval.count": self.count}
        config = build_config(trained.config.flat() | self.reading | {k: v for k, v in given.items() if v})
        features = features_for(config, self.device)
        real = self._noted(load_samples(config, self.decoding, reverse, training=False))
        if (shapes := shapes_of(config, real)) != trained.shapes:
            found, expected = (
                f"classes {x.classes}" if x.classes else f"shape {x.sample}" for x in (shapes, trained.shapes)
            )
            raise UserError(f"the real set has the {found}, and the run the {expected}")
        cache = cache_folder(config.data.cache)
        scorer = Scorer(real, features, config.eval.count, self.seed, cache, self.scoring, is_ring(config.data))
        for line in scorer.warnings:
            self.warn(line)
        if trained.is_snapshot and trained.task.heads is not None:
            self.warn(f"of step {trained.step} only the generator was kept, so its heads are not scored")
        return {"step": trained.step, **scorer.score_run(trained)}

    def _of_run_against(self, saved: SavedStatistics, trained: TrainedRun) -> dict[str, Any]:
        given = {"eval.features": self.features, "eval.count": self.count}
        config = build_config(trained.config.flat() | {key: value for key, value in given.items() if value})
        pick = picker(run_conditions(trained, self.decoding), seed=self.seed)
        batches = trained.generate(config.eval.count, self.seed, pick)
        return self._against(saved, features_for(config, self.device), batches, config.eval.count)

    def _against(
        self, saved: SavedStatistics, features: Features, batches: Iterable[np.ndarray], count: int
    ) -> dict[str, Any]:
        scores = saved.score(features, batches, count, self.scoring)
        scores["method"]["seed"] = self.seed
        for line in too_few_samples(count, len(saved.mean)):
            self.warn(line)
        return scores

    def of_samples(self, path: Path, size: int | None) -> dict[str, Any]:
        """Both sets are brought to the samples' own size and channels, unless `size` says otherwise."""
        if self.data is None:
            raise UserError("--samples needs --data, the real set to compare with")
        if read_statistics(path) is not None:
            raise UserError(f"{path} holds saved statistics (mu and sigma), which can only be --data")
        saved = read_statistics(self.data)
        # The samples may be stored otherwise than the real set, so only the range is taken to hold for both.
        settings = build_config(self.reading).data
        own_settings, defaults = DataSettings(range=settings.range), EvalSettings()
        shape, cache = find_source(path, settings=own_settings).sample_shape(), cache_folder(settings.cache)
        if saved is None:
            find_source(self.data, settings=settings, points=len(shape) == 1)
        features = load_features("pixels" if len(shape) == 1 else self.features or defaults.features, self.device)

        def load(source: Path, settings: DataSettings) -> Samples:
            if len(shape) == 1:
                return self._noted(load_points(source, settings=settings))
            side, channels = size or min(shape[:2]), min(shape[2], 3)
            return self._noted(load_images(source, side, channels, cache, self.decoding, settings=settings))

        generated, count = load(path, own_settings).array, self.count or defaults.count
        chosen = choose(generated, count, self.seed)
        if saved is not None:
            scores = self._against(saved, features, shuffled_batches(generated, chosen), len(chosen))
        else:
            real = load(self.data, settings)
            if generated.shape[1:] != real.array.shape[1:]:
                found = real.array.shape[1]
                raise UserError(f"the real points have {found} dimensions; the samples {generated.shape[1]}")
            scorer = Scorer(real, features, count, self.seed, cache, self.scoring, is_ring=False)
            scores = scorer.score(shuffled_batches(generated, chosen), len(chosen))
            for line in too_few_samples(min(len(chosen), scores["method"]["real_count"]), scorer.dimensions):
                self.warn(line)
        scores["method"]["shape"] = list(generated.shape[1:])
        return scores
