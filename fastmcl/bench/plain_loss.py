"""The baselines' loss: what a skilled user would write, with no term that has no weight and nothing for a log."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastmcl.loss.config import LossConfig
from fastmcl.loss.functional import LossOutput
from fastmcl.loss.modules import MCLHead
from fastmcl.loss.reference import fake_loss, fooling_loss, real_loss, soft_loss

NO_COUNTS = torch.empty(0)


def plain_logits(features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the features' type, then fp32."""
    rows = features.movedim(1, -1).flatten(0, -2)
    return linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype)).float()


def _rows(values: Tensor, config: LossConfig) -> int:
    return 1 if config.reduction == "sum" else len(values)


def _reduced(values: Tensor, config: LossConfig) -> Tensor:
    return values.mean() if config.reduction == "mean" else values.sum() / _rows(values, config)


def _by_row(labels: Tensor, s: Tensor) -> Tensor:
    return labels.repeat_interleave(len(s) // len(labels))[:, None]


def _expert_terms(
    s: Tensor, expert_loss: Any, config: LossConfig, labels: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The experts' term, its sum with the weighted non-experts', and each row's experts if there are several heads."""
    if s.shape[1] == 1:
        expert = _reduced(expert_loss(s, config.kind), config)
        return expert, expert, None
    if labels is None:
        best, chosen = s.max(1, keepdim=True) if config.experts == 1 else s.topk(config.experts, 1)
    else:
        chosen = _by_row(labels, s)
        best = s.gather(1, chosen)
    expert = _reduced(expert_loss(best, config.kind), config)
    if not config.alpha:
        return expert, expert, chosen
    others = soft_loss(s, config.kind).scatter(1, chosen, 0.0).sum()
    return expert, expert + others * (config.alpha / _rows(s, config)), chosen


def _log_share(s: Tensor, tau: float) -> Tensor:
    return (s if tau == 1 else s / tau).log_softmax(1).logsumexp(0) - math.log(len(s))


def plain_discriminator_loss(
    real: Tensor,
    fake: Tensor,
    config: LossConfig,
    balance_scale: float | Tensor = 1.0,
    lcnn_scale: float | Tensor = 1.0,
    labels: Tensor | None = None,
    fake_labels: Tensor | None = None,
) -> tuple[Tensor, dict[str, Tensor], Tensor | None]:
    """From logits to the loss, its two main terms, and log q. With one head it is the ordinary GAN loss."""
    heads, log_q = real.shape[1], None
    expert, loss, chosen = _expert_terms(real, real_loss, config, labels)
    each = fake_loss(fake, config.kind)
    rejected = _reduced(each, config)
    if fake_labels is not None and heads > 1:
        rejected = (
            config.own * _reduced(each.gather(1, _by_row(fake_labels, fake)), config) + (1 - config.own) * rejected
        )
    loss = loss + rejected
    if chosen is not None and (labels is None or config.beta_d or config.beta_g):
        log_q = _log_share(real, config.tau)
        loss = loss - (log_q.mean() + math.log(heads)) * (config.beta_d * balance_scale)
        if config.beta_load and labels is None:
            fractions = torch.zeros_like(real).scatter_(1, chosen, 1.0).sum(0) / chosen.numel()
            loss = loss + (heads * (fractions * log_q.exp()).sum() - 1) * config.beta_load
    if config.gamma:
        loss = loss + real.sigmoid().sum() * (config.gamma / _rows(real, config))
    for logits, weight in ((real, config.lcnn_real), (fake, config.lcnn_fake)):
        if weight:
            loss = loss + _reduced(logits.square(), config) * (weight * lcnn_scale)
    return loss, {"expert": expert, "fake": rejected}, log_q


class PlainHead(MCLHead):
    def _loss(
        self, loss: str, inputs: tuple[Any, ...], weight: Tensor | None, bias: Tensor | None, options: dict[str, Any]
    ) -> LossOutput:
        assert weight is not None
        config, logits = self.config, [plain_logits(features, weight, bias) for features in inputs]
        if loss == "discriminator":
            total, terms, log_q = plain_discriminator_loss(logits[0], logits[1], config, **options)
            if log_q is not None:
                self.log_share.copy_(log_q.detach())
            return LossOutput(total, terms, self.log_share, NO_COUNTS)
        expert, total, _ = _expert_terms(logits[0], fooling_loss, config, options.get("labels"))
        if self.heads > 1 and config.beta_g:
            divergence = self.log_share.exp() * (self.log_share - _log_share(logits[0], config.tau))
            total = total + divergence.sum() * (config.beta_g * options["balance_scale"])
        return LossOutput(total, {"expert": expert}, self.log_share, NO_COUNTS)
