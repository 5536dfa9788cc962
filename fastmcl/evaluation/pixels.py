"""Stored pictures as the scores see them, whatever their size and channels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

PIXEL_SIDE = 32
BACKGROUND = "white"
"""Behind transparent pictures. A set that is read without its alpha is laid on the same."""


def on_background(pictures: np.ndarray) -> np.ndarray:
    """RGBA as RGB, since a generator may put any colour under a clear pixel. Other pictures as they are."""
    if pictures.shape[3] != 4:
        return pictures
    ink = (255 - pictures[..., :3]).astype(np.uint16) * pictures[..., 3:]
    return (255 - (ink + 127) // 255).astype(np.uint8)


def colour_images(pictures: np.ndarray, device: torch.device | None) -> Tensor:
    """uint8 NCHW with three channels."""
    return torch.tensor(on_background(pictures), device=device).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)


def shrunk(pictures: np.ndarray, side: int) -> Tensor:
    """NCHW in [0, 1], averaged down so that neither side is past `side`. Alpha stays, beside the colours it shows."""
    shown = np.concatenate([on_background(pictures), pictures[..., 3:]], axis=3) if pictures.shape[3] == 4 else pictures
    height, width = pictures.shape[1:3]
    scale = min(1, side / max(height, width))
    size = max(1, round(height * scale)), max(1, round(width * scale))
    images = torch.tensor(shown).permute(0, 3, 1, 2) / 255
    return images if scale == 1 else adaptive_avg_pool2d(images, size)


def pixel_rows(samples: np.ndarray) -> np.ndarray:
    """Points as they are, and pictures shrunk and flattened."""
    return samples if samples.ndim == 2 else shrunk(samples, PIXEL_SIDE).flatten(1).numpy()
