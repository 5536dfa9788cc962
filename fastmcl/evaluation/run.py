"""The object that `fastmcl.train` and `fastmcl.open_run` return."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config, flatten
from fastmcl.config_files import build_config
from fastmcl.data.datasets import store_dataset
from fastmcl.data.decode import Progress
from fastmcl.devices import choose_device
from fastmcl.errors import UserError
from fastmcl.evaluation.evaluate import Evaluation, scoring_settings
from fastmcl.inference.arguments import AnyPath as AnyPath
from fastmcl.inference.arguments import optional_path, user_path, whole_number
from fastmcl.inference.choice import Choice, Names
from fastmcl.inference.conditions import pictures_in_memory, read_pictures
from fastmcl.inference.export import export_generator
from fastmcl.inference.latent_files import as_arrays, check_latents_destination, write_latents
from fastmcl.inference.projection import STEPS, Projection, check_projectable, project
from fastmcl.inference.projection_files import projection_files, write_projection
from fastmcl.inference.sampling import Drawing, named_samples, random_samples, write_drawing
from fastmcl.inference.seeds import Seeds
from fastmcl.inference.sheets import check_destination
from fastmcl.inference.trained import TrainedRun
from fastmcl.inference.video import write_frames
from fastmcl.inference.walk import Walk
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, open_checkpoint
from fastmcl.runs.host_memory import require_memory
from fastmcl.runs.outputs import check_output, run_inputs
from fastmcl.tasks.task import task_for
from fastmcl.torch_defaults import torch_defaults

Counting = Callable[[str], Progress]
"""From an activity's name to the function that is told how far it has come."""


