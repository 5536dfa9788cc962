"""The loss in plain PyTorch, on `[rows, M]` logits: the CPU path, and what the kernels are tested against.

Equation numbers are those of the MCL-GAN paper.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, relu

from fastmcl.loss.config import DISCRIMINATOR_TERMS, Kind, LossConfig, unknown_kind

Terms = dict[str, Tensor]


def real_loss(s: Tensor, kind: Kind) -> Tensor:
    """The discriminator's loss of each logit of a real sample."""
    if kind == "bce":
        return -logsigmoid(s)
    if kind == "lsgan":
        return (s - 1).square()
    if kind == "hinge":
        return relu(1 - s)
    raise unknown_kind(kind)


def fake_loss(s: Tensor, kind: Kind) -> Tensor:
    """The discriminator's loss of each logit of a generated sample."""
    return s.square() if kind == "lsgan" else real_loss(-s, kind)


def fooling_loss(s: Tensor, kind: Kind) -> Tensor:
    """The generator's non-saturating loss of each logit of a generated sample."""
    return -s if kind == "hinge" else real_loss(s, kind)


def soft_loss(s: Tensor, kind: Kind) -> Tensor:
    """A non-expert's loss of each logit against the soft label ½."""
    if kind == "lsgan":
        return (s - 0.5).square()
    if kind not in ("bce", "hinge"):
        raise unknown_kind(kind)
    if s.requires_grad:
        return -(logsigmoid(s) + logsigmoid(-s)) / 2
    size = s.abs()  # A CPU's logsigmoid would be most of the time of a term that is only reported.
    return size / 2 - size.sigmoid().log()


def top_heads(s: Tensor, experts: int) -> Tensor:
    """Each row's experts, best first, along dimension 1. A tie goes to the lower index, which topk does not promise."""
    if experts == 1:
        return s.argmax(dim=1, keepdim=True)
    return s.detach().sort(dim=1, descending=True, stable=True).indices[:, :experts]


def expert_mask(s: Tensor, experts: int) -> Tensor:
    """The paper's v: 1 at each row's experts and 0 elsewhere."""
    return torch.zeros_like(s).scatter(1, top_heads(s, experts), 1.0)


