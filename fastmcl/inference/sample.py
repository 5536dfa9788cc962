"""Which samples a user asks for, and the stream of them."""

from collections.abc import Iterator, Sequence, Sized
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.errors import UserError
from fastmcl.inference.arguments import AnyPath, optional_path, whole_number
from fastmcl.inference.generator import Batch, TrainedRun
from fastmcl.inference.latent_files import Source, listed_sources, read_latents
from fastmcl.inference.latents import Latent, as_latents, draw
from fastmcl.inference.seeds import MOST_LATENTS, Seeds, listed_seeds, noise_of_seeds
from fastmcl.runs.host_memory import require_memory
from fastmcl.tasks.conditions import FLAGS, Condition, Given, Pick, check_options

DRAWS_PER_HEAD_SAMPLE = 100
"""How many times its even share of the draws a head gets before the search for its samples gives up."""


class SampleStream(NamedTuple):
    """Samples that are drawn as they are read."""

    trained: TrainedRun
    batches: Iterator[Batch]
    """With their conditions, unless `latents` has those."""
    total: int
    given: Given | None = None
    """The conditions that the user gave. Each has an equal run of the samples."""
    latents: Sequence[Latent] = ()
    """Each sample's, or none where they were neither given nor asked for."""

    def samples(self) -> Iterator[np.ndarray]:
        return chain.from_iterable(batch.samples for batch in self.batches)

    def gather(self, advice: str) -> np.ndarray:
        """All of them in one array. `advice` is for when they cannot fit."""
        shapes, done = self.trained.shapes, 0
        dtype = np.dtype(np.uint8 if not shapes.are_points else np.float64 if shapes.float64 else np.float32)
        size = self.total * self.trained.pixels * shapes.sample[0] * dtype.itemsize
        require_memory(size, f"{self.total:,} samples", advice)
        gathered = np.empty((self.total, *shapes.sample[1:], shapes.sample[0]), dtype)
        for batch in self.batches:
            gathered[done : done + len(batch.samples)] = batch.samples
            done += len(batch.samples)
        return gathered


def _is_given(value: Any) -> bool:
    return isinstance(value, str) or (len(value) > 0 if isinstance(value, Sized) else value is not None)


def _check_total(total: int) -> None:
    if total > MOST_LATENTS:
        raise UserError(f"--seeds, --latents and --save-latents take at most {MOST_LATENTS:,} samples; got {total:,}")


def _of_head(trained: TrainedRun, head: int, count: int, seed: int, pick: Pick | None) -> Iterator[Batch]:
    """The first `count` of a seed's samples whose expert is this head."""
    if trained.is_snapshot:
        raise UserError(f"--head needs a checkpoint, and of step {trained.step} only the generator was kept")
    if trained.heads is None:
        raise UserError("--head needs a run with several heads, and this one has one, or separate discriminators")
    if head not in range(trained.heads):
        raise UserError(f"--head must be from 0 to {trained.heads - 1}; got {head}")
    found = drawn = 0
    for batch in trained.batches(2**62, seed, pick):
        kept = np.flatnonzero(trained.experts(batch.samples, batch.conditions) == head)[: count - found]
        found, drawn = found + len(kept), drawn + len(batch.samples)
        yield batch.take(kept)
        if found == count:
            return
        if drawn > DRAWS_PER_HEAD_SAMPLE * trained.heads * (found + 5):
            raise UserError(f"head {head} is the expert of only {found} in {drawn} samples; it is not in use")


class SampleRequest:
    """Seeds and saved latents, and the options of the run's condition. Making one checks it and reads no file."""

    def __init__(
        self,
        trained: TrainedRun,
        *,
        seeds: Seeds | None = None,
        latents: Source | list[Source] | None = None,
        inputs: AnyPath | None = None,
        **options: Any,
    ) -> None:
        self.trained = trained
        self._seeds, self._sources = [] if seeds is None else listed_seeds(seeds), listed_sources(latents)
        options["inputs"] = self.inputs = optional_path(inputs)
        self._asked = {option: value for option, value in options.items() if _is_given(value)}
        check_options(trained.condition, self._asked)
        self.names_latents = bool(self._seeds or self._sources)
        self.default_count = trained.condition.default_count if self._asked else Condition.default_count
        self.files = [given for given in (*self._asked.values(), *self._sources) if isinstance(given, Path)]
        """Those that it reads."""

    def conditions(self) -> Given | None:
        return self.trained.condition.parse(self.trained, self._asked) if self._asked else None

    def latents(self) -> list[Latent]:
        """The saved ones, then the seeds'. Unless the user gives conditions, each has its own."""
        trained, condition = self.trained, self.trained.condition
        saved = [latent for source in self._sources for latent in read_latents(trained, source)]
        if any(latent.is_in_w for latent in saved):
            if self._asked and not self._seeds and all(latent.is_in_w for latent in saved):
                raise UserError("latents in W hold their class already; leave out --class")
            if trained.is_truncated:
                trained.feedback.warn("--truncation leaves latents in W as they are")
        if condition and not self._asked and any(x.condition is None and not x.is_in_w for x in saved):
            needed = " or ".join(FLAGS.get(option, option) for option in condition.options) or "a condition"
            raise UserError(f"these latents need {needed}, since the run is conditional")
        choices = condition.choices(trained) if self._seeds and not self._asked else None
        return saved + [
            Latent(noise, None if choices is None else choices[seed % len(choices)], seed)
            for seed, noise in zip(self._seeds, noise_of_seeds(self._seeds, trained.noise_size), strict=True)
        ]

    def with_condition(self, latent: Latent, value: np.ndarray) -> Latent:
        (condition,) = self.trained.condition.for_samples(np.array([value]), np.array([latent.seed or 0]))
        return latent._replace(condition=condition)

    def _of_latents(self, latents: list[Latent], given: Given | None) -> SampleStream:
        return SampleStream(self.trained, map(Batch, draw(self.trained, latents)), len(latents), given, latents)

    def named(self) -> SampleStream:
        """Every latent, once for each condition given."""
        latents, given = self.latents(), self.conditions()
        _check_total(len(latents) * (1 if given is None else len(given.values)))
        if given is not None:
            latents = [self.with_condition(latent, value) for value in given.values for latent in latents]
        return self._of_latents(latents, given)

    def random(self, count: int, seed: int, head: int | None, keep_latents: bool) -> SampleStream:
        """`count` for each condition given, from one stream of noise."""
        trained, seed, given = self.trained, whole_number("--seed", seed, 0), self.conditions()
        if given is None:
            pick, total = trained.condition.draw(trained, seed), count
        else:
            pick, total = trained.condition.picker(given.values, count, seed), count * len(given.values)
        if head is not None and total > count:
            raise UserError("--head takes one class, text or input at a time")
        batches = trained.batches(total, seed, pick) if head is None else _of_head(trained, head, total, seed, pick)
        if not keep_latents:
            return SampleStream(trained, batches, total, given)
        _check_total(total)
        # They are drawn as they will be when read back.
        inputs = trained.inputs(seed, pick) if head is None else ((x.noise, x.conditions) for x in batches)
        return self._of_latents([*islice(chain.from_iterable(starmap(as_latents, inputs)), total)], given)
