import numpy as np
import pytest
import torch

from fastmcl.config.resolve import load_config
from fastmcl.data.dataset import Shapes
from fastmcl.metrics.heads import dead_heads
from fastmcl.models import dcgan
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from helpers.engines import tiny_engine


@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("channels", [1, 3])
def test_dcgan_has_every_size(size, channels):
    generator, discriminator = dcgan.Generator(8, size, channels, 2), dcgan.Discriminator(size, channels, 2)
    images = generator(torch.randn(3, 8))
    assert images.shape == (3, channels, size, size) and images.abs().max() <= 1
    assert discriminator(images).shape == (3, discriminator.feature_count)


def test_the_papers_discriminator_has_8192_features_in_a_free_view():
    discriminator = dcgan.Discriminator(64, 3, 64).to(memory_format=torch.channels_last)
    features = discriminator(torch.randn(2, 3, 64, 64).contiguous(memory_format=torch.channels_last))
    assert features.shape == (2, 8192) and features.is_contiguous() and features._base is not None


def test_spectral_norm_covers_every_layer_and_the_heads():
    networks = build_networks(
        task_for(load_config("paper-cifar10", {"model.spectral_norm": True, "model.width": 4, "model.heads": 3})),
        Shapes((3, 32, 32)),
    )
    layers = [layer for layer in [*networks["discriminator"].layers, networks["head"]] if hasattr(layer, "weight")]
    assert len(layers) == 4
    for layer in layers:
        assert torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.05)


def test_spectral_norm_of_the_body_leaves_the_heads_free():
    networks = build_networks(task_for(load_config("fashion-mnist", {"model.width": 4})), Shapes((1, 32, 32)))
    layers = [layer for layer in networks["discriminator"].layers if hasattr(layer, "weight")]
    for _ in range(200):  # Each pass takes one power iteration.
        networks["discriminator"](torch.zeros(1, 1, 32, 32))
    norms = [torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() for layer in layers]
    assert norms == pytest.approx([1, 1, 1], abs=0.05)
    assert isinstance(networks["head"].weight, torch.nn.Parameter)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_without_batch_norm_a_samples_features_do_not_depend_on_its_batch(batch_norm):
    config = load_config("mnist", {"model.width": 4, "model.batch_norm": batch_norm})
    body, images = build_networks(task_for(config), Shapes((1, 32, 32)))["discriminator"], torch.randn(6, 1, 32, 32)
    assert torch.allclose(body(images)[:2], body(images[:2]), atol=1e-7) != batch_norm


@pytest.mark.parametrize("softness", [0.0, 1.0])
def test_gman_mixes_its_discriminators_losses_by_a_softmax(softness):
    overrides = {"model.heads": 3, "gman.softness": softness, "gman.dropout_min": 0.0, "gman.dropout_max": 0.0}
    with tiny_engine(overrides, "mnist-gman") as engine:
        networks, noise = engine.recipe.networks, torch.randn(12, 8)
        for index, head in enumerate(networks["heads"]):
            head.bias.data.fill_(index)
        loss, _ = engine.recipe.phases[1].loss(torch.tensor(0), noise)
    pairs = zip(networks["discriminators"], networks["heads"], strict=True)
    each = torch.stack([-head(body(networks["generator"](noise))).sigmoid().log().mean() for body, head in pairs])
    weights = (softness * each).exp()
    torch.testing.assert_close(loss, (weights * each).sum() / weights.sum())


def test_labels_choose_the_experts():
    with tiny_engine({"train.batch": 40}, "mnist-labels") as engine:
        engine.step()
        assert engine.take_statistics()["discriminator.share"] == [0.25] * 4 + [0] * 6


def test_the_generators_own_lcnn_penalty_is_its_mean_squared_pre_activation():
    noise, totals = torch.randn(12, 8), []
    for weight in (0.0, 3.0):
        with tiny_engine({"penalty.generator_lcnn": weight}) as engine:
            totals.append(engine.recipe.phases[1].loss(torch.tensor(0), noise)[0])
    expected = 3 * engine.recipe.networks["generator"](noise).atanh().square().mean()
    torch.testing.assert_close(totals[1] - totals[0], expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("classes", [10, 200])
def test_fixed_class_codes_are_distinct_and_in_proportion_to_the_noise(classes):
    codes = dcgan.Generator(100, 16, 1, 2, classes).class_codes.weight / 1.6
    overlaps = codes @ codes.T
    assert not codes.requires_grad and (overlaps - torch.eye(classes)).abs().max() < 0.6
    torch.testing.assert_close(overlaps.diagonal(), torch.ones(classes))


def test_the_load_term_keeps_the_heads_that_the_lcnn_penalty_would_lose():
    def in_use(overrides):
        lcnn = {
            "model.heads": 4,
            "loss.lcnn_real": 0.05,
            "loss.lcnn_fake": 0.05,
            "train.batch": 40,
            "optimizer.lr": 1e-3,
        }
        with tiny_engine(lcnn | overrides) as engine:
            for steps in (80, 20):
                for _ in range(steps):
                    engine.step()
                shares = np.array(engine.take_statistics()["discriminator.share"])
        return len(shares) - len(dead_heads(shares))

    assert in_use({}) == 4 > in_use({"loss.beta_load": 0.0})
