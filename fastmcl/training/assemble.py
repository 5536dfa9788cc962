"""From a config to its data, and from those to an engine."""

from pathlib import Path

import torch.distributed as dist

from fastmcl.config import Config
from fastmcl.data.batches import Order, ResidentBatches, StreamedBatches, fits_on
from fastmcl.data.decode import Progress
from fastmcl.data.download import downloaded
from fastmcl.data.load import Samples, cache_folder, load_images, load_points
from fastmcl.data.ring import ring_points
from fastmcl.errors import UserError
from fastmcl.training.engine import Engine
from fastmcl.training.gman_recipe import gman_recipe
from fastmcl.training.mcl_recipe import mcl_recipe
from fastmcl.training.pixels import network_shape
from fastmcl.training.recipe import Context
from fastmcl.training.tuning import Tuning

RECIPES = {"mcl": mcl_recipe, "gman": gman_recipe}


def check_data_path(config: Config) -> None:
    if not config.data.path and not config.data.dataset:
        raise UserError("this preset has no data of its own; give --data PATH")
    if config.data.path and not Path(config.data.path).exists():
        raise UserError(f"the data path {config.data.path} does not exist")


def check_batches(config: Config, ranks: int) -> None:
    train = config.train
    passes = ranks * train.accumulate
    for key, batch in (("train.batch", train.batch), ("train.latent_batch", train.latent_batch)):
        if batch % passes:
            parts = f"{ranks} ranks" + (f" × {train.accumulate} passes (train.accumulate)" if passes > ranks else "")
            raise UserError(f"{key} is the global batch, and {batch} does not divide among {parts}")
        if train.recipe == "gman" and config.gman.split_batch and batch // passes < config.model.heads:
            raise UserError(
                f"gman.split_batch cannot split {batch // passes} samples ({key} for one pass) "
                f"among {config.model.heads} discriminators"
            )


def load_samples(config: Config, progress: Progress = lambda done, total: None) -> Samples:
    check_data_path(config)
    data, cache = config.data, cache_folder(config.data.cache)
    if not data.path and data.dataset == "ring":
        return Samples(ring_points())
    path = Path(data.path) if data.path else downloaded(data.dataset, cache)
    if config.model.kind == "mlp":
        return load_points(path)
    return load_images(path, data.size, data.channels, cache, progress)


def is_resident(config: Config, samples: Samples, tuning: Tuning) -> bool:
    placement = config.data.placement
    return fits_on(tuning.device, samples.array) if placement == "auto" else placement == "device"


def build_context(config: Config, samples: Samples, tuning: Tuning, group: dist.ProcessGroup | None = None) -> Context:
    arrays = [samples.array]
    if config.train.assign_by_label:
        labels = samples.read_labels()
        if labels is None:
            raise UserError("train.assign_by_label needs labels, and the data has none")
        if labels.max() >= config.model.heads:
            raise UserError(f"train.assign_by_label needs model.heads of at least {labels.max() + 1}, one a class")
        arrays.append(labels)
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    order = Order(len(samples.array), config.train.batch, config.train.seed, rank, ranks)
    batches = (ResidentBatches if is_resident(config, samples, tuning) else StreamedBatches)(
        arrays, order, tuning.device
    )
    return Context(config, network_shape(samples.array.shape), batches, tuning.device, group, tuning.channels_last)


def build_engine(context: Context, tuning: Tuning) -> Engine:
    train = context.config.train
    recipe = RECIPES[train.recipe](context)
    return Engine(recipe, tuning, seed=train.seed, accumulate=train.accumulate, group=context.group)
