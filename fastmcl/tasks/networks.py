"""Building a task's networks."""

import copy
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from fastmcl.config import Config
from fastmcl.data.dataset import Shapes
from fastmcl.device import seeded
from fastmcl.loss.modules import MCLHead
from fastmcl.models import probe
from fastmcl.models.registry import ModelSpec
from fastmcl.tasks.conditions import as_condition
from fastmcl.tasks.task import Networks, NewHead, Task


def model_spec(task: Task, shapes: Shapes) -> ModelSpec:
    model = task.config.model
    return ModelSpec(
        shapes.sample, model.latent, len(shapes.classes), copy.copy(model.options), shapes.embedding, task.config
    )


def noise_size(task: Task, shapes: Shapes) -> int:
    return task.family.noise_size(model_spec(task, shapes))


def _note(task: Task, text: str) -> None:
    if (line := f"model   {text}") not in task.notes:
        task.notes.append(line)


def is_spectrally_normalised(layer: nn.Module) -> bool:
    """By either of PyTorch's two functions for it."""
    return any(name == "weight_u" or name.endswith("._u") for name, _ in layer.named_buffers())


def generator_and_body(task: Task, spec: ModelSpec) -> tuple[nn.Module, nn.Module]:
    """For a task whose generator takes noise, and classes if there are any."""
    family = task.family
    if family.tuned:
        return family.build(spec)
    generator, body = probe.build_checked(family, spec)
    size = family.noise_size(spec)
    if probe.adapt_noise(generator, spec, size):
        _note(task, f"the generator is given its noise as [N, {size}, 1, 1]")
    probe.check_generator(generator, spec, size, family.name)
    return generator, body


def head_for(task: Task, body: nn.Module, spec: ModelSpec, heads: int, new_head: NewHead) -> nn.Module:
    """The heads that fit a body: an `MCLHead`, or a list with one for each of several feature maps.

    With `model.spectral_norm` the body's layers are normalised too.
    """
    family = task.family
    stated: Any = body.feature_count if family.tuned else None
    shapes = probe.feature_shapes(body, spec, family.name) if stated is None else np.reshape(stated, (-1, 1)).tolist()
    count, *positions = shapes[0]
    if shapes[1:]:
        _note(task, f"each of {len(shapes)} feature maps has its own heads, and the log follows the first")
    elif math.prod(positions) > 1:
        _note(
            task,
            f"a patch discriminator: each of {'×'.join(map(str, positions))} positions has {count} features and "
            "its own experts. Flatten the features to judge whole samples",
        )
    made = [new_head(shape[0], heads) for shape in shapes]
    if family.prepare_head is not None:
        for head in made:
            family.prepare_head(head)
    if normalised := task.config.model.spectral_norm:
        for layer in body.modules() if normalised == "body" else [*body.modules(), *made]:
            if isinstance(layer, nn.Conv2d | nn.Linear | MCLHead) and not is_spectrally_normalised(layer):
                spectral_norm(layer)
    return nn.ModuleList(made) if made[1:] else made[0]


def listed_heads(heads: Any) -> list[MCLHead]:
    """Of what `head_for` gives."""
    return [heads] if isinstance(heads, MCLHead) else list(heads)


def head_maker(config: Config, group: dist.ProcessGroup | None, head_type: type[MCLHead]) -> NewHead:
    def new_head(features: int, heads: int) -> MCLHead:
        loss = config.loss.model_copy(update={"experts": min(config.loss.experts, heads)})
        is_balanced = heads > 1 and (loss.beta_d or loss.beta_g or loss.beta_load or not config.critic.backbone)
        shared_with = group if is_balanced or loss.reduction == "sum" else None
        return head_type(
            features,
            heads,
            loss.to_config(),
            backend=loss.backend,
            group=shared_with,
            sync_parameters=False,
            patches=True,
        )

    return new_head


def build_networks(
    task: Task, shapes: Shapes, group: dist.ProcessGroup | None = None, head_type: type[MCLHead] = MCLHead
) -> Networks:
    """On the CPU, from the run's seed alone: the same weights on every rank and device."""
    with seeded(torch.device("cpu"), task.config.train.seed):
        return task.networks(model_spec(task, shapes), head_maker(task.config, group, head_type))


def example_inputs(task: Task, shapes: Shapes) -> tuple[Tensor, ...]:
    """A batch of two for the generator."""
    return torch.zeros(2, noise_size(task, shapes)), *as_condition(task.condition).example_inputs(shapes)
