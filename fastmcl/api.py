"""The functions that train and open runs from Python."""

import os
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fastmcl.config import flatten
from fastmcl.display.progress import Display
from fastmcl.distributed.ranks import is_first_rank
from fastmcl.distributed.stopping import StopSignals
from fastmcl.errors import UserError
from fastmcl.inference.arguments import AnyPath
from fastmcl.run import Run
from fastmcl.torch_defaults import torch_defaults
from fastmcl.training.callbacks import Callback, Record, as_callback
from fastmcl.training.plan import Request
from fastmcl.training.session import run_training


class _Warnings(Callback):
    def on_warning(self, text: str) -> None:
        warnings.warn(text, stacklevel=1)


def _path(given: AnyPath, name: str) -> Path:
    if not os.fspath(given):
        raise UserError(f"the path for {name} is empty")
    return Path(given).expanduser()


def training_request(
    preset: AnyPath | None,
    data: Any,
    target: Any,
    out: AnyPath | None,
    resume: AnyPath | None,
    settings: Mapping[str, Any] | None,
) -> Request:
    """The arguments of `train`, or of the command, checked and with their paths expanded."""
    if not isinstance(settings, Mapping | None):
        raise UserError(f'settings takes a dict, as in settings={{"model.heads": 5}}; got {settings!r}')
    if not isinstance(preset, str | os.PathLike | None):
        raise UserError(f"preset is a name or a TOML file; got a {type(preset).__name__}. Give a dataset as data=")
    overrides, datasets = flatten(settings or {}), {}
    for setting, option, given in (("data.path", "--data", data), ("data.target", "--target", target)):
        if isinstance(given, str | os.PathLike):
            overrides[setting] = str(_path(given, option))
        elif given is not None:
            datasets[setting] = given
    folders = (None if given is None else _path(given, name) for name, given in (("out", out), ("resume", resume)))
    source = str(_path(preset, "preset").absolute()) if isinstance(preset, os.PathLike) else preset
    if source is None and resume is None and (data is not None or "data.path" in overrides):
        source = "quick"
    return Request(source, overrides, next(folders), next(folders), datasets)


def train(
    preset: AnyPath | None = None,
    *,
    data: Any = None,
    target: Any = None,
    out: AnyPath | None = None,
    resume: AnyPath | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: Iterable[Callback | Callable[[Record], object]] = (),
    display: bool = True,
) -> Run:
    """Train, and return the run at its last step. Under torchrun, call it on every rank.

    A stop signal, such as Ctrl-C, saves the run and then has its usual effect.

    Args:
        preset: a preset's name or a TOML file. By default `quick`. A resume needs none.
        data: a path, an array, a tensor, or a map-style Dataset of samples or of (sample, label) pairs.
        target: for `paired` or `translation`, the images to make, in any of those forms.
        out: the run's new folder; by default one under runs/.
        resume: the run to continue. Given a preset, it is started if it is absent.
        settings: by dotted name, such as `{"model.heads": 5}`, or as nested tables.
        callbacks: instances of `Callback`, or functions that are given each line of the log.
        display: show the run as the command does. Without it, only warnings are shown.
    """
    request = training_request(preset, data, target, out, resume, settings)
    if not isinstance(callbacks, Iterable):
        raise UserError("callbacks takes a list, as in callbacks=[print]")
    listeners = [as_callback(callback) for callback in callbacks]
    with closing(StopSignals()) as signals:
        outcome = run_training(request, [Display() if display else _Warnings(), *listeners], signals)
    if received := outcome.stopped_by or signals.received:
        signal.raise_signal(received)  # Or the script would go on as if nobody had asked it to stop.
    run = Run(outcome.folder, outcome.device, outcome.step)
    if is_first_rank():  # The others may not see the folder.
        with torch_defaults():
            _ = run.checkpoint  # A later run may prune it.
    return run


def open_run(path: AnyPath, device: str | torch.device = "auto", *, step: int | None = None) -> Run:
    """Open a run, a checkpoint, an exported folder, hf://USER/NAME or an NVIDIA .pkl. `step` picks an earlier one."""
    run = Run(path, device, step)
    _ = run.checkpoint  # So that a wrong path fails here.
    return run


def load_generator(path: AnyPath, device: str | torch.device = "cpu", *, step: int | None = None) -> torch.nn.Module:
    """Return the averaged generator of anything that `open_run` opens, in eval mode.

    It maps `[N, generator.latent]` standard normal noise to points, or to NCHW images in [-1, 1]. A conditional
    one also takes class numbers, caption embeddings or images. `step` picks an earlier one that the run has kept.
    """
    return Run(path, device, step).generator
