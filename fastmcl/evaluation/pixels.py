"""Stored images as the scores see them, whatever their size and channels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

PIXEL_SIDE = 32
BACKGROUND = "white"
"""Behind transparent images. A dataset that is read without its alpha is laid on the same."""


def on_background(images: np.ndarray) -> np.ndarray:
    """RGBA as RGB, since a generator may put any colour under a clear pixel. Other images as they are."""
    if images.shape[3] != 4:
        return images
    ink = (255 - images[..., :3]).astype(np.uint16) * images[..., 3:]
    return (255 - (ink + 127) // 255).astype(np.uint8)


def colour_images(images: np.ndarray, device: torch.device | None) -> Tensor:
    """uint8 NCHW with three channels."""
    return torch.tensor(on_background(images), device=device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)


def shrunk(images: np.ndarray, side: int) -> Tensor:
    """NCHW in [0, 1], averaged down so that neither side is past `side`. Alpha stays, beside the colours it shows."""
    shown = np.concatenate([on_background(images), images[..., 3:]], axis=3) if images.shape[3] == 4 else images
    height, width = images.shape[1:3]
    scale = min(1, side / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    levels = torch.tensor(shown).permute(0, 3, 1, 2) / 255
    return levels if scale == 1 else adaptive_avg_pool2d(levels, size)


def pixel_rows(samples: np.ndarray) -> np.ndarray:
    """Points as they are, and images shrunk and flattened."""
    return samples if samples.ndim == 2 else shrunk(samples, PIXEL_SIDE).flatten(1).numpy()
