"""StyleGAN's minibatch standard deviation, which lets a discriminator see mode collapse."""

import torch
from torch import Tensor, nn

GROUP_SIZE = 4


def minibatch_stddev(x: Tensor, group_size: int = GROUP_SIZE) -> Tensor:
    """`[N]`: the standard deviation within each sample's small group, averaged over everything else."""
    group = max(size for size in range(1, min(group_size, x.shape[0]) + 1) if x.shape[0] % size == 0)
    wide = x.unflatten(0, (group, -1)).to(torch.promote_types(x.dtype, torch.float32))
    return ((wide - wide.mean(0)).square().mean(0) + 1e-8).sqrt().mean((1, 2, 3)).repeat(group)


class MinibatchStdDev(nn.Module):
    """Appends it as one more channel."""

    fixed: Tensor | None = None
    """A value to use in its place, so that a sample's output does not depend on its batch."""

    def __init__(self, group_size: int = GROUP_SIZE) -> None:
        super().__init__()
        self.group_size = group_size

    def forward(self, x: Tensor, first_samples: int | None = None) -> Tensor:
        """With `first_samples`, no group holds both one of that many samples and one of the rest."""
        if self.fixed is not None:
            stddev = self.fixed.expand(x.shape[0])
        elif first_samples is None:
            stddev = minibatch_stddev(x, self.group_size)
        else:
            stddev = torch.cat([minibatch_stddev(part, self.group_size) for part in x.tensor_split([first_samples])])
        return torch.cat([x, stddev.to(x.dtype)[:, None, None, None].expand(-1, 1, *x.shape[2:])], 1)
