"""The regularisers that recipes share."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastmcl.errors import UserError

PATH_MEAN_WEIGHT = 0.01


def over_ranks(value: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The ranks' mean, with this rank's gradient: DDP's average then gives the whole batch's."""
    if group is None:
        return value
    # dist.all_reduce writes in place and returns a handle, which a traced graph cannot hold.
    from torch.distributed import _functional_collectives as collectives

    total = collectives.wait_tensor(collectives.all_reduce(value.detach(), "sum", group))
    return total / dist.get_world_size(group) + (value - value.detach())


def r1_penalty(scores_of: Callable[[Tensor], list[Tensor]], real: Tensor) -> Tensor:
    """The mean squared input gradient of a sample's score, summed over the discriminator's outputs."""
    real = real.detach().requires_grad_()
    penalty = real.new_zeros(())
    for scores in scores_of(real):
        total = scores.reshape(len(real), -1).mean(1).sum()
        (gradient,) = torch.autograd.grad(total, real, create_graph=True)
        # The zero gives every parameter a gradient, the heads' bias too, which DDP waits for.
        penalty = penalty + gradient.square().sum() / len(real) + 0 * total
    return penalty


def path_lengths(generator: Any, noise: Tensor, *classes: Tensor) -> Tensor:
    """How far each image moves, along a random direction, for a unit step of its styles."""
    styles = generator.styles(noise, *classes)
    images = generator.synthesise(styles)
    projection = (images * torch.randn_like(images)).sum() / math.sqrt(images.shape[2] * images.shape[3])
    (gradient,) = torch.autograd.grad(projection, styles, create_graph=True)
    return gradient.square().sum(2).mean(1).sqrt() + 0 * projection  # The zero is for DDP, as in R1.


class PathLength(nn.Module):
    """Penalises each length's distance from their running mean, which is a constant and equal on every rank."""

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, lengths: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        self.mean.lerp_(over_ranks(lengths.detach().mean(), group), PATH_MEAN_WEIGHT)
        return (lengths - self.mean).square().mean()


def check_pairs(mode_seeking: float, fakes: int) -> None:
    if mode_seeking and fakes % 2:
        raise UserError(
            f"penalty.mode_seeking compares pairs, so train.latent_batch for one pass must be even; got {fakes}"
        )


def paired(conditions: Tensor) -> Tensor:
    """The first half twice, so that samples half a batch apart differ in their noise alone."""
    half = conditions[: len(conditions) // 2]
    return torch.cat([half, half])


def mode_seeking_penalty(images: Tensor, noise: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """MSGAN's term (Mao et al., 2019), on a batch whose two halves have the same conditions."""
    image_gap, noise_gap = (torch.sub(*x.float().chunk(2)).abs().mean() for x in (images, noise))
    image_gap, noise_gap = over_ranks(torch.stack([image_gap, noise_gap]), group)
    return 1 / (image_gap / noise_gap + 1e-5)


def kl_from_standard_normal(mean: Tensor, log_variance: Tensor) -> Tensor:
    """`[N, D]`: each dimension's."""
    return (mean.square() + log_variance.exp() - 1 - log_variance) / 2
