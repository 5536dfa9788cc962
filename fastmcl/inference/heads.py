"""Assigning samples to heads as training does, but one sample at a time.

In training a batch is all real or all generated, and BatchNorm and StyleGAN2's minibatch stddev use that batch's
statistics. The running statistics in a checkpoint mix the two kinds, and describe neither. So each kind gets its own,
measured once over batches like training's.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastmcl.layers.minibatch_stddev import MinibatchStdDev, minibatch_stddev
from fastmcl.tasks.task import Networks, Task

BATCH_DEPENDENT = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, MinibatchStdDev)
Judged = tuple[Tensor, Tensor | None]
"""Samples as the discriminator takes them, and their conditions."""


def _batch_dependent_layers(networks: Networks) -> list[nn.Module]:
    layers = (layer for name, network in networks.items() if name != "generator" for layer in network.modules())
    return [layer for layer in layers if isinstance(layer, BATCH_DEPENDENT)]


def _statistics_of(layer: nn.Module, x: Tensor) -> Tensor:
    if isinstance(layer, MinibatchStdDev):
        return minibatch_stddev(x, layer.group_size).mean()
    return torch.stack(torch.var_mean(x, (0, *range(2, x.ndim)), correction=0))


def _impose(layer: Any, statistics: Any) -> None:
    """Make a layer in eval mode work with these statistics."""
    if isinstance(layer, MinibatchStdDev):
        layer.fixed = statistics
    else:
        layer.running_var, layer.running_mean = statistics


class HeadAssigner:
    """Gives each sample of one kind, real or generated, a head that does not depend on the rest of its batch."""

    def __init__(self, task: Task, networks: Networks, calibration: Iterable[Judged]) -> None:
        """`calibration` holds batches of that kind, and is read only if the discriminator has batch statistics."""
        self._task, self._networks = task, networks
        self._layers = _batch_dependent_layers(networks)
        measured: dict[nn.Module, list[Tensor]] = defaultdict(list)

        def own_statistics(layer: nn.Module, x: Tensor) -> Tensor:
            measured[layer].append(_statistics_of(layer, x))
            return measured[layer][-1]

        if self._layers:
            with self._using(own_statistics):
                for batch in calibration:
                    task.best_heads(networks, *batch)
        self._statistics = {layer: torch.stack(values).mean(0) for layer, values in measured.items()}

    def __call__(self, batches: Iterable[Judged]) -> np.ndarray:
        with self._using(lambda layer, x: self._statistics[layer]):
            return np.concatenate([self._task.best_heads(self._networks, *batch).cpu().numpy() for batch in batches])

    @contextmanager
    def _using(self, statistics: Callable[[nn.Module, Tensor], Tensor]) -> Iterator[None]:
        def hook(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            _impose(layer, statistics(layer, inputs[0]))

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(hook))
                # A BatchNorm that tracks nothing must have no such state afterwards.
                if not isinstance(layer, MinibatchStdDev):
                    hooks.callback(_impose, layer, (layer.running_var, layer.running_mean))
            yield
