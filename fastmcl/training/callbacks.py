"""How a run tells others of its progress, and how they can stop it."""

import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fastmcl.config import Config
from fastmcl.engine.profiling import Profile
from fastmcl.errors import FastmclError, UserError

Record = dict[str, Any]
"""A line of metrics.jsonl."""


class StopTraining(Exception):
    """Raise it in a callback to save the run and end it."""


@dataclass(frozen=True)
class Outcome:
    folder: Path
    device: torch.device
    step: int
    finished: bool
    """Whether it reached `train.steps`. Either way its last step is saved."""
    stopped_by: signal.Signals | None = None
    """None if it finished, or if a callback stopped it."""


class Callback:
    """Override the events that you want. They are called on the first rank only, from the thread that trains.

    Raising `StopTraining` in one saves the run and ends it. Any other exception does too, and is then raised again.
    """

    def on_start(self, config: Config, folder: Path, step: int) -> None:
        """Training is about to go on from `step`, which is 0 for a new run."""

    def on_step(self, step: int, total: int) -> None:
        """A step has been queued. The device may still be working on it."""

    def on_log(self, record: Record) -> None:
        """Every `train.log_every` steps, and at each sample grid, score and checkpoint."""

    def on_sheet(self, step: int, path: Path) -> None:
        """A sample grid has been written."""

    def on_scores(self, step: int, scores: dict[str, Any]) -> None:
        """The run has been scored, as `eval.every` asks."""

    def on_checkpoint(self, step: int, path: Path) -> None:
        """A checkpoint is whole on the disk. Overriding this makes training wait for each one to be written."""

    def on_error(self, error: FastmclError) -> None:
        """The run has failed in a way that can be explained. The error is raised afterwards."""

    def on_end(self, outcome: Outcome | None) -> None:
        """The last event. `outcome` is None if the run failed."""

    def on_note(self, text: str) -> None:
        """A line for the user, such as the account of the data."""

    def on_warning(self, text: str) -> None:
        """Something that may not be what the user meant."""

    def on_busy(self, activity: str) -> None:
        """Something slow, such as compiling, has begun."""

    def on_decoding(self, done: int, total: int) -> None:
        """The dataset is being read into the cache."""

    def on_progress(self, activity: str, done: int, total: int) -> None:
        """Other slow preparation, such as clustering, has come this far."""

    def on_profile(self, profile: Profile) -> None:
        """The result of `train --profile`."""


class _OnLog(Callback):
    def __init__(self, function: Callable[[Record], object]) -> None:
        self._function = function

    def on_log(self, record: Record) -> None:
        self._function(record)


def as_callback(given: object) -> Callback:
    """A plain function stands for `on_log`."""
    if isinstance(given, Callback):
        return given
    if isinstance(given, type) or not callable(given):
        raise UserError(f"a callback is an instance of fastmcl.Callback, or a function of the log; got {given!r}")
    return _OnLog(given)


class Callbacks:
    """Tells each callback. What one raises waits until the run is saved."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = list(callbacks)
        self.want_to_stop = self._has_started = False
        self.failure: BaseException | None = None

    def add(self, callback: Callback) -> None:
        """Unless there is one of its kind."""
        if type(callback) not in map(type, self._callbacks):
            self._callbacks.append(callback)

    @property
    def hear_checkpoints(self) -> bool:
        return any(type(callback).on_checkpoint is not Callback.on_checkpoint for callback in self._callbacks)

    def tell(self, event: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            try:
                event(callback)
            except StopTraining:
                self.want_to_stop = True
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and not self._has_started:
                    raise  # Nothing is unsaved, and the first step may be hours away.
                self.want_to_stop, self.failure = True, self.failure or error

    def start(self, config: Config, folder: Path, step: int) -> None:
        self._has_started = True
        self.tell(lambda callback: callback.on_start(config, folder, step))

    def note(self, text: str) -> None:
        self.tell(lambda callback: callback.on_note(text))

    def warn(self, text: str) -> None:
        self.tell(lambda callback: callback.on_warning(text))

    def busy(self, activity: str) -> None:
        self.tell(lambda callback: callback.on_busy(activity))

    def decoding(self, done: int, total: int) -> None:
        self.tell(lambda callback: callback.on_decoding(done, total))

    def progress(self, activity: str) -> Callable[[int, int], None]:
        return lambda done, total: self.tell(lambda callback: callback.on_progress(activity, done, total))
