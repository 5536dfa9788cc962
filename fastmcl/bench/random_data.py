"""Random training data of a config's shape. Zeros would let a card draw less power and run faster."""

import numpy as np

from fastmcl.config import Config
from fastmcl.config.data import height_and_width
from fastmcl.data.load import Samples
from fastmcl.tasks.task import task_for

COUNT = 256
CLASSES = 10
EMBEDDING = 384


class RandomReader:
    def __init__(self, config: Config) -> None:
        self._data, self._rng = config.data, np.random.default_rng(0)
        self._labels = np.arange(COUNT) % (config.model.heads if config.train.assign_by_label else CLASSES)

    def points(self, labels_for: str) -> Samples:
        return Samples(self._rng.standard_normal((COUNT, 2), np.float32), lambda: self._labels)

    def images(self, labels_for: str) -> Samples:
        shape = COUNT, *height_and_width(self._data.size), self._data.channels
        return Samples(self._rng.integers(256, size=shape, dtype=np.uint8), lambda: self._labels)

    def captioned_images(self) -> Samples:
        samples = self.images("")
        samples.conditions = self._rng.standard_normal((COUNT, EMBEDDING), np.float32)
        samples.caption_spans = np.stack([np.arange(COUNT), np.ones(COUNT, np.int64)], axis=1)
        return samples

    def target_images(self) -> Samples:
        return self.images("")


def random_samples(config: Config) -> Samples:
    task = task_for(config)
    return task.load(RandomReader(config), False, task.labels_needed_by)
