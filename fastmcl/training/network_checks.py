"""What would spoil a new run with no error: layers that spectral norm misses, or data beyond the generator's reach.

A run that has begun is not checked, so that it always opens and resumes.
"""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.config import Config
from fastmcl.data.arrays import spread
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.normalise import PointUnits, to_network
from fastmcl.errors import UserError
from fastmcl.tasks.conditions import as_condition
from fastmcl.tasks.networks import is_spectrally_normalised, noise_size
from fastmcl.tasks.task import task_for
from fastmcl.training.unused_settings import networks_that_read

NOT_NORMALISED = nn.modules.conv._ConvNd | nn.Bilinear | nn.MultiheadAttention | nn.RNNBase
REACH = 0.9
"""The part of the data's range that a generator must be able to reach."""
PUSHES, FIRST_PUSH, PUSH_GROWTH = 24, 0.01, 1.3


def _check_spectral_norm(body: nn.Module, kind: str) -> None:
    missed = [
        f"{name} ({type(layer).__name__})"
        for name, layer in body.named_modules()
        if isinstance(layer, NOT_NORMALISED) and not is_spectrally_normalised(layer)
    ]
    if missed or not is_spectrally_normalised(body):
        raise UserError(
            f"model.spectral_norm reaches only nn.Conv2d and nn.Linear, and the discriminator of {kind} has "
            f"{', '.join(missed) or 'neither'}. Apply torch's spectral_norm to its other layers when you build them"
        )


def _pushed(generator: nn.Module, inputs: list[Tensor], goal: float, direction: int, scale: float) -> float:
    """How far the output gets towards `goal`, as its weights, times `scale`, take ever larger steps that way."""
    weights = {
        key: (scale * x.detach()).requires_grad_() for key, x in generator.named_parameters() if x.is_floating_point()
    }
    furthest = -torch.inf
    for push in range(PUSHES):
        extreme = (direction * torch.func.functional_call(generator, weights, tuple(inputs))).max()
        if not (extreme.requires_grad and extreme < direction * goal):  # An overflow shows nothing against it either.
            return goal
        furthest = max(furthest, extreme.item())
        gradients = torch.autograd.grad(extreme, list(weights.values()), materialize_grads=True)
        for weight, gradient in zip(weights.values(), gradients, strict=True):
            weight.data += FIRST_PUSH * PUSH_GROWTH**push * gradient.sign()
    return direction * furthest


def _check_range(config: Config, shapes: Shapes, dataset: Dataset, generator: nn.Module) -> None:
    real = to_network(torch.tensor(spread(dataset.array, 2000 if shapes.are_points else 32)))
    real = PointUnits(shapes).standardise(real) if shapes.scale else real
    low, high = np.quantile(real.numpy(), [0.01, 0.99]).tolist()
    what = "images are in [−1, 1]. End it in nn.Tanh"
    if shapes.are_points:
        what = (
            f"the points, as the networks see them, mostly run from {low:.2f} to {high:.2f}. End it in a linear layer"
        )
    task = task_for(config)
    inputs, margin = [torch.randn(8, noise_size(task, shapes))], (1 - REACH) * (high - low) / 2
    if condition := as_condition(task.condition):
        inputs.append(condition.encode(torch.tensor(condition.examples(shapes, 8))))
    limit = np.inf if shapes.are_points else REACH  # An image of one shade has no margin.
    for goal, direction in ((max(low + margin, -limit), -1), (min(high - margin, limit), 1)):
        furthest = _pushed(generator, inputs, goal, direction, 1.0)
        # Smaller weights free an output that starts on a clamp, where it has no gradient.
        if furthest != goal and _pushed(generator, inputs, goal, direction, 0.1) != goal:
            raise UserError(
                f"the generator of {config.model.kind} cannot go {'above' if direction > 0 else 'below'} "
                f"{furthest + 0:.2f}, but {what}, not in a sigmoid, a ReLU or the like"
            )


def check_new_networks(config: Config, shapes: Shapes, dataset: Dataset, given: Collection[str]) -> None:
    """`given` names the settings that came from the user, and not from a preset."""
    networks, task = networks_that_read(config, shapes, given), task_for(config)
    if config.model.spectral_norm:
        for name, network in networks.items():
            if name.startswith("discriminator"):
                _check_spectral_norm(network, config.model.kind)
    if not task.family.is_built_in and not as_condition(task.condition).needs_dataset:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            _check_range(config, shapes, dataset, networks["generator"])
