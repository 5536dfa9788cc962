"""`fastmcl bench scaling`: throughput by rank count."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastmcl.bench.machine import describe_machine
from fastmcl.bench.on_ranks import on_ranks
from fastmcl.bench.timing import Measurement, summarise, timed
from fastmcl.bench.workload import BATCHES
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.data.report import counted
from fastmcl.device import choose_device, device_count, is_cpu
from fastmcl.distributed.ranks import Ranks, threads_per_rank
from fastmcl.engine.engine import Engine
from fastmcl.training.assemble import check_batches

MODES = ("fixed global batch", "fixed batch per rank")


def _measure(engine: Engine, ranks: Ranks, seconds: float) -> Measurement:
    recipe, device = engine.recipe, engine.config.device
    (warm_up,) = ranks.greatest(timed(engine.step, 3 * recipe.cycle, device))
    steps = recipe.cycle * max(1, round(3 * seconds / warm_up))
    (elapsed,) = ranks.greatest(timed(engine.step, steps, device))
    trained = ((phase, recipe.networks[name]) for phase in recipe.phases for name in phase.updates)
    gradient_bytes = sum(p.nbytes / phase.period for phase, network in trained for p in network.parameters())
    return {"ms": 1000 * elapsed / steps, "gradient_bytes": gradient_bytes}


def _modes(
    batch: int, factors: dict[tuple[str, int], int], measured: dict[tuple[int, int], list[Measurement]]
) -> dict[str, list[dict[str, Any]]]:
    """Efficiency is throughput per rank, against the first count's."""
    modes: dict[str, list[dict[str, Any]]] = {mode: [] for mode in MODES}
    for (mode, count), factor in factors.items():
        if rounds := measured[count, factor]:
            row: dict[str, Any] = {"ranks": count, "batch": batch * factor} | summarise(rounds)
            row["images_per_second"] = 1000 * row["batch"] / row["ms"]
            modes[mode].append(row)
            first = modes[mode][0]
            row["efficiency"] = row["images_per_second"] / count / (first["images_per_second"] / first["ranks"])
    return modes


def bench_scaling(
    config: Config,
    device: torch.device,
    ranks: list[int] | None,
    rounds: int,
    seconds: float,
    note: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each measurement. The rank counts are by default 1, 2, 4… up to the GPUs."""
    most = 2 if is_cpu(device) else device_count(device)
    counts = sorted(set(ranks or (2**power for power in range(most.bit_length()))))
    for count in counts:
        check_batches(config, count)
        choose_device(config.engine.device, count - 1)
    # Every rank gets the same threads at every count, or one rank on a CPU would already use all the cores.
    threads = threads_per_rank(max(counts))
    machine = describe_machine(device) | {"threads": threads}
    factors = {(mode, count): 1 if mode == MODES[0] else count for mode in MODES for count in counts}
    measured: dict[tuple[int, int], list[Measurement]] = {(count, f): [] for (_, count), f in factors.items()}
    for number in range(1, rounds + 1):
        for (count, factor), found in measured.items():
            note(f"round {number} of {rounds}: batch {config.train.batch * factor} on {counted(count, 'rank')}")
            scaled = with_settings(config, {key: config.flat()[key] * factor for key in BATCHES})
            found.append(on_ranks(_measure, scaled, count, seconds, threads=threads))
            yield {"machine": machine, "modes": _modes(config.train.batch, factors, measured)}
