"""A family, and a task, from outside the package: each is one file, with its own settings."""

import sys
from pathlib import Path

import pytest

from fastmcl import open_run, train
from fastmcl.config.schema import SECTIONS
from fastmcl.errors import UserError
from fastmcl.models.registry import FAMILIES
from fastmcl.plugins import load_plugin
from fastmcl.tasks.task import TASKS
from helpers.commands import finish, start

FAMILY = """
from torch import nn

import fastmcl


@fastmcl.register_settings("slim")
class SlimSettings(fastmcl.Section):
    hidden: int = 3
    unread: int = 0


@fastmcl.register_model("slim", points=True, inherited=["slim.hidden"])
def build(spec):
    hidden, (size,) = spec.config.slim.hidden, spec.shape
    return nn.Sequential(nn.Linear(spec.latent, hidden), nn.Linear(hidden, size)), nn.Linear(size, 6)
"""
TASK = """
import torch

import fastmcl
from fastmcl.engine import Adam, Phase, Recipe


@fastmcl.register_settings("pull")
class PullSettings(fastmcl.Section):
    towards: float = 0.0


@fastmcl.register_task("pull")
class Pull(fastmcl.Task):
    heads = None

    def networks(self, spec, new_head):
        return {"generator": self.family.build(spec)[0]}

    def recipe(self, context):
        generator, towards = context.networks["generator"], context.config.pull.towards

        def loss(step, real):
            return (generator(torch.randn(len(real), context.noise_size)) - towards).square().mean(), {}

        phase = Phase("pull", ("generator",), context.batches.draw, loss)
        return Recipe(context.networks, {"generator": Adam(0.02, (0.5, 0.9))}, [phase], context.batches)
"""


@pytest.fixture
def plugin(monkeypatch):
    for registry in (SECTIONS, FAMILIES, TASKS):
        monkeypatch.setattr(registry, "_entries", dict(registry.entries()))
    monkeypatch.setattr("fastmcl.plugins.loaded", [])

    def load(source):
        Path("mine.py").write_text(source)
        load_plugin("mine.py")

    return load


def trained(out, settings):
    return train("ring", out=out, settings={"train.steps": 2} | settings, display=False)


def test_a_family_brings_its_settings_and_says_which_a_fine_tuning_takes_over(plugin):
    plugin(FAMILY)
    trained("first", {"model.kind": "slim", "slim.hidden": 5})
    assert open_run("first").config.slim.hidden == 5
    tuned = trained("second", {"model.kind": "slim", "train.init_from": "first"})
    assert [5, 2] in [list(weight.shape) for weight in tuned.generator.parameters()]
    with pytest.raises(UserError, match=r"slim\.hidden must be a valid integer"):
        trained("third", {"model.kind": "slim", "slim.hidden": "wide"})
    with pytest.raises(UserError, match=r"does not read slim\.unread"):
        trained("third", {"model.kind": "slim", "slim.unread": 1})
    with pytest.raises(UserError, match=r"slim\.hidden needs model\.kind to be slim"):
        trained("third", {"slim.hidden": 4})


def test_a_task_brings_its_settings_and_only_its_own_runs_need_the_plugin(plugin):
    plugin(TASK)
    run = trained("pulled", {"train.recipe": "pull", "pull.towards": 3.0, "train.steps": 60})
    assert run.sample(100).mean() == pytest.approx(3, abs=0.5)
    assert "pull.towards" not in trained("plain", {}).config.flat()
    refusal = finish(start(sys.executable, "-m", "fastmcl", "sample", "pulled", "--out", "a.npy"), status=2).err
    assert "--plugin" in refusal
