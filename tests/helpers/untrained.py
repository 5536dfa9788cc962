"""Checkpoints of untrained generators whose pictures vary with the latent, which take no training to make."""

from pathlib import Path

import torch
from torch import nn

from fastmcl.config.resolve import build_config, load_config
from fastmcl.data.dataset import Shapes
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.conditions import as_condition
from fastmcl.tasks.networks import build_networks, example_inputs
from fastmcl.tasks.task import task_for
from helpers.commands import small_settings

CLASSES = ("east", "north/up", "west")


def untrained(preset, changes=None, name="run.safetensors"):
    unaugmented = {"augment.adaptive": False, "augment.probability": 0.0}
    config = build_config(load_config(preset).flat() | small_settings(preset) | unaugmented | (changes or {}))
    task = task_for(config)
    sample = (2,) if task.family.points else config.data.image_shape
    least = as_condition(task.condition).shapes(Shapes(sample), None)
    shapes = Shapes(sample, CLASSES if least.classes else (), 6 if least.embedding else 0)
    networks = build_networks(task, shapes)
    generator = networks["generator"]
    for layer in generator.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        noise, *conditions = (x.repeat_interleave(16, 0) for x in example_inputs(task, shapes))
        generator(torch.randn_like(noise), *conditions)
        for key, weight in generator.named_parameters():
            if key.endswith("noise_strength"):
                weight.fill_(0.3)
            elif key.endswith("to_image.weight"):  # Or most pixels would be clipped.
                weight *= 0.2
    tensors = {
        f"network.{part}.{key}": tensor.contiguous()
        for part, network in networks.items()
        for key, tensor in network.state_dict().items()
    }
    Checkpoint(1, config, shapes, "", {}, tensors).save(Path(name))
    return name
