"""`--minutes`: timing a few steps, which are then undone, to fix how many the run will take."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from statistics import fmean

from fastmcl.config import Config
from fastmcl.config.resolve import AUTO_SAMPLE_GRIDS, LONGEST_PERIOD
from fastmcl.device import synchronize
from fastmcl.distributed.ranks import Ranks
from fastmcl.engine.engine import Due, Engine

TIMED_SHARE = 0.03
"""Of the run's minutes, within the two limits below."""
SHORTEST_TIMING, LONGEST_TIMING = 1.5, 15.0
LEAST_SHARE = 0.5
"""Of the minutes, what the steps get however long decoding and compiling have taken."""


def seconds_per_step(engine: Engine, ranks: Ranks, minutes: float) -> float:
    """On the slowest rank, with each lazy phase as often as it runs."""
    window = min(max(TIMED_SHARE * 60 * minutes, SHORTEST_TIMING), LONGEST_TIMING)
    recipe, saved, spent = engine.recipe, engine.state.snapshot(), 0.0
    kinds, seconds = Counter(map(recipe.due, range(recipe.cycle))), defaultdict[Due, list[float]](list)
    while spent < window or len(seconds) < len(kinds):
        kind, began = recipe.due(engine.steps_done), time.perf_counter()
        engine.step()
        synchronize(engine.config.device)
        seconds[kind] += ranks.greatest(time.perf_counter() - began)
        spent += seconds[kind][-1]
    engine.restore(saved, 0)
    return sum(count * fmean(seconds[kind]) for kind, count in kinds.items()) / recipe.cycle


def steps_that_fit(
    config: Config, auto: Collection[str], spent: float, step: float, grid: float, warn: Callable[[str], None]
) -> int:
    """`spent`, `step` and `grid` are the seconds so far, those of a step, and those of a sample grid."""
    allowed = 60 * config.train.minutes
    if spent > (1 - LEAST_SHARE) * allowed:
        warn(f"preparing took {spent:.0f} of the {allowed:.0f} seconds, so the run will end later than asked")
    left = max(allowed - spent, LEAST_SHARE * allowed)
    if "train.sample_every" in auto:
        steps = min((left - AUTO_SAMPLE_GRIDS * grid) / step, left / (step + grid / LONGEST_PERIOD))
    else:
        steps = (left - grid) / (step + grid / config.train.sample_every)
    return round(min(max(steps, 1), 2**31 - 1))
