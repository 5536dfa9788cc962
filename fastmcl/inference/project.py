"""Finding the latent that best redraws an image. The loss is on pixels, so nothing need be downloaded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.eager_optimizers import EagerAdam, EagerLBFGS
from fastmcl.errors import UserError
from fastmcl.files import require_suffix, write_atomically
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.latent_files import as_arrays, check_latents_destination, write_latents
from fastmcl.inference.latents import Latent, draw, generate, repeatably
from fastmcl.inference.write import grid, png
from fastmcl.models.registry import StyleBased

STEPS = 500
MOST_STEPS, MOST_IMAGES = 1_000_000, 1000
MOST_STARTS, PIXELS_AT_ONCE, CANDIDATES_PER_START = 16, 2**17, 16
STYLE_SAMPLES = 4096
ADAM_RATE, LBFGS_HISTORY = 0.3, 30
PRIOR_WEIGHT = 0.05
"""A latent may go to twice the usual squared length if that takes a twentieth off the squared error."""
ROUNDING_ERROR = (2 / 255) ** 2 / 12
GRID_COLUMNS = 16


@dataclass(frozen=True)
class Projection:
    latents: dict[str, np.ndarray]
    """The arrays of a latents file, which `sample` and `interpolate` take as they are."""
    targets: np.ndarray
    """uint8 NHWC: the images as the run would be trained on them."""
    pictures: np.ndarray
    """uint8 NHWC: what the latents draw."""

    @property
    def errors(self) -> np.ndarray:
        """Each image's root mean square error, in levels of 255."""
        return np.array(
            [np.sqrt(np.square(a - b.astype(float)).mean()) for a, b in zip(self.pictures, self.targets, strict=True)]
        )


def _squared_errors(images: Tensor, target: Tensor) -> Tensor:
    """Beyond black or white is no error where the target is that. Elsewhere a clamp would lose the gradient."""
    is_clipped = (target.abs() == 1) & (images * target > 1)
    return (images - target).masked_fill(is_clipped, 0).square().mean((1, 2, 3))


class _NoiseSpace:
    """Coordinates that are the noise itself."""

    def __init__(self, trained: TrainedRun, noise: Tensor, conditions: list[Tensor]) -> None:
        self.candidates, self.conditions = noise, conditions

    def latents(self, coordinates: Tensor) -> Tensor:
        return coordinates

    def freed(self, coordinates: Tensor) -> Tensor:
        return coordinates


class _StyleSpace:
    """Coordinates in which the styles that training saw have mean 0 and covariance I, as noise has."""

    def __init__(self, trained: TrainedRun, noise: Tensor, conditions: list[Tensor]) -> None:
        styles = trained.generator.styles(noise, *conditions)
        self.conditions: list[Tensor] = []
        self._layers, first = styles.shape[1], styles[:, 0]
        self._mean = first.mean(0)
        left, spreads, directions = torch.linalg.svd(first - self._mean, full_matrices=False)
        self._basis = spreads[:, None] * directions / math.sqrt(len(first))
        self.candidates = left[:, None] * math.sqrt(len(first))

    def latents(self, coordinates: Tensor) -> Tensor:
        return (self._mean + coordinates @ self._basis).expand(-1, self._layers, -1)

    def freed(self, coordinates: Tensor) -> Tensor:
        """With a style of its own for each layer, which is called W+."""
        return coordinates.expand(-1, self._layers, -1)


