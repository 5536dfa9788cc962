"""From an experiment and the user's choices to the rows of its table and their runs."""

import hashlib
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from fastmcl.bench.reproduce.experiments import Experiment, Experiments, Setup, Variant
from fastmcl.bench.workload import chosen
from fastmcl.config import Config, flatten
from fastmcl.config.load import read_settings, toml_value
from fastmcl.config.local_paths import without_local_paths
from fastmcl.config.resolve import auto_keys, awaiting_dataset, build_config, derive, load_config
from fastmcl.config.schema import defaults
from fastmcl.errors import UserError
from fastmcl.runs.migrate import EARLIER_DEFAULTS
from fastmcl.tasks.conditions import as_condition
from fastmcl.tasks.real_data import load_real_data
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import check_batches
from fastmcl.training.unused_settings import check_sections_used

MAX_RUNS = 10_000
PLACES = ("data.path", "data.target", "data.cache", "data.placement", "engine.device")
"""A run is the same run wherever its data lies and whichever GPU trains it."""


@dataclass(frozen=True)
class Choices:
    scale: str = "reduced"
    data: Sequence[str] = ()
    """Each is NAME=PATH, or a bare path if the chosen sets all have the same data."""
    targets: Sequence[str] = ()
    sets: Sequence[str] = ()
    """By default all of the experiment's, and likewise its `variants`."""
    variants: Sequence[str] = ()
    seeds: int | None = None
    first_seed: int = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Over those of every run."""


@dataclass(frozen=True)
class Row:
    set: str
    variant: str
    setup: Setup
    paper: dict[str, str]
    preset: str
    settings: dict[str, Any]
    """Over the preset's."""
    seeds: range

    @property
    def data_name(self) -> str:
        return self.setup.data_name or self.set

    @property
    def title(self) -> str:
        return f"{self.set}, {self.variant}".removesuffix(", ")

    def config(self, seed: int) -> Config:
        return load_config(self.preset, self.settings | {"train.seed": seed})

    def run_name(self, seed: int) -> str:
        """Rows with the same data and settings share their runs, also between experiments."""
        config, usual = self.config(seed), defaults() | EARLIER_DEFAULTS
        # A run that is not scored as it trains can be scored in any way afterwards.
        ignored = (*PLACES, "data.legacy", *(() if config.eval.every else ("eval.",)))
        own = {k: v for k, v in config.flat().items() if v != usual.get(k) and not k.startswith(ignored)}
        return f"{self.data_name}-{hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:12]}"


def _paths(option: str, given: Sequence[str], wanted: Collection[str], known: Collection[str]) -> dict[str, str]:
    paths = {}
    for entry in given:
        name, equals, path = entry.partition("=")
        if not (equals and name in known):
            if len(wanted) > 1:
                raise UserError(f"{option} takes NAME=PATH, where NAME is one of {', '.join(wanted)}; got {entry!r}")
            (name,), path = wanted, entry
        if not path or name in paths:
            raise UserError(f"{option} needs exactly one path for {name}")
        paths[name] = path
    return paths


def _swept(label: str, variant: Variant) -> Iterator[tuple[str, dict[str, Any]]]:
    sweep = flatten(variant.sweep)
    for values in product(*sweep.values()):
        swept = dict(zip(sweep, values, strict=True))
        shown = {
            key: f"path {sweep[key].index(swept[key]) + 1}" if value != swept[key] else value
            for key, value in without_local_paths(swept).items()
        }
        suffix = "".join(f", {key.split('.')[-1]} = {toml_value(value)}" for key, value in shown.items())
        yield (label + suffix.replace('"', "")).removeprefix(", "), swept


def _at_scale(scale: str, *tables: Setup | Experiment | Variant) -> tuple[dict[str, Any], int]:
    """The settings, and how many seeds. Later tables win."""
    settings: dict[str, Any] = {}
    seeds = 1
    for table in tables:
        settings |= table.settings
        if scaled := table.at(scale):
            settings |= scaled.settings
            seeds = scaled.seeds or seeds
    return settings, seeds


