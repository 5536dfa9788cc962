"""Eight Gaussians on a circle: the MCL-GAN paper's test of mode coverage."""

import numpy as np

SIGMA = 0.05
_ANGLES = np.arange(8) * np.pi / 4
CENTRES = np.sqrt(2) * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)


def ring_points(per_mode: int = 2**14) -> np.ndarray:
    centres = np.tile(CENTRES, (per_mode, 1))
    return (centres + SIGMA * np.random.default_rng(0).standard_normal(centres.shape)).astype(np.float32)
