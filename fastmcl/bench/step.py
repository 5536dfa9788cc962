"""`fastmcl bench step`: a whole training step, after the MCL-GAN paper's Table 13."""

import dataclasses
import math
import tempfile
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch

from fastmcl.bench.machine import describe_machine
from fastmcl.bench.plain_loop import STYLES, baseline_precision
from fastmcl.bench.rates import FlopCount, matmul_rate
from fastmcl.bench.timing import (
    CannotRun,
    Measurement,
    calls_to_fill,
    in_fresh_process,
    require_triton,
    summarise,
    timed,
    unless_impossible,
)
from fastmcl.bench.workload import build_loop, chosen, prepared_engine
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.config.local_paths import without_local_paths
from fastmcl.config.resolve import ABLATED
from fastmcl.device import is_cuda, peak_memory, reset_peak_memory
from fastmcl.engine.nvml import Nvml
from fastmcl.engine.profiling import Profile, profile_engine
from fastmcl.errors import UserError
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import check_batches, engine_config_for

ROWS = (*STYLES, "fastmcl")
COLUMNS = ("one-head", "mcl", "gman")
Variant = tuple[str, str]
"""A column and a row."""
HEADLINE: list[Variant] = [
    ("mcl", "eager fp32"),
    ("mcl", "fastmcl"),
    ("one-head", "fastmcl"),
    ("mcl", "one graph"),
    ("mcl", "reduce-overhead"),
]
"""In an order that leaves the most if time runs out."""
PROFILED_STEPS = 16
WITHOUT = "without "
"""An ablation's row is this and its engine switch."""


def column_config(config: Config, column: str) -> Config:
    one_head = {"loss.experts": 1, "train.assign_by_label": False}
    task = task_for(config)
    recipe = {"train.recipe": "mcl"} if task.heads is None and not task.has_pretrained_critic else {}
    changes: dict[str, dict[str, Any]] = {
        "one-head": {**one_head, **recipe, "model.heads": 1},
        "mcl": recipe,
        "gman": {**one_head, "train.recipe": "gman", "gman.split_batch": False},
    }
    return with_settings(config, changes[column])


def variants_for(
    config: Config, rows: list[str] | None, columns: list[str] | None, ablate: bool, headline: bool
) -> list[Variant]:
    """GMAN is the paper's baseline for its plain networks only, so other networks get it only when it is asked for."""
    if headline:
        if rows or columns or ablate:
            raise UserError("--headline chooses its own rows and columns; leave out --row, --column and --ablate")
        return HEADLINE
    if ablate:
        rows = chosen("--row", [*(rows or []), "fastmcl"], ROWS) + [WITHOUT + switch for switch in ABLATED]
        return list(product(chosen("--column", columns or ["mcl"], COLUMNS), rows))
    task = task_for(config)
    is_plain = "train.recipe" in task.family.settings and not (task.condition or task.has_pretrained_critic)
    usual = COLUMNS if is_plain else COLUMNS[:2]
    return list(product(chosen("--column", columns or usual, COLUMNS), chosen("--row", rows, ROWS)))


def measure_step(config: Config, row: str, device: torch.device, seconds: float) -> Measurement:
    engine_config, nvml = engine_config_for(config, device), Nvml(device)
    if row.startswith(WITHOUT):
        switch, row = row.removeprefix(WITHOUT), "fastmcl"
        if not getattr(engine_config, switch):
            raise CannotRun(f"engine.{switch} is off here already")
        changes: dict[str, Any] = {switch: False}
        engine_config = dataclasses.replace(engine_config, **changes)
    elif row != "fastmcl" and STYLES[row].compile_mode and not is_cuda(device):
        raise CannotRun("it needs a CUDA device")
    elif row == "reduce-overhead":
        require_triton(device)
    gpu_before = nvml.memory()["nvml_card_mib"]
    with engine_config.applied():
        loop = build_loop(config, row, engine_config)
        start_seconds = timed(loop.prepare, 1, device)
        if not (engine_config.cuda_graph if row == "fastmcl" else STYLES[row].compile_mode):
            # Forget cuDNN's trial workspaces. A graph allocates only while it is captured, so its peak must stay.
            reset_peak_memory(device)
        steps = calls_to_fill(loop.step, seconds, device, loop.recipe.cycle)
        joules_before = nvml.joules()
        elapsed = timed(loop.step, steps, device)
        joules_after = nvml.joules()
    joules = None if joules_before is None or joules_after is None else joules_after - joules_before or None
    memory = nvml.memory()
    gpu_after = memory["nvml_card_mib"]
    return {
        "ms": 1000 * elapsed / steps,
        "images_per_second": steps * config.train.batch / elapsed,
        "start_seconds": start_seconds,
        **peak_memory(device),
        "nvml_process_mib": memory["nvml_process_mib"],
        "nvml_card_growth_mib": None if gpu_after is None or gpu_before is None else gpu_after - gpu_before,
        "watts": joules and joules / elapsed,
        "joules_per_1000_images": joules and 1000 * joules / (steps * config.train.batch),
    }


