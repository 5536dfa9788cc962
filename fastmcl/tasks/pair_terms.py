"""The terms that compare each fake with the real image that it stands for. They are registered as a user's are."""

import torch
from torch import Tensor

from fastmcl.errors import UserError
from fastmcl.tasks.critic import Maps
from fastmcl.tasks.own_terms import TermInputs, register_term

PAIR_TERMS = ("l1", "feature_matching", "perceptual")


def _mean_distance(fake: Maps, real: Maps) -> Tensor:
    return torch.stack([(x.float() - y.detach()).abs().mean() for x, y in zip(fake, real, strict=True)]).mean()


@register_term("l1")
def l1(batch: TermInputs) -> Tensor:
    return _mean_distance([batch.fake], [batch.real])


@register_term("feature_matching")
def feature_matching(batch: TermInputs) -> Tensor:
    return _mean_distance(batch.fake_features, batch.real_features)


@register_term("perceptual")
def perceptual(batch: TermInputs) -> Tensor:
    if not batch.fake_backbone:
        raise UserError("the term perceptual needs a critic.backbone")
    return _mean_distance(batch.fake_backbone, batch.real_backbone)
