"""Random crops and flips of stored images."""

import torch
from torch import Tensor


class RandomCrops:
    """Each image's window and flip are drawn on the device, so that a CUDA graph replays them anew."""

    def __init__(self, side: int, crop: int, flip: bool, device: torch.device) -> None:
        self._rows = torch.arange(side, device=device).unfold(0, crop, 1).contiguous()
        """For each position of the window, its pixels' indices."""
        self._columns = torch.cat([self._rows, self._rows.flip(1)]) if flip else self._rows

    def __call__(self, stored: Tensor) -> Tensor:
        """From NHWC squares to NHWC squares."""
        (count, _, side, channels), device = stored.shape, stored.device
        rows, columns = (
            windows.index_select(0, torch.randint(len(windows), (count,), device=device))
            for windows in (self._rows, self._columns)
        )
        strips = stored.gather(1, rows[:, :, None, None].expand(-1, -1, side, channels))
        return strips.gather(2, columns[:, None, :, None].expand(-1, strips.shape[1], -1, channels))
