import pytest
import torch

from fastmcl.config import AugmentSettings
from fastmcl.tasks.augment import Augmenter
from helpers.engines import tiny_engine

NONE = dict.fromkeys(("colour", "translation", "cutout", "flip"), False)


def only(name, probability=1.0):
    return Augmenter(AugmentSettings(probability=probability, **NONE | {name: True}))


@pytest.mark.parametrize(
    ("name", "changed"), [("colour", 1 - 0.6**3), ("translation", 0.4 * 24 / 25), ("cutout", 0.4), ("flip", 0.2)]
)
def test_each_transform_has_the_probability(name, changed):
    images = torch.randn(4000, 3, 16, 16)
    assert torch.equal(only(name, 0.0)(images), images)
    assert (only(name, 0.4)(images) != images).flatten(1).any(1).float().mean() == pytest.approx(changed, abs=0.03)


def test_the_geometric_transforms_are_what_their_names_say():
    image = torch.rand(1, 3, 16, 16) + 1
    images, padded = image.expand(400, -1, -1, -1), torch.nn.functional.pad(image, (2, 2, 2, 2))
    shifted = torch.cat([padded[..., y : y + 16, x : x + 16] for y in range(5) for x in range(5)])
    assert torch.equal(only("translation")(images).unique(dim=0), shifted.unique(dim=0))
    assert torch.equal(only("flip")(images).unique(dim=0), torch.cat([image, image.flip(3)]).unique(dim=0))
    cut = only("cutout")(images)
    assert ((cut == 0) | (cut == images)).all() and (cut[:, 0] == 0).sum((1, 2)).max() == 64


def test_it_is_twice_differentiable():
    def cubed(images):
        torch.manual_seed(0)
        return Augmenter(AugmentSettings(probability=0.9))(images) ** 3

    images = torch.randn(2, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(cubed, images, fast_mode=True) and torch.autograd.gradgradcheck(
        cubed, images, fast_mode=True
    )


def test_the_discriminator_sees_real_and_fake_augmented():
    with tiny_engine({"augment.probability": 1.0}) as engine:
        seen = []
        engine.recipe.networks["discriminator"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        engine.step()
    assert len(seen) == 3 and all((images == 0).flatten(1).any(1).all() for images in seen)


def test_the_probability_rises_when_the_discriminator_overfits():
    overrides = {"augment.adaptive": True, "augment.ramp_images": 2000, "optimizer.lr": 0.003, "model.width": 8}
    with tiny_engine(overrides) as engine:
        engine.state.optimizers["generator"].param_groups[0]["lr"] = 0.0
        for _ in range(60):
            engine.step()
        logged = engine.take_statistics()
        assert logged["discriminator.real_sign"] > 0.6 and engine.recipe.networks["augmenter"].probability > 0.15


def test_it_falls_when_real_and_fake_look_alike_however_high_the_experts_score():
    with tiny_engine({"augment.adaptive": True, "augment.probability": 0.5, "augment.ramp_images": 2000}) as engine:
        gan, head = engine.recipe.phases[0].loss.__self__, engine.recipe.networks["head"]
        head.bias.data.fill_(2.3)
        for _ in range(20):
            gan.adapt_augmentation(gan.judge, *([x] for x in torch.randn(2, 8, head.in_features)))
        assert gan.augmenter.probability.item() == pytest.approx(0.5 - 20 * 8 / 2000)


def test_each_side_of_a_wide_image_has_its_own_reach():
    image = torch.rand(1, 4, 8, 16) + 1
    images, padded = image.expand(300, -1, -1, -1), torch.nn.functional.pad(image, (2, 2, 1, 1))
    shifted = torch.cat([padded[..., y : y + 8, x : x + 16] for y in range(3) for x in range(5)])
    assert torch.equal(only("translation")(images).unique(dim=0), shifted.unique(dim=0))
    assert torch.equal(only("flip")(images).unique(dim=0), torch.cat([image, image.flip(3)]).unique(dim=0))
    cut = only("cutout")(images)[:, 0] == 0
    assert (cut.sum(1).max(), cut.sum(2).max()) == (4, 8)


def test_colour_changes_neither_touch_alpha_nor_depend_on_it():
    def coloured(images):
        torch.manual_seed(0)
        return only("colour")(images)

    images = torch.randn(5, 4, 8, 8)
    assert torch.equal(coloured(images)[:, 3], images[:, 3])
    torch.testing.assert_close(coloured(images)[:, :3], coloured(images[:, :3]))
