"""What would spoil a new run with no error: settings that its networks ignore, or data beyond its generator's reach.

A run that has begun is not checked, so that it always opens and resumes.
"""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.config import Config
from fastmcl.config_files import DEFAULTS, OPTIONS
from fastmcl.data.load import Samples, spread
from fastmcl.data.shapes import Shapes
from fastmcl.data.units import PointUnits
from fastmcl.errors import UserError
from fastmcl.models.registry import Family
from fastmcl.tasks.networks import build_networks, example_inputs, is_spectrally_normalised
from fastmcl.tasks.task import Networks, task_for
from fastmcl.training.own_task import recording_section

ALWAYS_ALLOWED = (
    "model.kind", "model.heads", "model.width", "model.latent", "model.conditional", "model.spectral_norm",
)  # fmt: skip
"""Read outside the networks too, or checked by `Family.check`."""
NOT_NORMALISED = nn.modules.conv._ConvNd | nn.Bilinear | nn.MultiheadAttention | nn.RNNBase
REACH = 0.9
"""The part of the data's range that a generator must be able to reach."""
PUSHES, FIRST_PUSH, PUSH_GROWTH = 24, 0.01, 1.3


class _WatchedOptions(dict[str, Any]):
    """Notes each key that is looked up. Going through the table counts as reading all of it."""

    def __init__(self, options: dict[str, Any], read: set[str]) -> None:
        super().__init__(options)
        self._read = read

    def __getitem__(self, key: str) -> Any:
        self._read.add(f"{OPTIONS}{key}")
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._read.add(f"{OPTIONS}{key}")
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> Iterator[str]:
        self._read.add(OPTIONS)
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("items", "values", "copy", "pop", "setdefault"):
            self._read.add(OPTIONS)
        return super().__getattribute__(name)

    def __copy__(self) -> "_WatchedOptions":
        return self

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self.items()))


def _is_built_in(family: Family) -> bool:
    return getattr(family.build, "__module__", "").startswith("fastmcl.")


def _build_and_check_settings(config: Config, shapes: Shapes, given: Collection[str]) -> Networks:
    read: set[str] = set()
    model = recording_section("model", config.model, read, options=_WatchedOptions(config.model.options, read))
    stylegan2 = recording_section("stylegan2", config.stylegan2, read)
    task = task_for(config.model_copy(update={"model": model, "stylegan2": stylegan2}))
    read.clear()
    with torch.device("meta" if _is_built_in(task.family) else "cpu"):
        networks = build_networks(task, shapes)
    was_dumped = all(f"model.{key}" in read for key in type(config.model).model_fields)
    reads_every_option = OPTIONS in read or was_dumped or not task.is_built_in  # A user's recipe may read them later.
    for key, value in config.flat().items():
        is_asked_for = key in given and value != DEFAULTS.get(key) and key not in ALWAYS_ALLOWED
        is_read = key in read or (key.startswith(OPTIONS) and reads_every_option)
        if key.startswith(("model.", "stylegan2.")) and is_asked_for and not is_read:
            options = sorted(name for name in read if name.startswith(OPTIONS))
            hint = f". It reads {', '.join(options)}" if options and key.startswith(OPTIONS) else ""
            raise UserError(f"the model {task.family.name} does not read {key}, so it would change nothing{hint}")
    return networks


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


def _check_range(config: Config, shapes: Shapes, samples: Samples, generator: nn.Module) -> None:
    low, high, what = -1.0, 1.0, "images are in [−1, 1]. End it in nn.Tanh"
    if shapes.are_points:
        points = torch.tensor(spread(samples.array, 2000))
        points = PointUnits(shapes).standardise(points) if shapes.scale else points
        low, high = np.quantile(points.numpy(), [0.01, 0.99]).tolist()
        what = (
            f"the points, as the networks see them, mostly run from {low:.2f} to {high:.2f}. End it in a linear layer"
        )
    noise, *conditions = example_inputs(task_for(config), shapes)
    inputs, margin = [torch.randn(8, noise.shape[1]), *(x[[0] * 8] for x in conditions)], (1 - REACH) * (high - low) / 2
    for goal, direction in ((low + margin, -1), (high - margin, 1)):
        furthest = _pushed(generator, inputs, goal, direction, 1.0)
        # Smaller weights free an output that starts on a clamp, where it has no gradient.
        if furthest != goal and _pushed(generator, inputs, goal, direction, 0.1) != goal:
            raise UserError(
                f"the generator of {config.model.kind} cannot go {'above' if direction > 0 else 'below'} "
                f"{furthest + 0:.2f}, but {what}, not in a sigmoid, a ReLU or the like"
            )


def check_new_networks(config: Config, shapes: Shapes, samples: Samples, given: Collection[str]) -> None:
    """`given` names the settings that came from the user, and not from a preset."""
    if "train.wrong_labels" in given and config.train.wrong_labels and not config.model.conditional:
        raise UserError("train.wrong_labels needs model.conditional")
    networks, task = _build_and_check_settings(config, shapes, given), task_for(config)
    if config.model.spectral_norm:
        for name, network in networks.items():
            if name.startswith("discriminator"):
                _check_spectral_norm(network, config.model.kind)
    if not _is_built_in(task.family) and task.condition in (None, "class"):
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            _check_range(config, shapes, samples, networks["generator"])
