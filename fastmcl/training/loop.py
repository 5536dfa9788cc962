"""The steps of a run, from the first to the last checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import methodcaller

from fastmcl.config import Config
from fastmcl.distributed.agreement import check_ranks_agree
from fastmcl.distributed.ranks import Ranks
from fastmcl.distributed.stopping import Stop, StopVote
from fastmcl.engine.engine import Diverged, Engine
from fastmcl.errors import FastmclError
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.training.callbacks import Callbacks
from fastmcl.training.memory import memory_for
from fastmcl.training.recorder import Recorder, due_at


@dataclass(frozen=True)
class Loop:
    config: Config
    engine: Engine
    ranks: Ranks
    vote: StopVote
    callbacks: Callbacks
    recorder: Recorder | None
    """The first rank's."""
    pause_at: int | None = None
    """A step at which the settings change."""

    def run(self, resumed: Checkpoint | None) -> Stop | None:
        """Return what stopped the run, if anything did, and only once its last step is on the disk."""
        try:
            with self.ranks.together():
                if self.recorder is not None and resumed is not None:
                    self.recorder.catch_up(resumed)
            stop = self._steps()
        except FastmclError:
            if self.recorder is not None:
                self._without_hiding_the_error(self.recorder.close)
            raise
        with self.ranks.together():
            if self.recorder is not None:
                self.recorder.close()
        owes_score = self.ranks.greatest(self.recorder is not None and self.recorder.was_cut_short)[0]
        return None if self.engine.steps_done == self.config.train.steps and not owes_score else stop

    def _steps(self) -> Stop | None:
        engine, train = self.engine, self.config.train
        if (stop := self.vote.now()) or engine.steps_done == train.steps:
            self._save_now(engine.steps_done)
            return stop
        timed_from, timed_since = engine.steps_done, time.perf_counter()
        while True:
            with self.ranks.alone(), memory_for("the step", self.config):
                engine.step()
            step = engine.steps_done
            self.callbacks.tell(methodcaller("on_step", step, train.steps))
            stop = self.vote.after_step() or (Stop(None) if step == self.pause_at else None)
            finished = step == train.steps
            sample, score = due_at(self.config, step)
            score = score and (finished or stop is None)  # A resume takes it.
            # Scoring can outlast the grace that a scheduler gives between its signal and its kill.
            save = finished or score or stop is not None or step % train.checkpoint_every == 0
            if save or sample or step % train.log_every == 0:
                statistics = engine.take_statistics()
                ms_per_step = 1000 * (time.perf_counter() - timed_since) / (step - timed_from)
                if save or sample:
                    check_ranks_agree(engine.state.networks, self.ranks, step)
                with self._saving_on_failure(), self.ranks.together():
                    if self.recorder is not None:
                        self.recorder.record(step, statistics, ms_per_step, sample=sample, score=score, save=save)
                # A callback, or a signal during a score, ends the run at this very step.
                if stop is None and (stop := self.vote.now()) and not save:
                    self._save_now(step)
                timed_from, timed_since = step, time.perf_counter()
            if finished or stop is not None:
                return stop

    def _save_now(self, step: int) -> None:
        check_ranks_agree(self.engine.state.networks, self.ranks, step)
        with self.ranks.together():
            if self.recorder is not None:
                self.recorder.save_now(step)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """A log, a sample grid or a score that fails leaves the training sound, so none of that is lost."""
        step, recorder = self.engine.steps_done, self.recorder
        try:
            yield
        except Diverged:
            raise
        except Exception as error:
            if isinstance(error, FastmclError):  # Only these reach every rank.
                check_ranks_agree(self.engine.state.networks, self.ranks, step)
            if recorder is not None:
                self._without_hiding_the_error(lambda: recorder.save_now(step))
            raise

    def _without_hiding_the_error(self, write: Callable[[], None]) -> None:
        try:
            write()
        except FastmclError as error:
            self.callbacks.warn(str(error))
