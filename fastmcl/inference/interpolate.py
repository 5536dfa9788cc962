"""A smooth, closed walk through latents."""

from collections.abc import Iterator
from itertools import chain, tee

import numpy as np

from fastmcl.errors import UserError
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.generator import Batch
from fastmcl.inference.latents import Latent, draw, in_w
from fastmcl.inference.sample import SampleRequest, SampleStream

FRAMES_PER_STOP = 50
MOST_STOPS, MOST_FRAMES = 1000, 1_000_000


def _stops(request: SampleRequest) -> list[Latent]:
    latents, given = request.latents(), request.conditions()
    if given is None:
        return latents
    if request.inputs is not None:
        height, width = given.values.shape[1:3]
        request.trained.feedback.warn(f"a walk's inputs are cropped and resized as the data was, to {width}×{height}")
    count = max(len(latents), len(given.values))
    if not {len(latents), len(given.values)} <= {1, count}:
        raise UserError(
            f"give one class, head, text or input for the whole walk, or one for each of its {len(latents):,} latents; "
            f"got {len(given.values):,}"
        )
    return [
        request.with_condition(latents[i % len(latents)], given.values[i % len(given.values)]) for i in range(count)
    ]


def _second_derivatives(values: np.ndarray) -> np.ndarray:
    """Of the periodic cubic spline through these. Its equations are circulant, so each frequency is solved alone."""
    cosines = np.cos(2 * np.pi * np.fft.rfftfreq(len(values)))
    return np.fft.irfft(np.fft.rfft(values.T) * 6 * (cosines - 1) / (cosines + 2), len(values)).T.copy()


class Walk:
    """A periodic cubic spline, so that it turns no corner at a stop, nor where the loop closes."""

    def __init__(self, request: SampleRequest, frames: int | None) -> None:
        self._trained = request.trained
        if self._trained.shapes.are_points:
            raise UserError("interpolate needs a run that makes images, and this one makes points")
        stops = _stops(request)
        if not 2 <= len(stops) <= MOST_STOPS:
            raise UserError(f"a walk needs from 2 to {MOST_STOPS:,} stops, as in --seeds 1,2,3; got {len(stops):,}")
        self.frames = FRAMES_PER_STOP * len(stops) if frames is None else whole_number("--frames", frames, 0)
        if not len(stops) <= self.frames <= MOST_FRAMES:
            raise UserError(
                f"--frames counts the whole loop, and must be from {len(stops):,}, one for each stop, to "
                f"{MOST_FRAMES:,}; got {self.frames:,}"
            )
        self._loop = in_w(self._trained, [*stops, stops[0]])
        self._bends = _second_derivatives(np.stack([stop.value for stop in self._loop[:-1]]).astype(np.float64))

    def latent_at(self, frame: int) -> tuple[np.ndarray, Latent, Latent, float]:
        """The frame's latent, the stops before and after it, and the later one's weight, eased from 0 to 1."""
        passed, remainder = divmod(frame * (len(self._loop) - 1), self.frames)
        before, after, fraction = self._loop[passed], self._loop[passed + 1], remainder / self.frames
        if remainder == 0:
            return before.value, before, after, 0.0
        ends = zip((before, after), (passed, (passed + 1) % len(self._bends)), (1 - fraction, fraction), strict=True)
        value = np.sum([near * stop.value + (near**3 - near) / 6 * self._bends[at] for stop, at, near in ends], axis=0)
        weight = fraction**2 * (3 - 2 * fraction)
        if not before.is_in_w and value.any():  # Between two draws noise is shorter than any that training saw.
            norm = (1 - weight) * np.linalg.norm(before.value) + weight * np.linalg.norm(after.value)
            value *= norm / np.linalg.norm(value)
        return value.astype(np.float32), before, after, weight

    def _parts(self, frame: int) -> tuple[list[Latent], float]:
        """One latent, or two to fade between where no condition lies between theirs; and the later one's weight."""
        value, before, after, weight = self.latent_at(frame)
        if before.condition is None or after.condition is None or np.array_equal(before.condition, after.condition):
            return [Latent(value, before.condition)], weight
        between = self._trained.condition.blend(before.condition, after.condition, weight)
        conditions = [before.condition, after.condition] if between is None else [between]
        return [Latent(value, condition) for condition in conditions], weight

    def _batches(self) -> Iterator[Batch]:
        frames, ahead = tee(map(self._parts, range(self.frames)))
        images = chain.from_iterable(draw(self._trained, (latent for parts, _ in ahead for latent in parts)))
        progress = self._trained.feedback.progress("drawing")
        for done, (parts, weight) in enumerate(frames, 1):
            image = next(images)
            if len(parts) == 2:
                image = ((1 - weight) * image + weight * next(images)).round().astype(np.uint8)
            progress(done, self.frames)
            yield Batch(image[None])

    def stream(self) -> SampleStream:
        return SampleStream(self._trained, self._batches(), self.frames)
