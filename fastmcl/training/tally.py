"""Statistics that add up on the device until they are printed."""

import torch
import torch.distributed as dist
from torch import Tensor

from fastmcl.training.recipe import Statistics


class Tally:
    """One phase's running sums. The loss comes first."""

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        self.sums = torch.empty(0)

    def add(self, loss: Tensor, statistics: Statistics) -> None:
        values = {"loss": loss, **statistics}
        flat = torch.cat([value.detach().float().flatten() for value in values.values()])
        if not self._shapes:
            self._shapes = {name: value.shape for name, value in values.items()}
            self.sums = torch.zeros_like(flat)
        self.sums += flat

    def take_means(self, passes: int, group: dist.ProcessGroup | None) -> dict[str, float | list[float]]:
        """The means over the passes and the ranks. Waits for the device."""
        means = self.sums / passes
        self.sums.zero_()
        if group is not None:
            dist.all_reduce(means, group=group)
            means /= dist.get_world_size(group)
        parts = means.cpu().split([shape.numel() for shape in self._shapes.values()])
        shaped = (
            part / part.sum() if shape else part[0] for shape, part in zip(self._shapes.values(), parts, strict=True)
        )
        return {name: value.tolist() for name, value in zip(self._shapes, shaped, strict=True)}
