"""Finding the latent that best redraws a picture. The loss is on pixels, so nothing need be downloaded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastmcl.data.decode import Progress
from fastmcl.eager_optimizers import EagerAdam, EagerLBFGS
from fastmcl.errors import UserError
from fastmcl.inference.arguments import whole_number
from fastmcl.inference.latent_files import as_arrays
from fastmcl.inference.latents import Latent, draw, generate, repeatably
from fastmcl.inference.trained import TrainedRun
from fastmcl.models.registry import StyleBased

STEPS = 500
MOST_STEPS, MOST_PICTURES = 1_000_000, 1000
MOST_STARTS, PIXELS_AT_ONCE, CANDIDATES_PER_START = 16, 2**17, 16
STYLE_SAMPLES = 4096
ADAM_RATE, LBFGS_HISTORY = 0.3, 30
PRIOR_WEIGHT = 0.05
"""A latent may go to twice the usual squared length if that takes a twentieth off the squared error."""
ROUNDING_ERROR = (2 / 255) ** 2 / 12


@dataclass(frozen=True)
class Projection:
    latents: dict[str, np.ndarray]
    """The arrays of a latents file, which `sample` and `interpolate` take as they are."""
    targets: np.ndarray
    """uint8 NHWC: the pictures as the run would be trained on them."""
    pictures: np.ndarray
    """uint8 NHWC: what the latents draw."""

    @property
    def errors(self) -> np.ndarray:
        """Each picture's root mean square error, in levels of 255."""
        return np.array(
            [np.sqrt(np.square(a - b.astype(float)).mean()) for a, b in zip(self.pictures, self.targets, strict=True)]
        )


def _squared_errors(images: Tensor, target: Tensor) -> Tensor:
    """Beyond black or white is no error where the target is that. Elsewhere a clamp would lose the gradient."""
    is_clipped = (target.abs() == 1) & (images * target > 1)
    return (images - target).masked_fill(is_clipped, 0).square().mean((1, 2, 3))


class _NoiseSpace:
    """Coordinates that are the noise itself."""

    def __init__(self, trained: TrainedRun, noise: Tensor, classes: tuple[Tensor, ...]) -> None:
        self.candidates, self.conditions = noise, classes

    def latents(self, coordinates: Tensor) -> Tensor:
        return coordinates

    def freed(self, coordinates: Tensor) -> Tensor:
        return coordinates


class _StyleSpace:
    """Coordinates in which the styles that training saw have mean 0 and covariance I, as noise has."""

    conditions: tuple[Tensor, ...] = ()

    def __init__(self, trained: TrainedRun, noise: Tensor, classes: tuple[Tensor, ...]) -> None:
        styles = trained.generator.styles(noise, *classes)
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

    def __init__(self, trained: TrainedRun, classes: Sequence[int], seed: int, advance: Callable[[], None]) -> None:
        self._trained, self._advance = trained, advance
        self._starts = max(1, min(MOST_STARTS, PIXELS_AT_ONCE // math.prod(trained.shapes.sample[1:])))
        self._tried = max(self._starts * CANDIDATES_PER_START, len(classes))
        count = max(STYLE_SAMPLES, self._tried)
        noise = trained.on_device(np.random.default_rng(seed).standard_normal((count, trained.noise_size), np.float32))
        self._classes = np.resize(np.array(classes or [0]), count)
        conditions = (trained.on_device(self._classes),) if classes else ()
        space = _StyleSpace if isinstance(trained.generator, StyleBased) else _NoiseSpace
        self._space = space(trained, noise, conditions)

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
        """The best of each class comes before the second of any, since a descent in Z cannot change its class."""
        batches = (rows.tolist() for rows in torch.arange(self._tried).split(self._starts))
        losses = torch.cat([self._losses(self._space.candidates[rows], rows, target) for rows in batches])
        order = losses.argsort().cpu().numpy()
        firsts = order[np.sort(np.unique(self._classes[order], return_index=True)[1])]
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

    def latent(self, picture: np.ndarray, steps: int) -> Latent:
        target, racing, freed = self._trained.on_device(picture[None]), steps // 8, steps // 2
        best, row = self._race(target, racing)
        best = self._refine(best, row, target, steps - racing - freed)
        best = self._refine(self._space.freed(best), row, target, freed)
        condition = self._classes[row] if self._space.conditions else None
        return Latent(self._space.latents(best)[0].cpu().numpy(), condition)


def check_projectable(trained: TrainedRun, steps: int, seed: int) -> None:
    if trained.shapes.are_points:
        raise UserError("project needs a run that makes pictures, and this one makes points")
    if trained.task.condition not in (None, "class"):
        raise UserError("project needs a run that draws from noise, or noise and a class; not from a text or a picture")
    whole_number("--steps", steps, 1, MOST_STEPS)
    whole_number("--seed", seed, 0)


@torch.no_grad()
def project(
    trained: TrainedRun, targets: np.ndarray, classes: Sequence[int], steps: int, seed: int, progress: Progress
) -> Projection:
    """`classes` are those to search among. Each target's result is the same whatever the others are."""
    if len(targets) > MOST_PICTURES:
        raise UserError(f"project takes at most {MOST_PICTURES:,} pictures at a time; got {len(targets):,}")
    done = iter(range(1, len(targets) * steps + 1))
    search = _Search(trained, classes, seed, lambda: progress(next(done), len(targets) * steps))
    latents = [search.latent(target, steps) for target in targets]
    pictures = np.concatenate([*draw(trained, latents)])
    return Projection(as_arrays(latents, trained.shapes.classes), np.array(targets), pictures)
