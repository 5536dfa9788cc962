"""From a config and its samples to an engine."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from fastmcl.config import Config
from fastmcl.config.resolve import resolve_engine
from fastmcl.data.batches import ArrayBatches, Batches, Order, SplitBatches
from fastmcl.data.dataset import Dataset, Shapes
from fastmcl.data.report import Progress, no_progress
from fastmcl.engine.config import DTYPES, EngineConfig
from fastmcl.engine.engine import Engine
from fastmcl.engine.recipe import Recipe
from fastmcl.errors import UserError
from fastmcl.loss.modules import MCLHead
from fastmcl.tasks.networks import build_networks, head_maker, noise_size
from fastmcl.tasks.real_data import shapes_of
from fastmcl.tasks.task import Context, Task, task_for
from fastmcl.training.memory import place_dataset

Group = dist.ProcessGroup | None


def engine_config_for(config: Config, device: torch.device) -> EngineConfig:
    return resolve_engine(config, task_for(config).family, device)


def check_batches(config: Config, ranks: int) -> None:
    train, task = config.train, task_for(config)
    passes = ranks * train.accumulate
    for key, batch in (("train.batch", train.batch), ("train.latent_batch", train.latent_batch)):
        if batch % passes:
            parts = f"{ranks} ranks" + (f" × {train.accumulate} passes (train.accumulate)" if passes > ranks else "")
            raise UserError(f"{key} is the global batch, and {batch} does not divide among {parts}")
    task.check_pass(train.batch // passes, train.latent_batch // passes)


def build_batches(config: Config, dataset: Dataset, device: torch.device, group: Group) -> Batches:
    """The dataset is still on the host afterwards, whatever `data.placement` says."""
    rank, ranks = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
    updates = config.train.discriminator_updates

    def batches_of(arrays: list[np.ndarray], seed: int) -> Batches:
        return ArrayBatches(arrays, Order(len(arrays[0]), updates * config.train.batch, seed, rank, ranks), device)

    batches = task_for(config).batches(dataset, batches_of)
    return batches if updates == 1 else SplitBatches(batches, updates)


def recipe_of(
    task: Task,
    dataset: Dataset,
    shapes: Shapes,
    batches: Batches,
    engine_config: EngineConfig,
    group: Group,
    head_type: type[MCLHead] = MCLHead,
    *,
    starts_run: bool = True,
    progress: Callable[[str], Progress] = lambda activity: no_progress,
) -> Recipe:
    networks = build_networks(task, shapes, group, head_type)
    context = Context(
        config=task.config,
        dataset=dataset,
        shapes=shapes,
        batches=batches,
        networks=networks,
        noise_size=noise_size(task, shapes),
        device=engine_config.device,
        group=group,
        channels_last=engine_config.channels_last,
        joint_batch=engine_config.joint_batch,
        dtype=DTYPES[engine_config.precision],
        new_head=head_maker(task.config, group, head_type),
        starts_run=starts_run,
        progress=progress,
    )
    return task.recipe(context)


def small_set_recipe(
    config: Config,
    dataset: Dataset,
    engine_config: EngineConfig,
    group: Group = None,
    head_type: type[MCLHead] = MCLHead,
) -> Recipe:
    """A recipe whose set is placed at once, before any network exists: for a benchmark's few samples."""
    batches = build_batches(config, dataset, engine_config.device, group)
    place_dataset(config, batches, engine_config.device)
    return recipe_of(task_for(config), dataset, shapes_of(config, dataset), batches, engine_config, group, head_type)


def build_engine(config: Config, recipe: Recipe, engine_config: EngineConfig, group: Group = None) -> Engine:
    if not config.train.ema_ramp:  # A user's task, too, must not throw the average of --init-from away.
        recipe = replace(recipe, average_ramp=0)
    return Engine(recipe, engine_config, seed=config.train.seed, accumulate=config.train.accumulate, group=group)
