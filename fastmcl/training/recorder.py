"""What the first rank writes while a run goes on: metrics, sample grids, scores and checkpoints."""

import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from fastmcl.config import Config
from fastmcl.distributed.stopping import Interrupted, StopSignals
from fastmcl.engine.engine import Diverged
from fastmcl.engine.nvml import Nvml
from fastmcl.files import write_atomically
from fastmcl.runs.best import BestCheckpoint
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, step_of
from fastmcl.training.callbacks import Callbacks, Record
from fastmcl.training.previews import Previews


def due_at(config: Config, step: int) -> tuple[bool, bool]:
    """Whether the step gets a sample grid, and whether it is scored."""
    finished, every = step == config.train.steps, config.eval.every
    return finished or step % config.train.sample_every == 0, every > 0 and (finished or step % every == 0)


class Recorder:
    def __init__(
        self,
        folder: RunFolder,
        checkpoint_at: Callable[[int], Checkpoint],
        previews: Previews,
        config: Config,
        device: torch.device,
        callbacks: Callbacks,
        signals: StopSignals,
    ) -> None:
        """`checkpoint_at` copies the engine's present state, given its step."""
        self._folder, self._checkpoint_at, self._previews = folder, checkpoint_at, previews
        self._config, self._callbacks, self._signals = config, callbacks, signals
        self.was_cut_short = False
        """Whether a signal has cost a score."""
        self._nvml = Nvml(device)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[int | None] | None = None
        write_atomically(folder.real_grid, previews.real_grid())
        self._began = time.perf_counter() - next((r["seconds"] for r in reversed(folder.metrics())), 0.0)
        self._best = BestCheckpoint(folder, callbacks.warn)

    def record(
        self, step: int, statistics: dict[str, Any], ms_per_step: float, *, sample: bool, score: bool, save: bool
    ) -> None:
        """Log the step, and do what else is due. A checkpoint is on its way to the disk before any slow work."""
        self._finish_writing(wait=save or sample)
        record: dict[str, Any] = {
            "step": step,
            "seconds": round(time.perf_counter() - self._began, 3),
            "ms_per_step": round(ms_per_step, 4),
            "images_per_second": round(1000 * self._config.train.batch / ms_per_step, 1),
            **self._nvml.memory(),
            **statistics,
        }
        if not (sample or score or save):
            self._folder.log(record)
            self._tell_log(record)
            return
        checkpoint = self._finite_checkpoint(step)
        self._folder.log(record)
        if not score:
            self._tell_log(record)
        if save or sample:  # Hashing and writing overlap what follows.
            self._writing = self._writer.submit(self._write, checkpoint, save)
        self._look_at(checkpoint, record, sample, score)
        if self._callbacks.hear_checkpoints:  # So that they hear of it at its own step.
            self._finish_writing(wait=True)

    def catch_up(self, saved: Checkpoint) -> None:
        """Do what was still due at a checkpoint's step when a stop or a kill came."""
        step, checkpoint = saved.step, self._checkpoint_at(saved.step)
        if step == 0:
            return
        if step > max(map(step_of, self._folder.snapshots()), default=0):
            self._folder.save_snapshot(checkpoint)
        record = next((record for record in reversed(self._folder.metrics()) if record["step"] == step), None)
        sample, score = due_at(saved.config, step)
        sample = sample and not self._folder.sample_file(step).exists()
        score = score and self._previews.scorer is not None and "scores" not in (record or {})
        self._look_at(checkpoint, record, sample, score)

    def _look_at(self, checkpoint: Checkpoint, record: Record | None, sample: bool, score: bool) -> None:
        step, scores = checkpoint.step, None
        try:
            if sample:
                write_atomically(self._folder.sample_file(step), self._previews.sample_grid(checkpoint))
                self._callbacks.tell(lambda callback: callback.on_sheet(step, self._folder.sample_file(step)))
            if score and (scores := self._score(checkpoint)):
                self._folder.log_scores(step, scores)
        finally:
            if score and record is not None:
                self._tell_log(record | ({"scores": scores} if scores else {}))
        if scores:
            self._callbacks.tell(lambda callback: callback.on_scores(step, scores))

    def save_now(self, step: int) -> None:
        """Make sure that the step at which the run stands is on the disk."""
        try:
            self._finish_writing(wait=True)
        finally:
            if step not in map(step_of, self._folder.checkpoints()):
                self._folder.save(self._finite_checkpoint(step))
                self._announce(step)

    def _finite_checkpoint(self, step: int) -> Checkpoint:
        checkpoint = self._checkpoint_at(step)
        if name := checkpoint.non_finite():
            raise Diverged(f"{name} is not finite at step {step}")
        return checkpoint

    def _write(self, checkpoint: Checkpoint, whole: bool) -> int | None:
        """Return the step, if it was saved whole."""
        if whole:
            self._folder.save(checkpoint)
        self._folder.save_snapshot(checkpoint)
        return checkpoint.step if whole else None

    def _announce(self, step: int) -> None:
        self._callbacks.tell(lambda callback: callback.on_checkpoint(step, self._folder.checkpoint_file(step)))

    def _score(self, checkpoint: Checkpoint) -> dict[str, Any] | None:
        if self._previews.scorer is None:
            return None
        self._callbacks.busy("scoring")
        try:
            with self._signals.interrupting():
                scores = self._previews.scores(checkpoint)
                self._best.make_comparable(scores, self._previews.scores)
        except Interrupted:
            self._callbacks.warn(f"a signal cut the scoring of step {checkpoint.step} short; a resume takes it")
            self.was_cut_short = True
            return None
        self._best.offer(dataclasses.replace(checkpoint, scores=scores))
        return scores

    def _tell_log(self, record: Record) -> None:
        self._callbacks.tell(lambda callback: callback.on_log(dict(record)))

    def _finish_writing(self, wait: bool) -> None:
        if self._writing is not None and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            if (step := writing.result()) is not None:
                self._announce(step)

    def close(self) -> None:
        """Wait for the last checkpoint, and raise if it could not be written."""
        self._finish_writing(wait=True)
