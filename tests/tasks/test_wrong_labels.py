import pytest
import torch

from .statement import assert_task_follows, pixels
from .test_mcl import BY_LABEL, CONDITIONAL, Mcl


class WithTwoWrongLabels(Mcl):
    """The first two real images are shown with the classes of the last two, and count as fakes."""

    def discriminator(self, noise, stored, labels):
        classes, shown = self.fake_classes(noise, labels), labels.clone()
        shown[:2] = labels[-2:]
        real = self.features(pixels(stored), shown)
        fake = self.features(self.networks["generator"](noise, classes), classes)
        return self.judging_loss(
            self.networks["head"], real[2:], torch.cat([real[:2], fake]), self.assigned(labels[2:])
        )


@pytest.mark.parametrize("more", [{}, BY_LABEL, {"engine.joint_batch": True}])
def test_losses_and_gradients(more):
    assert_task_follows(WithTwoWrongLabels, "paper-mnist", CONDITIONAL | {"train.wrong_labels": 0.2} | more)


@pytest.mark.parametrize("more", [{}, BY_LABEL])
def test_it_changes_nothing_without_classes(more):
    assert_task_follows(Mcl, "paper-mnist", {"train.wrong_labels": 0.2} | more)
