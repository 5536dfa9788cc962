"""What the first rank writes while a run goes on: metrics, sample sheets, scores and checkpoints."""

import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from fastmcl.data.load import Samples, spread
from fastmcl.errors import UserError
from fastmcl.files import write_atomically
from fastmcl.training.checkpoint import Checkpoint, DamagedCheckpoint
from fastmcl.training.engine import Diverged
from fastmcl.training.nvml import Nvml
from fastmcl.training.observer import Observer, Scorer
from fastmcl.training.run_folder import RunFolder
from fastmcl.training.sheets import rows_sheet, sheet, sheet_count
from fastmcl.training.trained import TrainedRun, picker


def require_tensorboard() -> type:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError("train.tensorboard needs the tensorboard package: `pip install tensorboard`") from error
    return SummaryWriter


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        blank: Checkpoint,
        snapshot: Callable[[], dict[str, torch.Tensor]],
        samples: Samples,
        device: torch.device,
        observer: Observer,
        scorer: Scorer | None,
    ) -> None:
        """`blank` is the checkpoint of the step at which the run stands, without its tensors."""
        self._folder, self._blank, self._snapshot, self._device = folder, blank, snapshot, device
        self._observer, self._scorer, self._config = observer, scorer, blank.config
        self._nvml = Nvml(device)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._real = spread(samples.array, sheet_count(blank.shapes.sample))
        self._conditions = np.arange(len(blank.shapes.classes)) if blank.shapes.classes else samples.conditions
        write_atomically(folder.path / "real.png", sheet(self._real))
        self._began = time.perf_counter() - next((r["seconds"] for r in reversed(folder.metrics())), 0.0)
        self._best = self._saved_best()
        self._trained: TrainedRun | None = None
        self._board = None
        if self._config.train.tensorboard:
            self._board = require_tensorboard()(folder.path / "tensorboard", purge_step=blank.step + 1)

    def _saved_best(self) -> dict[str, Any]:
        try:
            return Checkpoint.load(self._folder.best_checkpoint).scores if self._folder.best_checkpoint.exists() else {}
        except DamagedCheckpoint as error:
            self._observer.warn(f"{error}; the next score will replace it")
            return {}

    def record(
        self, step: int, statistics: dict[str, Any], ms_per_step: float, *, sample: bool, score: bool, save: bool
    ) -> None:
        self._finish_writing(wait=save)
        record = {
            "step": step,
            "seconds": round(time.perf_counter() - self._began, 3),
            "ms_per_step": round(ms_per_step, 4),
            "images_per_second": round(1000 * self._config.train.batch / ms_per_step, 1),
            **self._nvml.memory(),
            **statistics,
        }
        if not (sample or score or save):
            self._log(record)
            return
        checkpoint = dataclasses.replace(self._blank, step=step, tensors=self._snapshot())
        if name := checkpoint.non_finite():
            raise Diverged(f"{name} is not finite at step {step}")
        try:
            if sample or score:
                self._trained = self._trained or TrainedRun(checkpoint, self._device)
                self._trained.load(checkpoint)
                if sample:
                    self._save_sheet(self._trained)
                if score and self._scorer is not None:
                    self._observer.busy("scoring")
                    record["scores"] = self._scorer(self._trained)
                    self._keep_if_best(dataclasses.replace(checkpoint, scores=record["scores"]))
        except Exception:
            self._finish_writing(wait=True)
            self._folder.log(record)
            self._folder.save(checkpoint)  # The training itself is sound, so none of it is lost.
            raise
        self._log(record)
        if save:  # Hashing and writing overlap the next steps.
            self._writing = self._writer.submit(self._folder.save, checkpoint)

    def _log(self, record: dict[str, Any]) -> None:
        self._folder.log(record)
        self._observer.logged(record)
        if self._board is not None:
            for name, value in (record | {f"scores.{k}": v for k, v in record.get("scores", {}).items()}).items():
                if isinstance(value, int | float) and name != "step":
                    self._board.add_scalar(name.replace(".", "/", 1), value, record["step"])

    def _save_sheet(self, trained: TrainedRun) -> None:
        count = sheet_count(trained.shapes.sample)
        if self._conditions is None:
            samples = np.concatenate([*trained.generate(count, seed=0)])
            content = sheet(
                samples, trained.experts(samples) if samples.ndim == 2 and trained.heads else None, self._real
            )
        else:
            each = math.isqrt(count)
            shown = spread(self._conditions, each)
            content = rows_sheet(np.concatenate([*trained.generate(len(shown) * each, 0, picker(shown, each))]), shown)
        write_atomically(self._folder.sample_file(trained.step), content)

    def _keep_if_best(self, checkpoint: Checkpoint) -> None:
        comparable = self._best.get("method") == checkpoint.scores.get("method")
        if checkpoint.scores["distance"] < (self._best.get("distance", math.inf) if comparable else math.inf):
            checkpoint.save(self._folder.best_checkpoint)
            self._best = checkpoint.scores

    def _finish_writing(self, wait: bool) -> None:
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def close(self) -> None:
        """Wait for the last checkpoint, and raise if it could not be written."""
        if self._board is not None:
            self._board.close()
        self._finish_writing(wait=True)