def plan_rows(found: Experiments, name: str, choices: Choices) -> list[Row]:
    """Raises a UserError unless every row has valid settings. Its data may still be missing."""
    experiment, setups = found.get(name), found.setups(name)
    if not experiment.variants:
        raise UserError(f"{found.name} {name} has nothing to run. {experiment.note}".strip())
    if choices.scale not in (scales := found.scales(name)):
        raise UserError(f"--scale must be {' or '.join(scales) or 'defined'} for {name}; got {choices.scale!r}")
    sets, labels = chosen("--on", choices.sets, setups), chosen("--variant", choices.variants, experiment.variants)
    data_names = {each: setup.data_name or each for each, setup in setups.items()}
    names = dict.fromkeys(data_names[each] for each in sets), set(data_names.values())
    paths = {
        "data.path": _paths("--data", choices.data, *names),
        "data.target": _paths("--target", choices.targets, *names),
    }
    rows, runs = [], 0
    for each, label in product(sets, labels):
        setup, variant = setups[each], experiment.variants[label]
        if variant.sets is not None and each not in variant.sets:
            continue
        shared, count = _at_scale(choices.scale, setup, experiment, variant)
        seeds = range(choices.first_seed, choices.first_seed + (0 if variant.quoted else choices.seeds or count))
        runs += max(len(seeds), 1) * math.prod(map(len, flatten(variant.sweep).values()))
        if runs > MAX_RUNS:
            raise UserError(f"{name} asks for more than {MAX_RUNS:,} runs")
        given = {key: by_name[data_names[each]] for key, by_name in paths.items() if data_names[each] in by_name}
        paper = dict(zip(experiment.scores, variant.paper.get(each, ()), strict=False))
        for shown, swept in _swept(label, variant):
            settings = shared | swept | dict(choices.settings) | given
            rows.append(Row(each, shown, setup, paper, variant.preset or setup.preset, settings, seeds))
    if not any(row.seeds for row in rows):
        raise UserError(f"none of the chosen variants of {name} has a run on the chosen sets")
    for row in filter(lambda row: row.seeds, rows):
        _check_settings(row, experiment.checkpoint)
    return rows


def _check_settings(row: Row, checkpoint: str) -> None:
    try:
        if not row.preset:
            raise UserError("it needs a preset")
        if "train.seed" in row.settings:
            raise UserError("train.seed comes from --seed and --seeds")
        config = row.config(row.seeds[-1])
        check_batches(config, 1)
        check_sections_used(config, [key for key in row.settings if config.flat()[key] != defaults().get(key)])
        if checkpoint == "best" and not config.eval.every:
            raise UserError("the best checkpoint needs eval.every")
    except UserError as error:
        raise UserError(f"{row.variant!r} on {row.set}: {error}") from error


def with_dataset_counted(row: Row) -> Row:
    """States what "auto" comes to for a small dataset, so that the run's name and the results show it."""
    if not row.seeds:
        return row
    stated = read_settings(row.preset) | row.settings
    usual = build_config(stated)
    if not (awaiting := awaiting_dataset(usual, auto_keys(stated), 1)):
        return row
    fitted = derive(usual, awaiting, 1, len(load_real_data(usual)))
    return row if fitted.items() <= usual.flat().items() else replace(row, settings=row.settings | fitted)


def check_data(rows: list[Row]) -> None:
    """Names all the data that is missing, before any run begins."""
    missing, ready = {}, {}
    for row in filter(lambda row: row.seeds, rows):
        config = row.config(row.seeds[0])
        data, translates = config.data, as_condition(task_for(config).condition).needs_target
        if (data.path or data.dataset) and (data.target or not translates):
            ready[row.set] = f"--on {row.set}"
        else:
            options = ("--data", "--target") if translates else ("--data",)
            missing[" ".join(f"{option} {row.data_name}=PATH" for option in options)] = row.setup.needs
        if absent := [path for path in (data.path, data.target) if path and not Path(path).exists()]:
            raise UserError(f"the data path {absent[0]} does not exist")
    if missing:
        wanted = "".join(f"\n  {options}: {needs}" for options, needs in missing.items())
        rest = f"\nOr run only the rest, with {' '.join(ready.values())}" if ready else ""
        raise UserError(f"this experiment needs data that fastmcl cannot fetch. Give{wanted}{rest}")
