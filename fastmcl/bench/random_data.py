"""Random training data of a config's shape. Zeros would let a card draw less power and run faster."""

import numpy as np

from fastmcl.config import Config
from fastmcl.data.load import Samples

COUNT = 256


def random_samples(config: Config) -> Samples:
    rng, data = np.random.default_rng(0), config.data
    if config.model.kind == "mlp":
        array = rng.standard_normal((COUNT, 2), np.float32)
    else:
        array = rng.integers(256, size=(COUNT, data.size, data.size, data.channels), dtype=np.uint8)
    return Samples(array, lambda: np.arange(COUNT) % config.model.heads)