def flops_per_step(config: Config, device: torch.device) -> float:
    loop = build_loop(config, "eager fp32", engine_config_for(config, device))
    with FlopCount() as count:
        timed(loop.step, loop.recipe.cycle, device)
    return count.total / loop.recipe.cycle


def profile_step(config: Config, device: torch.device, trace: Path) -> Profile:
    with prepared_engine(config, device) as engine:
        return profile_engine(engine, PROFILED_STEPS, trace)


def steps_to_repay(fast: Measurement, slow: Measurement) -> int | None:
    """After how many steps the faster variant has made up for its longer first start. None means never."""
    saved_ms = (slow["ms"] or 0) - (fast["ms"] or 0)
    extra_seconds = (fast["first_start_seconds"] or 0) - (slow["first_start_seconds"] or 0)
    return math.ceil(1000 * max(extra_seconds, 0) / saved_ms) if saved_ms > 0 else None


def _cell(rounds: list[Any], flops: float | str, flop_rate: float) -> dict[str, Any]:
    if "not_run" in (cell := summarise(rounds)):
        return cell
    del cell["start_seconds"]
    cell["first_start_seconds"] = rounds[0]["start_seconds"]
    cell["warm_start_seconds"] = summarise(rounds[1:])["start_seconds"] if rounds[1:] else None
    cell["matmul_share"] = None if isinstance(flops, str) else 1000 * flops / cell["ms"] / flop_rate
    return cell | {"rounds_ms": [found["ms"] for found in rounds]}


def _add_overheads(cells: dict[str, dict[str, Any]]) -> None:
    """Each column's time and memory against one head's."""
    for column in cells.keys() - {"one-head"}:
        for row, cell in cells[column].items():
            one_head = cells.get("one-head", {}).get(row) or {}
            for name, key in (("overhead", "ms"), ("memory_overhead", "allocated_mib")):
                if cell and cell.get(key) and one_head.get(key):
                    cell[name] = cell[key] / one_head[key] - 1


def bench_step(
    config: Config,
    device: torch.device,
    variants: list[Variant],
    rounds: int,
    seconds: float,
    note: Callable[[str], None],
) -> Iterator[dict[str, Any]]:
    """Yields the results so far after each measurement. Every variant starts with an empty compile cache."""
    columns = [column for column in COLUMNS if column in dict(variants)]
    configs = {column: column_config(config, column) for column in columns}
    check_batches(configs[columns[0]], 1)
    rate = in_fresh_process(matmul_rate, device, seconds)
    flops = {column: in_fresh_process(unless_impossible, flops_per_step, configs[column], device) for column in columns}
    cells: dict[str, dict[str, Any]] = {column: {row: None for c, row in variants if c == column} for column in columns}
    engine_config = engine_config_for(config, device)
    for text in engine_config.notes:
        note(text)
    results = {
        "machine": describe_machine(device),
        "matmul_flops_per_second": rate,
        "engine": engine_config.describe(),
        "compiled": engine_config.compile,
        "baseline_precision": baseline_precision(device),
        "settings": without_local_paths(config.flat()),
        "flops": {column: None if isinstance(count, str) else count for column, count in flops.items()},
    }
    measured: dict[Variant, list[Any]] = {variant: [] for variant in variants}
    with tempfile.TemporaryDirectory() as caches:
        for number in range(1, rounds + 1):
            for index, ((column, row), found) in enumerate(measured.items()):
                if found and isinstance(found[-1], str):
                    continue
                arguments = measure_step, configs[column], row, device, seconds
                found.append(in_fresh_process(unless_impossible, *arguments, cache=Path(caches, str(index))))
                cell = cells[column][row] = _cell(found, flops[column], rate)
                if "ms" in cell:
                    note(f"round {number} of {rounds}: {column}, {row}: {found[-1]['ms']:.3f} ms")
                _add_overheads(cells)
                yield results | {"columns": cells}