class _Search:
    """Adam descends from the best of many random latents side by side, and L-BFGS goes on from the winner."""

    def __init__(self, trained: TrainedRun, choices: np.ndarray | None, seed: int, advance: Callable[[], None]) -> None:
        self._trained, self._advance = trained, advance
        self._starts = max(1, min(MOST_STARTS, PIXELS_AT_ONCE // trained.pixels))
        self._tried = max(self._starts * CANDIDATES_PER_START, 0 if choices is None else len(choices))
        count = max(STYLE_SAMPLES, self._tried)
        noise = trained.on_device(np.random.default_rng(seed).standard_normal((count, trained.noise_size), np.float32))
        self._conditions = np.zeros(count) if choices is None else choices[np.arange(count) % len(choices)]
        space = _StyleSpace if isinstance(trained.generator, StyleBased) else _NoiseSpace
        self._space = space(trained, noise, trained.encode(None if choices is None else self._conditions))

    def _losses(self, coordinates: Tensor, rows: list[int], target: Tensor) -> Tensor:
        """With the error's logarithm, the prior holds a photo's latent in, yet lets an exact match be found."""
        conditions = (condition[rows] for condition in self._space.conditions)
        with repeatably(self._trained):
            images = generate(self._trained, self._space.latents(coordinates), *conditions)
        if coordinates.requires_grad and torch.is_grad_enabled() and not images.requires_grad:
            raise UserError("project needs the generator's gradient, and this one gives none for its noise")
        prior = PRIOR_WEIGHT * coordinates.flatten(1).square().mean(1)
        return (_squared_errors(images, target) + ROUNDING_ERROR).log() + prior

    @torch.enable_grad()
    def _with_gradient(self, coordinates: Tensor, rows: list[int], target: Tensor) -> Tensor:
        losses = self._losses(coordinates, rows, target)
        coordinates.grad = torch.autograd.grad(losses.sum(), coordinates)[0].contiguous()
        return losses.detach()

    def _best_candidates(self, target: Tensor) -> list[int]:
        """The best of each condition comes before the second of any, since a descent in Z cannot change it."""
        batches = (rows.tolist() for rows in torch.arange(self._tried).split(self._starts))
        losses = torch.cat([self._losses(self._space.candidates[rows], rows, target) for rows in batches])
        order = losses.argsort().cpu().numpy()
        firsts = order[np.sort(np.unique(self._conditions[order], return_index=True, axis=0)[1])]
        return list(dict.fromkeys([*firsts.tolist(), *order.tolist()]))[: self._starts]

    def _race(self, target: Tensor, steps: int) -> tuple[Tensor, int]:
        """The winner's coordinates, and the row of the candidate that it started from."""
        rows = self._best_candidates(target)
        coordinates = self._space.candidates[rows].requires_grad_()
        adam = EagerAdam([coordinates], betas=(0.9, 0.99))
        for step in range(steps):
            adam.param_groups[0]["lr"] = ADAM_RATE * (1 + math.cos(math.pi * step / steps)) / 2
            self._with_gradient(coordinates, rows, target)
            adam.step()
            self._advance()
        winner = int(self._losses(coordinates, rows, target).argmin())
        return coordinates.detach()[winner][None], rows[winner]

    def _refine(self, start: Tensor, row: int, target: Tensor, steps: int) -> Tensor:
        """The best coordinates met in that many gradients."""
        least, best, used = math.inf, start, 0

        def evaluate() -> Any:
            nonlocal least, best, used
            loss, used = self._with_gradient(coordinates, [row], target)[0], used + 1
            if loss < least:
                least, best = loss.item(), coordinates.detach().clone()
            if used <= steps:  # The last line search may run over.
                self._advance()
            return loss

        while (left := steps - used) > 0:  # L-BFGS stops at a ReLU's corner, and often gets on with a fresh history.
            coordinates = best.clone(memory_format=torch.contiguous_format).requires_grad_()
            limits: dict[str, Any] = {"max_iter": left, "max_eval": left, "history_size": LBFGS_HISTORY}
            EagerLBFGS([coordinates], line_search_fn="strong_wolfe", **limits).step(evaluate)
        return best

    def latent(self, image: np.ndarray, steps: int) -> Latent:
        target, racing, freed = self._trained.on_device(image[None]), steps // 8, steps // 2
        best, row = self._race(target, racing)
        best = self._refine(best, row, target, steps - racing - freed)
        best = self._refine(self._space.freed(best), row, target, freed)
        condition = self._conditions[row] if self._space.conditions else None
        return Latent(self._space.latents(best)[0].cpu().numpy(), condition)


def check_projectable(trained: TrainedRun, steps: int, seed: int) -> None:
    if trained.shapes.are_points:
        raise UserError("project needs a run that makes images, and this one makes points")
    if trained.condition.needs_dataset:
        raise UserError("project needs a run that draws from noise, or noise and a class; not from a text or an image")
    whole_number("--steps", steps, 1, MOST_STEPS)
    whole_number("--seed", seed, 0)


@torch.no_grad()
def project(trained: TrainedRun, targets: np.ndarray, choices: np.ndarray | None, steps: int, seed: int) -> Projection:
    """`choices` are the conditions to search among. Each target's result is the same whatever the others are."""
    if len(targets) > MOST_IMAGES:
        raise UserError(f"project takes at most {MOST_IMAGES:,} images at a time; got {len(targets):,}")
    progress, done = trained.feedback.progress("projecting"), iter(range(1, len(targets) * steps + 1))
    search = _Search(trained, choices, seed, lambda: progress(next(done), len(targets) * steps))
    latents = [search.latent(target, steps) for target in targets]
    return Projection(as_arrays(trained, latents), np.array(targets), np.concatenate([*draw(trained, latents)]))


def projection_files(trained: TrainedRun, out: Path) -> tuple[Path, Path]:
    """The image and the latents. The one that the user did not name is replaced only as part of an earlier pair."""
    require_suffix(out, ".png", ".npz")
    names_image = out.suffix.lower() == ".png"
    other = out.with_suffix(".npz" if names_image else ".png")
    if other.is_dir() or (other.exists() and not out.exists()):
        raise UserError(f"project would also write {other}, which exists; give --out another name")
    image, latents = (out, other) if names_image else (other, out)
    check_latents_destination(trained, latents)
    return image, latents


def write_projection(projection: Projection, image: Path, latents: Path) -> None:
    """A lone image is left bare, and several are shown under their targets."""
    write_latents(latents, projection.latents)
    pairs = np.concatenate([projection.targets, projection.pictures], axis=1)
    shown = projection.pictures[0] if len(pairs) == 1 else grid(pairs, min(GRID_COLUMNS, len(pairs)))
    write_atomically(image, png(shown))