def label_mask(s: Tensor, labels: Tensor) -> Tensor:
    """The paper's v when each sample's label names the expert of all its rows."""
    mask = (labels[:, None] == torch.arange(s.shape[1], device=s.device)).to(s.dtype)
    return mask.repeat_interleave(s.shape[0] // labels.shape[0], dim=0)


def _nan_if_out_of_range(labels: Tensor, heads: int) -> Tensor:
    """NaN or 0. Raising would have to wait for the device."""
    return torch.where(((labels < 0) | (labels >= heads)).any(), math.nan, 0.0)


def log_mean_softmax(s: Tensor, tau: float) -> Tensor:
    """The log of each head's share, log q. In log space a starved head keeps the gradient that revives it."""
    shifted = (s - s.detach().amax(dim=1, keepdim=True)) / tau
    return shifted.log_softmax(dim=1).logsumexp(dim=0) - math.log(s.shape[0])


def balance(log_target: Tensor | None, log_share: Tensor) -> Tensor:
    """KL(target ‖ share), equations 8 and 9. No target means the uniform one."""
    if log_target is None:
        return -log_share.mean() - math.log(log_share.shape[0])
    log_target = log_target.to(log_share.dtype)
    target = log_target.exp()
    return (target * torch.where(target == 0, 0.0, log_target - log_share)).sum()


def load(counts: Tensor, log_share: Tensor) -> Tensor:
    """The Switch Transformer's load loss, M Σ f·q − 1, where f is each head's fraction of the expert choices."""
    heads = log_share.shape[0]
    if heads == 1:
        return log_share.new_zeros(())
    fractions = counts.to(log_share.dtype) / counts.sum()
    return heads * (fractions * log_share.exp()).sum() - 1


def _reduce(values: Tensor, divisor: int, config: LossConfig) -> Tensor:
    """`divisor` is that of "mean"."""
    if config.reduction == "sum":
        return values.sum()
    return values.sum() / (divisor if config.reduction == "mean" else values.shape[0])


def _weighted_by(weight: float, s: Tensor) -> Tensor:
    """The logits for a term with this weight. With none it is only reported, so autograd need keep nothing for it."""
    return s if weight else s.detach()


def discriminator_terms(
    real: Tensor | None, fake: Tensor | None, config: LossConfig, labels: Tensor | None, fake_labels: Tensor | None
) -> tuple[Terms, Tensor, Tensor]:
    """The unweighted terms, log q and the counts. The terms of an absent half are zero."""
    present = real if real is not None else fake
    assert present is not None
    heads = present.shape[1]
    terms = dict.fromkeys(DISCRIMINATOR_TERMS, present.new_zeros(()))
    if fake is not None:
        rejections = fake_loss(fake, config.kind)
        terms["fake"] = _reduce(rejections, fake.numel(), config)  # equation 4
        if fake_labels is not None:
            own = _reduce(label_mask(fake, fake_labels) * rejections, fake.shape[0], config)
            terms["fake"] = torch.lerp(terms["fake"], own, config.own) + _nan_if_out_of_range(fake_labels, heads)
        terms["lcnn_fake"] = _reduce(_weighted_by(config.lcnn_fake, fake).square(), fake.numel(), config)
    if real is None:
        return terms, present.new_full((heads,), -math.log(heads)), present.new_zeros(heads, dtype=torch.int64)

    rows = real.shape[0]
    v = expert_mask(real, config.experts) if labels is None else label_mask(real, labels)
    log_q = log_mean_softmax(_weighted_by(config.beta_d or (labels is None and config.beta_load), real), config.tau)
    terms["expert"] = _reduce(v * real_loss(real, config.kind), rows * config.experts, config)  # equation 3
    # Equation 6.
    terms["non_expert"] = _reduce((1 - v) * soft_loss(_weighted_by(config.alpha, real), config.kind), rows, config)
    terms["balance"] = balance(None, log_q)
    terms["sparsity"] = _reduce(_weighted_by(config.gamma, real).sigmoid(), rows, config)
    terms["lcnn_real"] = _reduce(_weighted_by(config.lcnn_real, real).square(), real.numel(), config)
    counts = v.sum(dim=0, dtype=torch.int64)
    if labels is None:
        terms["load"] = load(counts, log_q)
    else:
        terms["expert"] = terms["expert"] + _nan_if_out_of_range(labels, heads)
    return terms, log_q, counts


def generator_terms(
    fake: Tensor, config: LossConfig, log_q: Tensor | None, labels: Tensor | None
) -> tuple[Terms, Tensor, Tensor]:
    """The unweighted terms, log o and the counts."""
    rows = fake.shape[0]
    v = expert_mask(fake, config.experts) if labels is None else label_mask(fake, labels)
    log_o = log_mean_softmax(_weighted_by(config.beta_g, fake), config.tau)
    soft = soft_loss(_weighted_by(config.alpha, fake), config.kind)
    terms = {
        "expert": _reduce(v * fooling_loss(fake, config.kind), rows * config.experts, config),  # equation 5
        "non_expert": _reduce((1 - v) * soft, rows, config),  # equation 7
        "balance": balance(log_q, log_o),
    }
    if labels is not None:
        terms["expert"] = terms["expert"] + _nan_if_out_of_range(labels, fake.shape[1])
    return terms, log_o, v.sum(dim=0, dtype=torch.int64)


def total(
    terms: Terms, config: LossConfig, beta: float | Tensor, beta_load: float, lcnn_scale: float | Tensor
) -> Tensor:
    """Equation 10, and for the discriminator the L1, LCNN and load terms."""
    weights = {"non_expert": config.alpha, "fake": 1.0, "sparsity": config.gamma}
    weights |= {"lcnn_real": config.lcnn_real, "lcnn_fake": config.lcnn_fake, "load": beta_load}
    loss = terms["expert"] + beta * terms["balance"]
    for name, weight in weights.items():
        if weight and name in terms:  # A term with no weight is only reported, and costs no backward pass.
            loss = loss + terms[name] * (weight * lcnn_scale if name.startswith("lcnn") else weight)
    return loss
