"""The two public loss functions."""

from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from fastmcl.loss import reference
from fastmcl.loss.across_ranks import global_log_share, global_log_share_and_counts
from fastmcl.loss.backend import uses_triton
from fastmcl.loss.checks import check_inputs, check_labels, check_per_head, checked_scale
from fastmcl.loss.config import Backend, LossConfig
from fastmcl.loss.fused import fused_loss
from fastmcl.loss.logits import row_logits

DEFAULT_CONFIG = LossConfig()


class LossOutput(NamedTuple):
    """A loss to backpropagate, and its statistics for a log."""

    loss: Tensor
    """The weighted sum of the terms, and the only output with a gradient."""
    terms: dict[str, Tensor]
    """Each term by name, unweighted."""
    log_share: Tensor
    """`[M]`: the log of each head's mean softmax share of the real rows, or for the generator of the fake rows."""
    counts: Tensor
    """`[M]`, int64: the rows for which each head was an expert."""


def discriminator_loss(
    real: Tensor | None,
    fake: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    config: LossConfig = DEFAULT_CONFIG,
    *,
    balance_scale: float | Tensor = 1.0,
    lcnn_scale: float | Tensor = 1.0,
    labels: Tensor | None = None,
    fake_labels: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    backend: Backend = "auto",
) -> LossOutput:
    """The discriminator's loss, from the features that enter its last layer.

    Args:
        real, fake: `[N, F]` features, or `[N, F, *spatial]` for a patch discriminator. Either may be None; the two
            halves add up to the joint loss.
        weight, bias: the heads, `[M, F]` and `[M]`. With `weight=None` the inputs are the logits.
        balance_scale, lcnn_scale: multiply `beta_d` and the two LCNN weights, for schedules.
        labels: int64 `[N]`, each real sample's expert. A value outside `[0, M)` gives a NaN loss.
        fake_labels: the same for each fake, whose expert takes the share `config.own` of its weight.
        group: take the shares and the load term over the rows of all these ranks, whose gradients the caller averages.
        backend: "auto" is Triton on a card of sm_80 or later, given a C compiler, and PyTorch elsewhere.
    """
    features, _ = check_inputs({"real": real, "fake": fake}, weight, bias, config)
    check_labels("labels", labels, "real", real, config)
    check_labels("fake_labels", fake_labels, "fake", fake, config)
    return _loss(
        real, fake, weight, bias, config,
        generator=False,
        labels=labels,
        fake_labels=fake_labels,
        target=None,
        balance_scale=checked_scale("balance_scale", balance_scale, features),
        lcnn_scale=checked_scale("lcnn_scale", lcnn_scale, features),
        group=group,
        triton=uses_triton(backend, features.device),
    )  # fmt: skip


def generator_loss(
    fake: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    config: LossConfig = DEFAULT_CONFIG,
    *,
    log_share: Tensor | None = None,
    balance_scale: float | Tensor = 1.0,
    labels: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    backend: Backend = "auto",
) -> LossOutput:
    """The generator's loss. The arguments are those of `discriminator_loss`.

    `log_share` is the constant log q that the last discriminator step returned; None means uniform. `labels` gives
    each fake's expert, in place of its highest logit.
    """
    _, heads = check_inputs({"fake": fake}, weight, bias, config)
    check_per_head("log_share", log_share, heads, fake)
    check_labels("labels", labels, "fake", fake, config)
    return _loss(
        fake, None, weight, bias, config,
        generator=True,
        labels=labels,
        fake_labels=None,
        target=None if log_share is None else log_share.detach(),
        balance_scale=checked_scale("balance_scale", balance_scale, fake),
        lcnn_scale=1.0,
        group=group,
        triton=uses_triton(backend, fake.device),
    )  # fmt: skip


def _loss(
    ranked: Tensor | None,
    plain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    config: LossConfig,
    *,
    generator: bool,
    labels: Tensor | None,
    fake_labels: Tensor | None,
    target: Tensor | None,
    balance_scale: float | Tensor,
    lcnn_scale: float | Tensor,
    group: dist.ProcessGroup | None,
    triton: bool,
) -> LossOutput:
    """Either side's loss on checked inputs. `ranked` rows have experts; `plain` rows are the discriminator's fakes."""
    beta = config.beta_g if generator else config.beta_d
    # With a group, the balance and load terms are added after the exchange.
    local_beta, local_beta_load = (beta, config.beta_load) if group is None else (0.0, 0.0)
    if triton:
        loss, terms, log_share, counts = fused_loss(
            ranked, plain, weight, bias, config,
            generator=generator, labels=labels, fake_labels=fake_labels, target=target,
            beta=local_beta, beta_load=local_beta_load, balance_scale=balance_scale, lcnn_scale=lcnn_scale,
        )  # fmt: skip
    else:
        terms, log_share, counts = _reference_terms(
            ranked, plain, weight, bias, config, generator, labels, fake_labels, target
        )
        loss = reference.total(terms, config, local_beta * balance_scale, local_beta_load, lcnn_scale).to(
            log_share.dtype
        )
        terms = {name: term.detach() for name, term in terms.items()}

    if group is not None:
        if config.reduction == "sum":
            loss = loss * dist.get_world_size(group)
        if ranked is not None:
            if generator:
                log_share = global_log_share(log_share, group)
            else:
                log_share, all_counts = global_log_share_and_counts(log_share, counts, group)
                if labels is None:
                    load = reference.load(all_counts, log_share)
                    terms["load"] = load.detach()
                    if config.beta_load:
                        loss = loss + load * config.beta_load
            balance = reference.balance(target, log_share)
            loss = loss + (balance * beta * balance_scale).to(loss.dtype)
            terms["balance"] = balance.detach()
    return LossOutput(loss, terms, log_share.detach(), counts)


def _reference_terms(
    ranked: Tensor | None,
    plain: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    config: LossConfig,
    generator: bool,
    labels: Tensor | None,
    fake_labels: Tensor | None,
    target: Tensor | None,
) -> tuple[reference.Terms, Tensor, Tensor]:
    ranked_logits, plain_logits = (None if x is None else row_logits(x, weight, bias) for x in (ranked, plain))
    if ranked_logits is not None and generator:
        return reference.generator_terms(ranked_logits, config, target, labels)
    return reference.discriminator_terms(ranked_logits, plain_logits, config, labels, fake_labels)
