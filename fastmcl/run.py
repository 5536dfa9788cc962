"""The object that `fastmcl.train` and `fastmcl.open_run` return."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config import Config
from fastmcl.data.report import Progress
from fastmcl.device import choose_device
from fastmcl.errors import UserError
from fastmcl.evaluation.evaluate import Evaluation
from fastmcl.evaluation.model_folder import write_model_folder
from fastmcl.inference.arguments import QUIET, AnyPath, Feedback, optional_path, user_path, whole_number
from fastmcl.inference.export import export_generator
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.interpolate import Walk
from fastmcl.inference.latent_files import as_arrays, check_latents_destination, write_latents
from fastmcl.inference.mix import style_mixing
from fastmcl.inference.own_size import as_array, write_own_size
from fastmcl.inference.project import STEPS, Projection, check_projectable, project, projection_files, write_projection
from fastmcl.inference.sample import SampleRequest, SampleStream
from fastmcl.inference.seeds import Seeds
from fastmcl.inference.video import write_video
from fastmcl.inference.write import check_destination, looks_like_a_file, write_samples
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, is_shared, open_checkpoint
from fastmcl.runs.outputs import check_output, run_inputs
from fastmcl.runs.shared import fetched
from fastmcl.torch_defaults import torch_defaults


class Run:
    """A run's folder, a shared model or one checkpoint file, at one step. It is read when it is first used."""

    def __init__(
        self,
        path: AnyPath,
        device: str | torch.device = "auto",
        step: int | None = None,
        warn: Callable[[str], None] = warnings.warn,
        progress: Callable[[str], Progress] = QUIET.progress,
        wrote: Callable[[Path], None] = QUIET.wrote,
    ) -> None:
        self.path, self.device = fetched(user_path(path)), choose_device(str(device))
        self._absolute, self._step = self.path.absolute(), None if step is None else whole_number("--step", step, 0)
        self._feedback = Feedback(warn, progress, wrote)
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
        return open_checkpoint(self._here, self._feedback.warn, self._step)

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
        if not self._absolute.is_dir() or is_shared(self._absolute):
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
            trained = TrainedRun(self.checkpoint, self.device, self._feedback)
            trained.steer(truncation, reverse)
            self._built = wanted, trained
        return self._built[1]

    def check_output(self, out: Path | None, *inputs: AnyPath | None) -> None:
        """Raise unless `out` can be written without harm to this run, its data or these other inputs."""
        check_output(out, *inputs, *run_inputs(self._absolute, self.config))

    def _request(self, truncation: float | None = None, reverse: bool = False, **options: Any) -> SampleRequest:
        return SampleRequest(self._trained(truncation, reverse), **options)

    @contextmanager
    def _sampling(
        self,
        out: Path | None,
        count: int | None,
        *,
        seed: int | None = None,
        save_latents: AnyPath | None = None,
        truncation: float | None = None,
        reverse: bool = False,
        **options: Any,
    ) -> Iterator[SampleStream]:
        """The latents are written once the block has taken the samples."""
        trained, file = self._trained(truncation, reverse), optional_path(save_latents)
        head = None if "head" in trained.condition.options else options.pop("head", None)
        request = SampleRequest(trained, **options)
        self.check_output(out, *request.files)
        if file is not None:
            if out is not None and os.path.realpath(out) == os.path.realpath(file):
                raise UserError(f"--out and --save-latents are both {out}")
            self.check_output(file, *request.files)
            check_latents_destination(trained, file)
        if not request.names_latents:
            count = whole_number("--count", request.default_count if count is None else count, 1)
            if out is not None and request.inputs is None:  # Before the inputs are decoded.
                check_destination(out, count, trained.shapes.sample)
            stream = request.random(count, seed or 0, head, file is not None or request.inputs is not None)
        elif (count, seed, head) == (None, None, None):
            stream = request.named()
        else:
            raise UserError("--seeds and --latents name the images, so leave out --count, --seed and --head")
        arrays = {} if file is None else as_arrays(trained, stream.latents)
        yield stream
        if file is not None:
            write_latents(file, arrays)

    @torch_defaults()
    def sample(self, count: int | None = None, **options: Any) -> np.ndarray:
        """Return uint8 NHWC images, or float32 `[N, D]` points: `count` for each condition given.

        The options are those of `fastmcl sample`: `seed`, `head`, `seeds`, `latents`, `save_latents`, `truncation`,
        `classes`, `texts`, `inputs` (a path) and `reverse`.
        """
        with self._sampling(None, count, **options) as stream:
            if inputs := optional_path(options.get("inputs")):
                return as_array(stream, inputs)
            return stream.gather("ask for fewer, or use save_samples")

    @torch_defaults()
    def save_samples(self, out: AnyPath, count: int | None = None, **options: Any) -> int:
        """Write what `sample` returns to a .png grid, a .npy file or a new folder. Return how many there are."""
        with self._sampling(user_path(out), count, **options) as stream:
            if inputs := optional_path(options.get("inputs")):
                write_own_size(stream, inputs, user_path(out))
            else:
                write_samples(stream, user_path(out))
            return stream.total

    @torch_defaults()
    def interpolate(self, seeds: Seeds | None = None, *, frames: int | None = None, **options: Any) -> np.ndarray:
        """Return the uint8 NHWC frames of a smooth loop through the seeds' images.

        The options are `sample`'s `latents`, `truncation`, `classes`, `texts`, `inputs` and `reverse`.
        """
        stream = Walk(self._request(seeds=seeds, **options), frames).stream()
        return stream.gather("ask for fewer frames, or use save_interpolation")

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
        path, request = user_path(out), self._request(seeds=seeds, **options)
        self.check_output(path, *request.files)
        stream = Walk(request, frames).stream()
        if path.suffix.lower() not in ("", ".npy", ".png"):
            write_video(path, stream.samples(), request.trained.shapes.sample, fps, scale)
        elif (fps, scale) != (None, None):
            raise UserError(f"--fps and --scale need a .gif or an .mp4; got {path}")
        else:
            write_samples(stream, path)
        return stream.total

    @torch_defaults()
    def mix(
        self,
        rows: Seeds,
        columns: Seeds,
        out: AnyPath | None = None,
        *,
        layers: Seeds | None = None,
        truncation: float | None = None,
        classes: Any = None,
    ) -> np.ndarray:
        """StyleGAN2's images of the seeds `rows`, with the styles of `columns` in `layers`, by default the coarse half.

        Return uint8 `[1 + rows, 1 + columns, H, W, C]`, headed by the seeds' own images. `out` is a .png for it.
        """
        path = optional_path(out)
        self.check_output(path)
        return style_mixing(self._trained(truncation), rows, columns, layers, classes, path)

    @torch_defaults()
    def project(
        self, pictures: Any, out: AnyPath | None = None, *, steps: int = STEPS, seed: int = 0, **options: Any
    ) -> Projection:
        """Find the latent that best redraws an image, or each of several. `classes` narrows the search to those.

        `pictures` is a path, a PIL image, an HWC array, a CHW tensor, or a list or a batch of those in memory.
        With `out`, which is NAME.png or NAME.npz, the redrawn image and the latents are written to those two files.
        """
        trained = self._trained()
        request = SampleRequest(trained, seeds=None, latents=None, **options)
        check_projectable(trained, steps, seed)
        files = () if out is None else projection_files(trained, user_path(out))
        path = user_path(pictures) if isinstance(pictures, str | PathLike) else None
        for file in files:
            self.check_output(file, path)
        given = request.conditions()
        choices = trained.condition.choices(trained) if given is None else trained.condition.spanned(given.values)
        targets = trained.load_images(path or pictures).array
        if files:
            check_destination(files[0], 2 * len(targets), trained.shapes.sample)
        projection = project(trained, targets, choices, steps, seed)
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

        The defaults are the run's. `data` is a real dataset in any form that `fastmcl.train` takes, or a file of saved
        statistics. `settings` say how to read `data`, such as `{"data.split": "test"}`.
        """
        evaluation = Evaluation(self.device, self._feedback, data, features, count, seed, lpips, pairs, settings)
        self.check_output(evaluation.pairs)
        return evaluation.of_run(self._trained(reverse=reverse), self._here)

    @torch_defaults()
    def export(
        self, out: AnyPath, *, truncation: float | None = None, reverse: bool = False, **shown: Any
    ) -> list[tuple[int, ...]]:
        """Write the generator as FILE.pt2, FILE.onnx or a folder to share. Return its inputs' shapes, then its own.

        `texts` or `inputs` choose what a folder's sample grid shows.
        """
        path, trained = user_path(out), self._trained(truncation, reverse)
        request = SampleRequest(trained, seeds=None, latents=None, **shown)
        self.check_output(path, *request.files)
        if looks_like_a_file(path) or path.suffix.lower() in (".pt2", ".onnx"):
            if any(shown.values()):
                raise UserError(f"--text and --input are for a folder's sample grid, and {path} is a file")
            export_generator(trained, path)
        elif truncation is not None or reverse:
            raise UserError("a folder holds the whole generator, so give --truncation or --reverse when you sample it")
        else:
            write_model_folder(self.checkpoint, self._here, request, path)
        return [*(tuple(x.shape[1:]) for x in trained.example_inputs()), trained.shapes.sample]

    def report(self, out: AnyPath | None = None, *, beside: Iterable["Run | AnyPath"] = ()) -> Path:
        """Write one self-contained page about the run, by default report.html in its folder.

        `beside` lists other runs to compare it with.
        """
        from fastmcl.evaluation.report import write_report  # matplotlib takes a while to import.

        others = [beside] if isinstance(beside, Run | str | PathLike) else beside
        paths = [self._absolute, *(run._absolute if isinstance(run, Run) else run for run in others)]
        return write_report(paths, out, self.device, self._feedback.warn)
