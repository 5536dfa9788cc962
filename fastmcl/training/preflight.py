"""What can be refused from the settings alone, before any slow work: sizes past the memory or the disk."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.data.dataset import Shapes
from fastmcl.device import is_cpu
from fastmcl.engine.config import EngineConfig
from fastmcl.errors import UserError
from fastmcl.files import format_bytes, require_disk_space
from fastmcl.runs.folder import RunFolder
from fastmcl.tasks.networks import build_networks, example_inputs
from fastmcl.tasks.real_data import smallest_shapes
from fastmcl.tasks.task import Networks, Task, task_for
from fastmcl.training.memory import ADVICE, capacity, memory_for

DEEPEST_BUILT = 32
"""Sizes grow evenly with `model.depth`, so those of a deeper network are extrapolated."""
MOST_BUILT = 2**25
"""Networks of fewer numbers are built sooner than the meta device's code is imported."""
NEAR = 100
"""A step may need about this many times the memory of its batch."""


class Sizes(NamedTuple):
    """Counts of numbers."""

    weights: int
    generator_weights: int


class _TooLarge(Exception):
    pass


class _WhileSmall(TorchFunctionMode):
    numbers = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.randn, torch.eye):
            self.numbers += math.prod(args[0] if isinstance(args[0], Sequence) else args)
            if self.numbers > MOST_BUILT:
                raise _TooLarge
        return func(*args, **kwargs or {})


def sketch_networks(task: Task, shapes: Shapes) -> Networks:
    """Networks whose shapes alone matter. Large ones are on the meta device, if the family allows that."""
    with memory_for("the networks", task.config):
        if not task.family.tuned:
            return build_networks(task, shapes)
        with suppress(_TooLarge), _WhileSmall():
            return build_networks(task, shapes)
        with torch.device("meta"):
            return build_networks(task, shapes)


def _measure(config: Config, depth: int) -> Sizes:
    config = with_settings(config, {"model.depth": depth})
    networks = sketch_networks(task_for(config), smallest_shapes(config))
    weights = {name: sum(weight.numel() for weight in network.parameters()) for name, network in networks.items()}
    return Sizes(sum(weights.values()), weights["generator"])


def measure(config: Config) -> Sizes:
    depth = config.model.depth
    try:
        if depth <= DEEPEST_BUILT:
            return _measure(config, depth)
        pairs = zip(_measure(config, 1), _measure(config, 2), strict=True)
        return Sizes(*(one + (depth - 1) * (two - one) for one, two in pairs))
    except RuntimeError as error:
        if "overflow" not in str(error):
            raise
        raise UserError(f"the networks are too large for any memory: {ADVICE['the networks']}") from error


def _activations(config: Config) -> int:
    """How many numbers the generator's layers put out for one sample. A step keeps at least these."""
    shapes, outputs = smallest_shapes(config), []

    def count_output(layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and any(weight.ndim > 1 for weight in layer.parameters(recurse=False)):
            outputs.append(output[0].numel())

    generator = build_networks(task_for(config), shapes)["generator"].eval().requires_grad_(False)
    for layer in generator.modules():
        layer.register_forward_hook(count_output)
    generator(*example_inputs(task_for(config), shapes))
    return sum(outputs)


def check_memory(config: Config, sizes: Sizes, engine_config: EngineConfig, ranks: int) -> None:
    """Only by lower bounds, so that nothing that could run is refused. The rehearsal finds the rest."""
    train, available = config.train, capacity(engine_config.device)

    def require(what: str, needed: int) -> None:
        if needed > available:
            raise UserError(
                f"there is not enough memory for {what}: {ADVICE[what]} (at least {format_bytes(needed)} is needed, "
                f"and {engine_config.device} has {format_bytes(available)})"
            )

    networks = 16 * sizes.weights  # The weights, their gradients and Adam's two moments.
    require("the networks", networks)
    fakes, reals = (batch // ranks // train.accumulate for batch in (train.latent_batch, train.batch))
    each, number_bytes = math.prod(smallest_shapes(config).sample), 4 if engine_config.precision == "fp32" else 2
    batch = number_bytes * (reals * (each + config.model.width) + fakes * (each + config.model.latent))
    require("the step", networks + batch)
    # A GPU refuses what it cannot hold. A host grants it and then kills the process, so a near case is measured.
    if is_cpu(engine_config.device) and NEAR * batch > available:
        with memory_for("the networks", config):
            require("the step", networks + number_bytes * fakes * _activations(config))


def check_disk(config: Config, sizes: Sizes, folder: RunFolder, step: int) -> None:
    """Whether the checkpoints and snapshots of a run that stands at `step` will fit."""
    train = config.train
    if step == train.steps:
        return

    def still_to_come(*periods: int) -> int:
        return max(math.ceil(train.steps / period) - step // period for period in periods if period)

    # A new one is written before an old one is removed.
    saves = still_to_come(train.checkpoint_every, config.eval.every)
    checkpoints = min(saves, max(1, train.keep_checkpoints + 1 - len(folder.checkpoints())))
    if config.eval.every and not folder.best_checkpoint.exists():
        checkpoints += 1
    copies = still_to_come(train.checkpoint_every, train.sample_every)
    snapshots = min(copies, max(0, train.keep_snapshots - len(folder.snapshots())))
    checkpoint_numbers = 3 * sizes.weights + (sizes.generator_weights if train.ema else 0)
    require_disk_space(
        folder.path,
        4 * (checkpoints * checkpoint_numbers + snapshots * sizes.generator_weights),
        "the run's checkpoints and snapshots",
        "lower train.keep_checkpoints or train.keep_snapshots, or use another disk",
    )
