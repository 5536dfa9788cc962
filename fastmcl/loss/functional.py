"""The two public loss functions, and the loss of several feature maps of which they are the simplest case."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from fastmcl.loss import reference
from fastmcl.loss.across_ranks import global_log_share, global_log_share_and_counts
from fastmcl.loss.backend import uses_triton
from fastmcl.loss.checks import check_maps, checked_scale
from fastmcl.loss.config import Backend, LossConfig
from fastmcl.loss.fused import fused_loss
from fastmcl.loss.logits import row_logits
from fastmcl.loss.maps import FeatureMap, SharedInputs, SummedLoss, summed
from fastmcl.loss.maps import LossOutput as LossOutput

DEFAULT_CONFIG = LossConfig()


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
    shared = SharedInputs(False, labels, fake_labels, balance_scale, lcnn_scale)
    return summed_loss([FeatureMap(real, fake, weight, bias)], config, shared, group, backend).maps[0]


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
    shared = SharedInputs(True, labels, None, balance_scale, 1.0)
    return summed_loss([FeatureMap(fake, None, weight, bias, log_share)], config, shared, group, backend).maps[0]


def summed_loss(
    maps: Sequence[FeatureMap],
    config: LossConfig,
    shared: SharedInputs,
    group: dist.ProcessGroup | None,
    backend: Backend,
) -> SummedLoss:
    """Either side's loss on each feature map, and their sum. The kernels take all the maps at once."""
    features = check_maps(maps, config, shared)
    maps = [one if one.target is None else one.with_target(one.target.detach()) for one in maps]
    balance_scale = checked_scale("balance_scale", shared.balance_scale, features)
    lcnn_scale = 1.0 if shared.generator else checked_scale("lcnn_scale", shared.lcnn_scale, features)
    shared = SharedInputs(shared.generator, shared.labels, shared.fake_labels, balance_scale, lcnn_scale)

    beta = config.beta_g if shared.generator else config.beta_d
    # With a group, the balance and load terms are added after the exchange.
    local_betas = (beta, config.beta_load) if group is None else (0.0, 0.0)
    if uses_triton(backend, features.device):
        loss, outputs = fused_loss(maps, config, shared, *local_betas)
    else:
        loss, outputs = summed([_reference_loss(one, config, shared, *local_betas) for one in maps])
    if group is not None:
        pairs = zip(maps, outputs, strict=True)
        loss, outputs = summed([_across_ranks(one, output, config, shared, beta, group) for one, output in pairs])
    return SummedLoss(loss, [LossOutput(x.loss, x.terms, x.log_share.detach(), x.counts) for x in outputs])


def _reference_loss(
    one: FeatureMap, config: LossConfig, shared: SharedInputs, beta: float, beta_load: float
) -> LossOutput:
    """What `fused_loss` gives for one map, in PyTorch."""
    ranked, plain = (None if x is None else row_logits(x, one.weight, one.bias) for x in (one.ranked, one.plain))
    if ranked is not None and shared.generator:
        terms, log_share, counts = reference.generator_terms(ranked, config, one.target, shared.labels)
    else:
        terms, log_share, counts = reference.discriminator_terms(
            ranked, plain, config, shared.labels, shared.fake_labels
        )
    loss = reference.total(terms, config, beta * shared.balance_scale, beta_load, shared.lcnn_scale)
    return LossOutput(
        loss.to(log_share.dtype), {name: term.detach() for name, term in terms.items()}, log_share, counts
    )


def _across_ranks(
    one: FeatureMap, local: LossOutput, config: LossConfig, shared: SharedInputs, beta: float, group: dist.ProcessGroup
) -> LossOutput:
    """Add the balance and load terms of every rank's rows to a map's `local` loss."""
    loss, terms, log_share, counts = local
    if config.reduction == "sum":
        loss = loss * dist.get_world_size(group)
    if one.ranked is None:
        return LossOutput(loss, terms, log_share, counts)
    if shared.generator:
        log_share = global_log_share(log_share, group)
    else:
        log_share, all_counts = global_log_share_and_counts(log_share, counts, group)
        if shared.labels is None:
            load = reference.load(all_counts, log_share)
            terms["load"] = load.detach()
            if config.beta_load:
                loss = loss + load * config.beta_load
    balance = reference.balance(one.target, log_share)
    terms["balance"] = balance.detach()
    return LossOutput(loss + (balance * beta * shared.balance_scale).to(loss.dtype), terms, log_share, counts)
