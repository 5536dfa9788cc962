"""Random crops and flips of stored images."""

from collections.abc import Sequence

import torch
from torch import Tensor


class RandomCrops:
    """Each image's window and flip are drawn on the device, so that a CUDA graph replays them anew."""

    def __init__(self, size: Sequence[int], crop: Sequence[int], flip: bool, device: torch.device) -> None:
        # For each position of the window, its pixels' indices.
        self._rows, columns = (
            torch.arange(side, device=device).unfold(0, kept, 1).contiguous()
            for side, kept in zip(size, crop, strict=True)
        )
        self._columns = torch.cat([columns, columns.flip(1)]) if flip else columns

    def __call__(self, stored: Tensor) -> Tensor:
        """From NHWC to NHWC."""
        (count, _, side, channels), device = stored.shape, stored.device
        rows, columns = (
            windows.index_select(0, torch.randint(len(windows), (count,), device=device))
            for windows in (self._rows, self._columns)
        )
        strips = stored.gather(1, rows[:, :, None, None].expand(-1, -1, side, channels))
        return strips.gather(2, columns[:, None, :, None].expand(-1, strips.shape[1], -1, channels))
