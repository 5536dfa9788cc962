"""Making room for the step's checks, whose plain fp32 reference needs several times the memory of training."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from fastmcl.bench.workload import BATCHES
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.device import is_out_of_memory
from fastmcl.errors import UserError
from fastmcl.training.assemble import check_batches
from fastmcl.training.memory import memory_for

T = TypeVar("T")


@dataclass(frozen=True)
class Fit:
    config: Config
    offloaded: bool = False
    """Whether the host holds the reference's activations and every copy of the gradients."""

    def describe(self) -> str:
        train = self.config.train
        where = ", with the reference in the host's memory" if self.offloaded else ""
        return f"{train.batch} real and {train.latent_batch} generated samples{where}"


def _halved(config: Config) -> Config | None:
    """A pass keeps an even batch, for the losses that pair its samples. None if it can be no smaller."""
    settings, passes = config.flat(), config.train.accumulate
    batches = {key: settings[key] for key in BATCHES}
    halves = {key: min(batch, passes * max(2, batch // passes // 4 * 2)) for key, batch in batches.items()}
    smaller = with_settings(config, halves)
    try:
        check_batches(smaller, 1)
    except UserError:
        return None
    return None if halves == batches else smaller


def _ever_smaller(config: Config) -> Iterator[Fit]:
    """The host comes last, since a large batch's activations may not fit there either."""
    yield Fit(config)
    if smaller := _halved(config):
        yield from _ever_smaller(smaller)
    else:
        yield Fit(config, offloaded=True)


def at_the_largest_fit(config: Config, check: Callable[[Fit], T], note: Callable[[str], None]) -> tuple[Fit, T]:
    fits = list(_ever_smaller(config))
    for fit, following in pairwise(fits):
        try:
            return fit, check(fit)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        note(f"the check needs more memory than there is; trying {following.describe()}")
    with memory_for("the networks", config):
        return fits[-1], check(fits[-1])
