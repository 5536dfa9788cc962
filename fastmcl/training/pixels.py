"""Between stored samples (uint8 NHWC, or points) and the networks' (NCHW in [-1, 1], or points)."""

import torch
from torch import Tensor


def to_network(stored: Tensor, channels_last: bool = True) -> Tensor:
    if stored.ndim != 4:
        return stored
    images = stored.permute(0, 3, 1, 2)
    return (images if channels_last else images.contiguous()) / 127.5 - 1


def to_stored(samples: Tensor) -> Tensor:
    if samples.ndim == 2:
        return samples.float()
    return ((samples.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).contiguous()
