import pytest
import torch

from helpers.engines import tiny_engine

from .statement import AUGMENTED, Statement, assert_task_follows, mode_seeking, pixels


class Mcl(Statement):
    def trains(self):
        return {"discriminator": {"discriminator", "head"}, "r1": {"discriminator", "head"}, "generator": {"generator"}}

    def features(self, images, classes):
        return self.networks["discriminator"](self.seen(images), *self.given(classes))

    def given(self, classes):
        return [classes] if self.config.model.conditional else []

    def assigned(self, labels):
        return labels if self.config.train.assign_by_label else None

    def fake_classes(self, noise, labels):
        """The real batch's, over and over."""
        return None if labels is None else labels[torch.arange(len(noise)) % len(labels)]

    def discriminator(self, noise, stored, labels=None):
        classes = self.fake_classes(noise, labels)
        fakes = self.networks["generator"](noise, *self.given(classes))
        real, fake = self.features(pixels(stored), labels), self.features(fakes, classes)
        return self.judging_loss(self.networks["head"], real, fake, self.assigned(labels))

    def r1(self, stored, labels=None):
        real = pixels(stored).requires_grad_()
        return self.r1_term(self.networks["head"], self.features(real, labels), real, self.assigned(labels))

    def generator(self, noise, labels=None):
        classes, seeking, half = self.fake_classes(noise, labels), self.config.penalty.mode_seeking, len(noise) // 2
        if seeking:
            classes = classes[torch.arange(len(noise)) % half]
        fakes, lcnn = self.fakes_and_lcnn(noise, *self.given(classes))
        loss = self.fooling_loss(self.networks["head"], self.features(fakes, classes)) + lcnn
        return loss + seeking * mode_seeking(fakes[:half], fakes[half:], noise[:half], noise[half:])


CONDITIONAL = {"model.conditional": True}
BY_LABEL = {"train.assign_by_label": True, "model.heads": 5}
CASES = {
    "plain": {},
    "one head": {"model.heads": 1},
    "lsgan with two experts": {"loss.kind": "lsgan", "loss.experts": 2},
    "hinge on an MLP": {"loss.kind": "hinge", "model.kind": "image-mlp"},
    "augmented": AUGMENTED,
    "conditional": CONDITIONAL,
    "joint batch": CONDITIONAL | {"engine.joint_batch": True},
    "assigned by label": BY_LABEL,
    "conditional and assigned by label": CONDITIONAL | BY_LABEL,
    "mode seeking": CONDITIONAL | AUGMENTED | {"penalty.mode_seeking": 0.15},
    "generator LCNN": CONDITIONAL | {"penalty.generator_lcnn": 0.25},
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients(case):
    assert_task_follows(Mcl, "paper-mnist", CASES[case])


@pytest.mark.parametrize("step", [0, 20, 90])
def test_the_schedules_start_at_one_and_stop_at_their_final_values(step):
    assert_task_follows(Mcl, "paper-mnist", {"penalty.generator_lcnn": 0.25}, step)


def test_each_phase_draws_the_real_images_own_labels():
    with tiny_engine(CONDITIONAL, prepare=False) as engine:
        engine.recipe.batches.stage(3)
        (noise, stored, labels), (fresh, classes) = (phase.draw(torch.tensor(3)) for phase in engine.recipe.phases)
    bright_corners = torch.nn.functional.avg_pool2d(pixels(stored), 8).flatten(1).argmax(1)
    assert labels.tolist() == classes.tolist() == bright_corners.tolist()
    assert noise.shape == fresh.shape == (12, 8) and not torch.equal(noise, fresh)
