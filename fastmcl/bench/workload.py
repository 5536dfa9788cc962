"""What is timed or checked: a config's networks on random data, since zeros would let a GPU run faster."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np
import torch

from fastmcl.bench.plain_loop import STYLES, PlainLoop, baseline_precision
from fastmcl.bench.plain_loss import PlainHead
from fastmcl.config import Config
from fastmcl.config.data import height_and_width
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.engine import Engine
from fastmcl.errors import UserError
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import Group, build_engine, engine_config_for, small_set_recipe

COUNT = 256
CLASSES = 10
EMBEDDING = 384
BATCHES = ("train.batch", "train.latent_batch")


class RandomLoader(Loader):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._rng = np.random.default_rng(0)

    def load(self, path: str = "", *, points: bool = False, labels_for: str = "", captions: bool = False) -> Dataset:
        config, rng = self.config, self._rng
        if points:
            dataset = Dataset({"points": rng.standard_normal((COUNT, 2), np.float32)})
        else:
            shape = COUNT, *height_and_width(config.data.size), config.data.channels
            dataset = Dataset({"images": rng.integers(256, size=shape, dtype=np.uint8)})
        if captions:
            dataset.conditions = dataset.embeddings = rng.standard_normal((COUNT, EMBEDDING), np.float32)
            dataset.columns["captions"] = np.stack([np.arange(COUNT), np.ones(COUNT, np.int64)], axis=1)
        return dataset.with_classes(
            np.arange(COUNT) % (config.model.heads if config.train.assign_by_label else CLASSES)
        )

    def pairs(self, input_channels: int, input_side: str) -> Dataset:
        images = self.load().array
        sources = self._rng.integers(256, size=(*images.shape[:3], input_channels or images.shape[3]), dtype=np.uint8)
        return Dataset({"images": images, "sources": sources, "names": np.arange(COUNT).astype(str)})

    def tiles(self, factor: int) -> Dataset:
        pairs = self.pairs(0, "")
        return Dataset(pairs.columns | {"sources": pairs.array[:, ::factor, ::factor]})


def random_dataset(config: Config) -> Dataset:
    task = task_for(config)
    return task.load(RandomLoader(config), False, task.labels_needed_by)


def chosen(option: str, given: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """The given names in the order of the known ones, or all of those."""
    if unknown := [name for name in given or () if name not in known]:
        raise UserError(f"{option} must be one of {', '.join(map(repr, known))}; got {unknown[0]!r}")
    return [name for name in known if not given or name in given]


def build_loop(
    config: Config, row: str, engine_config: EngineConfig, dataset: Dataset | None = None
) -> Engine | PlainLoop:
    """The engine for the row "fastmcl", or else the plain loop of that style. The dataset is by default random."""
    dataset = random_dataset(config) if dataset is None else dataset
    if row == "fastmcl":
        return build_engine(config, small_set_recipe(config, dataset, engine_config), engine_config)
    channels_last = STYLES[row].mixed and task_for(config).family.tuned
    precision = baseline_precision(engine_config.device) if STYLES[row].mixed else "fp32"
    plain = dataclasses.replace(engine_config, precision=precision, channels_last=channels_last, joint_batch=False)
    recipe = small_set_recipe(config, dataset, plain, head_type=PlainHead)
    return PlainLoop(recipe, STYLES[row], plain.device, config.train.accumulate, channels_last)


@contextmanager
def prepared_engine(config: Config, device: torch.device, group: Group = None) -> Iterator[Engine]:
    """As `train` would run it, on random data."""
    engine_config = engine_config_for(config, device)
    with engine_config.applied():
        recipe = small_set_recipe(config, random_dataset(config), engine_config, group)
        with closing(build_engine(config, recipe, engine_config, group)) as engine:
            engine.prepare()
            yield engine
