"""Random training data of a config's shape. Zeros would let a card draw less power and run faster."""

import numpy as np

from fastmcl.config import Config
from fastmcl.data.load import Samples

COUNT = 256
EMBEDDING = 384


def random_samples(config: Config) -> Samples:
    rng, data = np.random.default_rng(0), config.data

    def images() -> np.ndarray:
        return rng.integers(256, size=(COUNT, data.size, data.size, data.channels), dtype=np.uint8)

    array = rng.standard_normal((COUNT, 2), np.float32) if config.model.kind == "mlp" else images()
    samples = Samples(array, lambda: np.arange(COUNT) % (config.model.heads if config.train.assign_by_label else 10))
    if config.recipe == "translation":
        samples.conditions = images()
    elif config.recipe == "text":
        samples.conditions = rng.standard_normal((COUNT, EMBEDDING), np.float32)
        samples.caption_spans = np.stack([np.arange(COUNT), np.ones(COUNT, np.int64)], axis=1)
    return samples