class Run:
    """A run's folder, or one checkpoint file, at one step. It is read when it is first used."""

    def __init__(
        self,
        path: AnyPath,
        device: str | torch.device = "auto",
        step: int | None = None,
        warn: Callable[[str], None] = warnings.warn,
        counting: Counting = lambda activity: lambda done, total: None,
        wrote: Callable[[Path], None] = lambda path: None,
    ) -> None:
        self.path, self.device = user_path(path), choose_device(str(device))
        self._absolute, self._step = self.path.absolute(), None if step is None else whole_number("--step", step, 0)
        self._warn, self._counting, self._wrote = warn, counting, wrote
        self._built: tuple[object, TrainedRun] | None = None

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def _here(self) -> Path:
        """The path as it was given, unless the working folder has changed since."""
        return self.path if self.path.absolute() == self._absolute else self._absolute

    @cached_property
    @torch_defaults()
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self._here, self._warn, self._step)

    @property
    def step(self) -> int:
        return self.checkpoint.step

    @property
    def config(self) -> Config:
        """Every setting, such as `config.model.heads`."""
        return self.checkpoint.config

    @property
    def classes(self) -> tuple[str, ...]:
        """A class-conditional run's classes, in the order in which its generator numbers them."""
        return self.checkpoint.shapes.classes

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl."""
        if not self._absolute.is_dir():
            raise UserError(f"{self.path} is one checkpoint; the metrics need the run's folder")
        return RunFolder(self._absolute).metrics()

    @cached_property
    @torch_defaults()
    def generator(self) -> torch.nn.Module:
        """The averaged generator in eval mode, as `fastmcl.load_generator` gives it."""
        return TrainedRun(self.checkpoint, self.device).generator

    def _trained(self, truncation: float | None = None, reverse: bool = False) -> TrainedRun:
        """The last networks are kept, since building them takes longer than drawing a few samples."""
        wanted = id(self.checkpoint), truncation, reverse
        if self._built is None or self._built[0] != wanted:
            self._built = None
            trained = TrainedRun(self.checkpoint, self.device)
            trained.steer(truncation, reverse)
            self._built = wanted, trained
        return self._built[1]

    def check_output(self, out: Path | None, *inputs: AnyPath | None) -> None:
        """Raise unless `out` can be written without harm to this run, its data or these other inputs."""
        check_output(out, *inputs, *run_inputs(self._absolute, self.config))

    def _choice(self, truncation: float | None = None, reverse: bool = False, **asked: Any) -> Choice:
        return Choice(self._trained(truncation, reverse), self._counting("decoding"), self._warn, **asked)

    def _gathered(self, batches: Iterable[np.ndarray], count: int, advice: str) -> np.ndarray:
        shapes = self.checkpoint.shapes
        dtype = np.dtype(np.uint8 if not shapes.are_points else np.float64 if shapes.float64 else np.float32)
        require_memory(count * math.prod(shapes.sample) * dtype.itemsize, f"{count:,} samples", advice)
        gathered, done = np.empty((count, *shapes.sample[1:], shapes.sample[0]), dtype), 0
        for batch in batches:
            gathered[done : done + len(batch)] = batch
            done += len(batch)
        return gathered

    def _sample(
        self,
        out: Path | None,
        count: int | None,
        *,
        seed: int | None = None,
        head: int | None = None,
        save_latents: AnyPath | None = None,
        **options: Any,
    ) -> tuple[Choice, Drawing, Callable[[], None]]:
        """The last of these writes the latents, if they were asked for."""
        choice, file = self._choice(**options), optional_path(save_latents)
        self.check_output(out, *choice.files)
        if file is not None:
            if out is not None and os.path.realpath(out) == os.path.realpath(file):
                raise UserError(f"--out and --save-latents are both {out}")
            self.check_output(file, *choice.files)
            check_latents_destination(file, self.classes)
        if not choice.names_latents:
            drawing = random_samples(choice, count, seed or 0, head, file is not None, out)
        elif (count, seed, head) == (None, None, None):
            drawing = named_samples(choice)
        else:
            raise UserError("--seeds and --latents name the pictures, so leave out --count, --seed and --head")
        if file is None:
            return choice, drawing, lambda: None
        return choice, drawing, partial(write_latents, file, as_arrays(drawing.latents, self.classes))

    @torch_defaults()
    def sample(self, count: int | None = None, **options: Any) -> np.ndarray:
        """Return uint8 NHWC images, or float32 `[N, D]` points: `count` for each condition given.

        The options are those of `fastmcl sample`: `seed`, `head`, `seeds`, `latents`, `save_latents`, `truncation`,
        `classes`, `texts`, `inputs` (a path) and `reverse`.
        """
        _, drawing, save_latents = self._sample(None, count, **options)
        samples = self._gathered(drawing.batches, drawing.total, "ask for fewer, or use save_samples")
        save_latents()
        return samples

    @torch_defaults()
    def save_samples(self, out: AnyPath, count: int | None = None, **options: Any) -> int:
        """Write what `sample` returns to a .png sheet, a .npy file or a new folder. Return how many there are."""
        choice, drawing, save_latents = self._sample(user_path(out), count, **options)
        write_drawing(choice, drawing, user_path(out))
        save_latents()
        return drawing.total

    @torch_defaults()
    def interpolate(self, seeds: Seeds | None = None, *, frames: int | None = None, **options: Any) -> np.ndarray:
        """Return the uint8 NHWC frames of a smooth loop through the seeds' pictures.

        The options are `sample`'s `latents`, `truncation`, `classes`, `texts`, `inputs` and `reverse`.
        """
        walk = Walk(self._choice(seeds=seeds, **options), frames)
        batches = (frame[None] for frame in self._frames(walk))
        return self._gathered(batches, walk.frames, "ask for fewer frames, or use save_interpolation")

    @torch_defaults()
    def save_interpolation(
        self,
        out: AnyPath,
        seeds: Seeds | None = None,
        *,
        frames: int | None = None,
        fps: float | None = None,
        scale: int | None = None,
        **options: Any,
    ) -> int:
        """Stream what `interpolate` returns to a .gif or an .mp4, or as `save_samples` does. Return the frame count."""
        path, choice = user_path(out), self._choice(seeds=seeds, **options)
        self.check_output(path, *choice.files)
        walk = Walk(choice, frames)
        write_frames(path, self._frames(walk), walk.frames, choice.trained.shapes.sample, fps, scale)
        return walk.frames

    def _frames(self, walk: Walk) -> Iterator[np.ndarray]:
        progress = self._counting("drawing")
        for done, frame in enumerate(walk, 1):
            progress(done, walk.frames)
            yield frame

    @torch_defaults()
    def project(
        self, pictures: Any, out: AnyPath | None = None, *, classes: Names = (), steps: int = STEPS, seed: int = 0
    ) -> Projection:
        """Find the latent that best redraws a picture, or each of a set. `classes` narrows the search to those.

        `pictures` is a path, a PIL image, an HWC array, a CHW tensor, or a list or a batch of those in memory.
        With `out`, which is NAME.png or NAME.npz, the redrawn picture and the latents are written to those two files.
        """
        choice = self._choice(classes=classes)
        check_projectable(choice.trained, steps, seed)
        files = () if out is None else projection_files(user_path(out))
        path = user_path(pictures) if isinstance(pictures, str | PathLike) else None
        for file in files:
            self.check_output(file, path)
        given = choice.conditions()
        numbers = range(len(self.classes)) if given is None else given.pool.tolist()
        if path is None:
            targets = pictures_in_memory(choice.trained, pictures, choice.decoding, self._warn)
        else:
            targets = read_pictures(choice.trained, path, choice.decoding, self._warn).array
        if files:
            check_destination(files[0], 2 * len(targets), choice.trained.shapes.sample)
        projection = project(choice.trained, targets, numbers, steps, seed, self._counting("projecting"))
        if files:
            write_projection(projection, *files)
        return projection

    @torch_defaults()
    def evaluate(
        self,
        *,
        data: Any = None,
        features: str | None = None,
        count: int | None = None,
        seed: int = 0,
        reverse: bool = False,
        lpips: str | None = None,
        pairs: AnyPath | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Return the scores by name, as `fastmcl eval --json` writes them, and leave them in the run for `report`.

        The defaults are the run's. `data` is a real set in any form that `fastmcl.train` takes, or a file of saved
        statistics. `settings` say how to read `data`, such as `{"data.split": "test"}`.
        """
        decoding, scoring = self._counting("decoding"), self._counting("scoring")
        reading = scoring_settings(flatten(settings or {}), of_run=True)
        real = None if data is None else self._as_path(data, reading, decoding)
        evaluation = Evaluation(
            real, features, count, seed, self.device, self._warn, decoding, scoring, reading,
            lpips, optional_path(pairs), self._counting("searching the real set"), self._wrote,
        )  # fmt: skip
        self.check_output(evaluation.pairs)
        return evaluation.of_run(self._trained(reverse=reverse), self._here)

    def _as_path(self, data: Any, reading: dict[str, Any], progress: Progress) -> Path:
        if isinstance(data, str | PathLike):
            return user_path(data)
        config = build_config(self.config.flat() | reading)
        task = task_for(config)
        labels_for = task.labels_needed_by if task.condition == "class" else ""
        path, account = store_dataset(data, config.data, task.family.points, labels_for, progress)
        for line in account.warnings:
            self._warn(line)
        return path

    @torch_defaults()
    def export(self, out: AnyPath, *, truncation: float | None = None, reverse: bool = False) -> list[tuple[int, ...]]:
        """Write the generator as FILE.pt2 or FILE.onnx. Return one sample's inputs' shapes, then its own."""
        self.check_output(user_path(out))
        trained = self._trained(truncation, reverse)
        export_generator(trained, user_path(out))
        return [*(tuple(x.shape[1:]) for x in trained.example_inputs()), trained.shapes.sample]

    def report(self, out: AnyPath | None = None, *, beside: Iterable["Run | AnyPath"] = ()) -> Path:
        """Write one self-contained page about the run, by default report.html in its folder.

        `beside` lists other runs to compare it with.
        """
        from fastmcl.evaluation.report import write_report  # matplotlib takes a while to import.

        others = [beside] if isinstance(beside, Run | str | PathLike) else beside
        paths = [self._absolute, *(run._absolute if isinstance(run, Run) else run for run in others)]
        return write_report(paths, out, self.device, self._warn)
