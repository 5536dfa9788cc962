"""The lines that open a run."""

import math

from fastmcl.config.resolve import learning_rate
from fastmcl.config.schema import Config, NetworkSettings
from fastmcl.device import device_name
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.recipe import Recipe
from fastmcl.files import format_bytes
from fastmcl.tasks.task import task_for

SMALL_RANK_PIXELS = 32 * 64 * 64
"""A rule of thumb: below about this many real pixels a rank, launches and communication outweigh the arithmetic."""


def _average(decay: float) -> str:
    return f"EMA on ({decay:g})" if decay else "EMA off"


def describe_engine(config: Config, engine_config: EngineConfig, ranks: int) -> list[str]:
    """Of a user's task, only what holds whatever it does. `describe_recipe` tells the rest."""
    train, is_built_in = config.train, task_for(config).is_built_in
    batches = {"real": train.batch} | ({"generated": train.latent_batch} if is_built_in else {})
    batch = f"batch   {' + '.join(f'{size} {kind}' for kind, size in batches.items())}"
    if ranks > 1:
        batch += f", or {' + '.join(str(size // ranks) for size in batches.values())} per rank on {ranks} ranks"
    if train.accumulate > 1:
        batch += f", in {train.accumulate} passes"
    lines = [
        f"device  {device_name(engine_config.device)}",
        f"engine  {engine_config.describe()}" + (f", {_average(train.ema)}" if is_built_in else ""),
        batch,
    ]
    pixels = 1 if task_for(config).family.points else math.prod(config.data.image_shape[1:])
    if ranks > 1 and train.batch // ranks * pixels < SMALL_RANK_PIXELS:
        lines.append(
            "        too small a batch per rank for more GPUs to help; raise train.batch and train.latent_batch"
        )
    return lines


def _rate(config: Config, side: NetworkSettings) -> str:
    rate = learning_rate(config, side)
    text = f"{rate:g}" + (f" after {side.lr_warmup:,} steps of warm-up" if side.lr_warmup else "")
    if side.lr_schedule == "constant":
        return text
    return f"{text}, {side.lr_schedule} to {rate * side.lr_final:g} at step {config.schedule.steps:,}"


def describe_rates(config: Config) -> str:
    """Of a built-in task, once the dataset's size has decided those that are derived."""
    return f"rates   generator {_rate(config, config.generator)}; discriminator {_rate(config, config.discriminator)}"


def describe_recipe(recipe: Recipe) -> str:
    """What a user's task has chosen for itself."""
    rates = (f"{name} {adam.lr:g}{', scheduled' if adam.schedule else ''}" for name, adam in recipe.optimizers.items())
    return f"rates   {'; '.join(rates)}; {_average(recipe.averaged.get('generator', 0))}"


def describe_placement(size: int, resident: bool) -> str:
    if resident:
        return f"data    moved to the GPU, which has room for its {format_bytes(size)}"
    return f"data    stays streamed: the run leaves the GPU no room for its {format_bytes(size)}"
