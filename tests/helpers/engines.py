from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from fastmcl.config.resolve import ABLATED, load_config
from fastmcl.data.dataset import Dataset
from fastmcl.device import choose_device
from fastmcl.models.registry import OPTIONAL_SETTINGS
from fastmcl.tasks.conditions import as_condition
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import build_engine, engine_config_for, small_set_recipe
from helpers.commands import blobs, small_settings

PLAIN = {"engine.precision": "fp32", "engine.compile": False, "engine.cuda_graph": False}
_SWITCHES = [f"engine.{switch}" for switch in ABLATED]
EVERY_KERNEL = {"loss.backend": "triton"} | {key: True for key in _SWITCHES if key not in OPTIONAL_SETTINGS}
"""Those that every family takes."""
NO_KERNELS = {"loss.backend": "torch"} | dict.fromkeys(_SWITCHES, False)

DEFAULT_TERMS = {
    "loss.beta_g": 1.0,
    "loss.beta_load": 0.5,
    "train.ema": 0.999,
    "loss.reduction": "mean",
    "loss.tau": 1.0,
}
"""The defaults that the papers' presets change, and the tests must still cover."""

OTHER_MODELS = ["photos", "mnist-conditional", "translation", "text-to-image"]
EVERYTHING = {"augment.adaptive": True, "augment.probability": 0.5, "penalty.r1": 0.1, "penalty.r1_every": 2}
VARIANTS = {
    "mnist-gman": ("paper-mnist", {"train.recipe": "gman"}),
    "mnist-labels": ("paper-mnist", {"train.assign_by_label": True}),
    "mnist-mlp": ("paper-mnist", {"model.kind": "image-mlp", "model.heads": 1, "model.depth": 2}),
    "cifar10-sngan": ("paper-cifar10", {"model.heads": 1, "model.spectral_norm": True}),
}
"""Names that the tests give to a preset with other settings."""


def tiny_config(overrides=(), preset="paper-mnist"):
    preset, variant = VARIANTS.get(preset, (preset, {}))
    overrides = variant | dict(overrides)
    terms = DEFAULT_TERMS if preset.startswith("paper-") else {}
    return load_config(preset, small_settings(preset) | terms | {"schedule.steps": 20} | dict(overrides))


@contextmanager
def tiny_engine(overrides=(), preset="paper-mnist", device="cpu", group=None, prepare=True):
    config = tiny_config(overrides, preset)
    task, (images, labels) = task_for(config), blobs(40, config.data.size, config.data.channels)
    points = images[:, 0, :2, 0].astype("float32") / 100
    dataset = Dataset({"points": points} if task.family.points else {"images": images}).with_classes(labels)
    condition = as_condition(task.condition)
    if condition.has_pairs:
        dataset.conditions = dataset.columns["sources"] = 255 - images[:, :: condition.factor, :: condition.factor]
    elif condition.needs_target:
        dataset.conditions = 255 - images[:30]
    elif condition.needs_dataset:
        dataset.conditions = np.random.default_rng(0).standard_normal((80, 6), np.float32)
        dataset.columns["captions"] = np.stack([2 * np.arange(40), 1 + np.arange(40) % 2], axis=1)
    tuning = engine_config_for(config, choose_device(device))
    with tuning.applied(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        engine = build_engine(config, small_set_recipe(config, dataset, tuning, group), tuning, group)
        if prepare:
            engine.prepare()
        try:
            yield engine
        finally:
            engine.close()


def losses(engine, steps):
    """`[steps, 2]`: the discriminator's and the generator's."""
    rows = []
    for _ in range(steps):
        engine.step()
        statistics = engine.take_statistics()
        rows.append([statistics["discriminator.loss"], statistics["generator.loss"]])
    return torch.tensor(rows)


def tiny_losses(steps, *arguments, **options):
    with tiny_engine(*arguments, **options) as engine:
        return losses(engine, steps)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def trace_without_inductor(patch=setattr):
    graphs, compile_ = SimpleNamespace(count=0), torch.compile

    def backend(graph, inputs):
        graphs.count += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    patch(torch, "compile", lambda f, options=None, mode=None, **flags: compile_(f, backend=backend, **flags))
    return graphs
