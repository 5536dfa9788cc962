"""The lines that open a run."""

import math

from fastmcl.config import Config
from fastmcl.devices import device_name
from fastmcl.engine.tuning import Tuning
from fastmcl.files import format_bytes
from fastmcl.tasks.task import task_for

SMALL_RANK_PIXELS = 32 * 64 * 64
"""A rule of thumb: below about this many real pixels a rank, launches and communication outweigh the arithmetic."""


def describe_engine(config: Config, tuning: Tuning, ranks: int) -> list[str]:
    train = config.train
    batch = f"batch   {train.batch} real + {train.latent_batch} generated"
    if ranks > 1:
        batch += f", or {train.batch // ranks} + {train.latent_batch // ranks} per rank on {ranks} ranks"
    if train.accumulate > 1:
        batch += f", in {train.accumulate} passes"
    lines = [
        f"device  {device_name(tuning.device)}",
        f"engine  {tuning.describe()}, EMA {f'on ({train.ema:g})' if train.ema else 'off'}",
        batch,
    ]
    pixels = 1 if task_for(config).family.points else math.prod(config.data.image_shape[1:])
    if ranks > 1 and train.batch // ranks * pixels < SMALL_RANK_PIXELS:
        lines.append(
            "        too small a batch per rank for more GPUs to help; raise train.batch and train.latent_batch"
        )
    return lines


def describe_placement(size: int, resident: bool) -> str:
    if resident:
        return f"data    moved to the card, which has room for its {format_bytes(size)}"
    return f"data    stays streamed: the run leaves the card no room for its {format_bytes(size)}"
