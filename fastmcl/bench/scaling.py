"""`fastmcl bench scaling`: throughput by rank count. Run as a module, it is one of the ranks."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fastmcl import plugins
from fastmcl.bench.machine import describe_machine
from fastmcl.bench.random_data import random_samples
from fastmcl.bench.timing import Measurement, summarise, timed
from fastmcl.config import Config
from fastmcl.config_files import build_config
from fastmcl.data.account import counted
from fastmcl.device import choose_device
from fastmcl.distributed.ranks import Ranks, threads_per_rank
from fastmcl.errors import FastmclError
from fastmcl.training.assemble import build_engine, check_batches, small_set_recipe
from fastmcl.training.tuning import decide_tuning

MODES = ("fixed global batch", "fixed batch per rank")


def _measure_as_a_rank(config: Config, seconds: float, out: Path) -> None:
    with Ranks.joined() as ranks:
        device = choose_device(config.engine.device, ranks.local_rank)
        tuning = decide_tuning(config, device)
        with tuning.applied():
            group = ranks.gradient_group(device) if ranks.count > 1 else None  # As `train` runs on one GPU.
            engine = build_engine(
                config, small_set_recipe(config, random_samples(config), tuning, group), tuning, group
            )
            engine.prepare()
            recipe = engine.recipe
            (warm_up,) = ranks.greatest(timed(engine.step, 3 * recipe.cycle, device))
            steps = recipe.cycle * max(1, round(3 * seconds / warm_up))
            (elapsed,) = ranks.greatest(timed(engine.step, steps, device))
            engine.close()
        trained = ((phase, recipe.networks[name]) for phase in recipe.phases for name in phase.updates)
        gradient_bytes = sum(p.nbytes / phase.period for phase, network in trained for p in network.parameters())
        if ranks.is_first:
            out.write_text(json.dumps({"ms": 1000 * elapsed / steps, "gradient_bytes": gradient_bytes}))


def _measure(config: Config, ranks: int, threads: int, seconds: float) -> Measurement:
    from fastmcl.distributed.launch import launch  # torchrun takes a while to import.

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        if launch(ranks, ["-m", __name__, json.dumps(config.flat()), str(seconds), str(out), *plugins.loaded], threads):
            raise FastmclError("the measurement was stopped")
        return json.loads(out.read_bytes())


def _with_batch_times(config: Config, factor: int) -> Config:
    settings = config.flat()
    return build_config(settings | {key: settings[key] * factor for key in ("train.batch", "train.latent_batch")})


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
    config: Config, device: torch.device, counts: list[int], rounds: int, seconds: float, note: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each measurement."""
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
            found.append(_measure(_with_batch_times(config, factor), count, threads, seconds))
            yield {"machine": machine, "modes": _modes(config.train.batch, factors, measured)}


if __name__ == "__main__":
    for name in sys.argv[4:]:
        plugins.load_plugin(name)
    _measure_as_a_rank(build_config(json.loads(sys.argv[1])), float(sys.argv[2]), Path(sys.argv[3]))
