"""A condition that is defined outside the package, and that nothing inside it knows."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastmcl
from fastmcl.engine import Adam, Phase, Recipe
from fastmcl.tasks.conditions import Condition, Given

LEVELS = np.array([[-0.5], [0.0], [0.5]], np.float32)


class Brightness(Condition):
    input_name = label_option = "brightness"
    options, needs_dataset = ("brightness",), False

    def examples(self, shapes, count):
        return np.resize(LEVELS, (count, 1))

    def choices(self, run):
        return LEVELS

    def parse(self, run, asked):
        return Given(np.array(asked["brightness"], np.float32).reshape(-1, 1))

    def labels(self, run, values):
        return [str(value) for value in values[:, 0]]

    def blend(self, first, second, weight):
        return (1 - weight) * first + weight * second


class Lamp(nn.Linear):
    """Its images are as bright as the square of its condition, so that a blend is not a fade."""

    def forward(self, noise, brightness):
        return (0.01 * super().forward(noise) + brightness * brightness.abs()).view(-1, 1, 16, 16)


@fastmcl.register_task("lamp")
class LampTask(fastmcl.Task):
    heads, condition = None, Brightness()

    def load(self, reader, reverse, labels_for):
        dataset = super().load(reader, reverse, labels_for)
        dataset.conditions = np.resize(LEVELS, (len(dataset), 1))
        return dataset

    def networks(self, spec, new_head):
        return {"generator": Lamp(spec.latent, 256)}

    def recipe(self, context):
        def loss(step, stored):
            noise = torch.randn(len(stored), context.noise_size)
            return context.networks["generator"](noise, torch.zeros(len(stored), 1)).square().mean(), {}

        phase = Phase("fit", ("generator",), context.batches.draw, loss)
        return Recipe(context.networks, {"generator": Adam(1e-3, (0.5, 0.99))}, [phase], context.batches)


def brightness_of(images):
    squared = images.mean((1, 2, 3)) / 127.5 - 1
    return np.sign(squared) * np.sqrt(np.abs(squared))


@pytest.fixture
def run():
    images = np.random.default_rng(0).integers(0, 256, (24, 16, 16, 1), np.uint8)
    settings = {"train.recipe": "lamp", "data.size": 16, "model.latent": 4, "train.steps": 1, "train.batch": 8}
    return fastmcl.train("mnist", data=images, out="run", settings=settings | {"engine.device": "cpu"}, display=False)


@pytest.mark.filterwarnings("ignore:.*too few")
def test_a_new_condition_is_sampled_saved_blended_searched_scored_and_exported(run):
    assert brightness_of(run.sample(2, brightness=[0.3, 0.9])) == pytest.approx([0.3, 0.3, 0.9, 0.9], abs=0.02)
    assert sorted(brightness_of(run.sample(3))) == pytest.approx(LEVELS[:, 0], abs=0.1)
    drawn = run.sample(seeds="2,3", save_latents="z.npz")
    assert brightness_of(drawn) == pytest.approx([0.5, -0.5], abs=0.02)
    assert np.array_equal(run.sample(latents="z.npz"), drawn)
    run.save_samples("folder", 1, brightness=1)
    assert [path.name for path in Path("folder").iterdir()] == ["000000-1_0.png"]
    assert brightness_of(run.interpolate(1, frames=4, brightness=[0.2, 1]))[1] == pytest.approx(0.6, abs=0.02)
    assert run.project(drawn, steps=8).latents["brightness"].tolist() == ["0.5", "-0.5"]
    assert run.evaluate(features="pixels", count=20)["diversity"] > 0
    assert run.export("lamp.pt2") == [(4,), (1,), (1, 16, 16)]

    with pytest.raises(fastmcl.UserError, match="--class needs a class-conditional run"):
        run.sample(classes="cats")
    with pytest.raises(fastmcl.UserError, match="no option 'brightnes'"):
        run.sample(brightnes=1)


def test_a_condition_that_takes_the_head_steers_by_it_also_with_seeds(run, monkeypatch):
    class ByHead(Brightness):
        options = ("head",)

        def parse(self, run, asked):
            return Given(LEVELS[[asked["head"]]])

    monkeypatch.setattr(LampTask, "condition", ByHead())
    assert brightness_of(run.sample(2, head=0)) == pytest.approx([-0.5, -0.5], abs=0.02)
    assert brightness_of(run.sample(seeds="0,1", head=2)) == pytest.approx([0.5, 0.5], abs=0.02)
