"""Every check, in order."""

from collections.abc import Callable, Iterator

import torch

from fastmcl.bench.check.finding import Finding
from fastmcl.bench.check.kernels import check_kernels
from fastmcl.bench.check.ranks import check_ranks
from fastmcl.bench.check.step import check_step
from fastmcl.config import Config
from fastmcl.device import choose_device
from fastmcl.training.assemble import check_batches
from fastmcl.training.tuning import decide_tuning


def run_checks(config: Config, device: torch.device, ranks: int, note: Callable[[str], None]) -> Iterator[Finding]:
    """The step is checked at one rank's batch, so that it fits on one card."""
    check_batches(config, ranks)
    if ranks > 1:
        choose_device(config.engine.device, ranks - 1)
    tuning = decide_tuning(config, device)
    note("checking the kernels")
    yield from check_kernels(config, tuning)
    yield from check_step(config, device, ranks, note)
    yield check_ranks(config, tuning, ranks, note)
