"""StyleGAN2 with classes, with rectangles and with transparency."""

import pytest
import torch

from fastmcl.models.stylegan2 import Discriminator, Generator, resolutions
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.real_data import smallest_shapes
from fastmcl.tasks.task import task_for
from helpers.engines import tiny_config, tiny_engine

WIDTHS = {4: 4, 8: 3, 16: 2}


@pytest.mark.parametrize(
    ("size", "channels", "names"),
    [([40, 56], 4, [8, 16, 32, 64]), ([144, 256], 3, [16, 32, 64, 128, 256]), (80, 1, [4, 8, 16, 32, 64])],
)
def test_other_shapes(size, channels, names):
    config = tiny_config({"data.size": size, "data.channels": channels, "stylegan2.wide_up_to": 16}, "photos")
    shapes = smallest_shapes(config)
    networks = build_networks(task_for(config), shapes)
    images = networks["generator"].eval()(torch.randn(2, 8))
    assert images.shape == (2, *shapes.sample) and networks["discriminator"](images).shape == (2, 4)
    assert resolutions(*shapes.sample[1:]) == names
    assert [len(stage.layers[0].bias) for stage in networks["generator"].stages] == [
        max(1, min(4, 64 // side)) for side in names
    ]


def test_mixing_and_truncation_stay_within_a_class():
    generator, classes = Generator(6, 3, WIDTHS, 2, mixing=1.0, classes=3), torch.arange(3).repeat(2000)
    noise = torch.randn(len(classes), 6)
    means = generator.map(noise, classes).unflatten(0, (-1, 3)).mean(0)
    assert torch.pdist(means, p=torch.inf).min() > 0.2  # Twice the tolerance below.
    last = generator.styles(noise, classes)[:, -1]
    torch.testing.assert_close(last.unflatten(0, (-1, 3)).mean(0), means, atol=0.1, rtol=0)
    generator.eval().truncate(0)
    torch.testing.assert_close(generator.styles(noise[:3], classes[:3])[:, 0], means, atol=0.1, rtol=0)


def test_classes_are_neither_missed_nor_ignored():
    with pytest.raises(ValueError, match="from 0 to 2"):
        Generator(6, 3, WIDTHS, 1, 0.0, classes=3)(torch.randn(1, 6))
    with pytest.raises(ValueError, match="has no classes"):
        Generator(6, 3, WIDTHS, 1, 0.0)(torch.randn(1, 6), torch.tensor([0]))


def test_a_class_changes_only_its_own_samples_features():
    body, images, classes = Discriminator(3, WIDTHS, classes=3), torch.randn(4, 3, 16, 16), torch.tensor([0, 1, 2, 1])
    before = body(images, classes)
    body.projection.data[1] = 1
    torch.testing.assert_close(body(images, classes), torch.where(classes[:, None] == 1, 2 * before + 1, before))


def test_every_phase_trains_the_weights_of_its_batchs_classes_alone():
    with tiny_engine({"model.conditional": True, "penalty.r1": 1.0}, "photos", prepare=False) as engine:
        networks, step = engine.recipe.networks, torch.tensor(0)
        tables = {"generator": networks["generator"].class_codes, "discriminator": networks["discriminator"].projection}
        engine.recipe.batches.stage(0)
        assert [phase.name for phase in engine.recipe.phases] == ["discriminator", "r1", "generator", "path_length"]
        for phase in engine.recipe.phases:
            *others, labels = phase.draw(step)
            table = tables[phase.updates[0]]
            table.grad = None
            engine.backpropagate(phase, [*others, torch.full_like(labels, 2)])
            assert table.grad.any(1).tolist() == [False, False, True, False], phase.name
