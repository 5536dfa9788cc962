"""Continuing from a checkpoint: what must be as it was, and what may change from that step on."""

from collections.abc import Callable
from typing import Any

from fastmcl.config import Config
from fastmcl.config.data import READING_KEYS
from fastmcl.config.load import toml_value, with_settings
from fastmcl.config.local_paths import without_local_paths
from fastmcl.config.schema import TERM_TABLES, adjustable_keys
from fastmcl.engine.engine import Engine
from fastmcl.errors import UserError
from fastmcl.runs.changes import Change, values_after, values_before
from fastmcl.runs.checkpoint import Checkpoint

FREE_ON_RESUME = (
    "data.path", "data.target", "data.dataset", "data.cache", "data.placement", "engine.", "eval.", "loss.backend",
    "critic.backbone",
    "train.steps", "train.accumulate", "train.init_from", "train.log_every", "train.sample_every",
    "train.checkpoint_every", "train.keep_checkpoints", "train.keep_snapshots", "train.tensorboard",
    *READING_KEYS,
)  # fmt: skip
"""Where the data is, how fast the run goes, when it reports and when it stops. The data itself must be the same."""


def check_conflicts(checkpoint: Checkpoint, config: Config, from_preset: set[str]) -> None:
    """Only the user changes a rate or a weight. `from_preset` names the settings that came from a preset instead."""
    saved, now = (without_local_paths(each.flat()) for each in (checkpoint.config, config))
    changeable = set(adjustable_keys(saved, now)) - from_preset
    differences = "".join(
        f"\n  {key}: {toml_value(saved.get(key, 'unset'))} in the checkpoint, {toml_value(now.get(key, 'unset'))} now"
        for key in now | saved
        if now.get(key) != saved.get(key) and not key.startswith(FREE_ON_RESUME) and key not in changeable
    )
    if config.train.minutes != checkpoint.config.train.minutes:
        raise UserError("--minutes fixes a run's steps when it starts. To extend this one, give --steps")
    if differences:
        raise UserError(f"these settings conflict with the checkpoint (--init-from starts a new run):{differences}")
    if config.train.steps < checkpoint.step:
        raise UserError(f"train.steps is {config.train.steps}, but the run is already at step {checkpoint.step}")


def without_first_values(
    stated: dict[str, Any], saved: dict[str, Any], first: dict[str, Any], warn: Callable[[str], None]
) -> dict[str, Any]:
    """The command that started a run, as a requeued job repeats it, does not undo the changes made since."""
    adjustable = [key for key in adjustable_keys(stated) if key in stated and key in first]
    outdated = [key for key in adjustable if first[key] == stated[key] != saved.get(key, first[key])]
    if outdated:
        kept = ", ".join(f"{key} = {toml_value(saved[key])}" for key in outdated)
        warn(f"the run keeps what a resume changed: {kept}. To go back, give the first value without a preset or file")
    return {key: value for key, value in stated.items() if key not in outdated}


def changes_from(checkpoint: Checkpoint, latest: Config, recorded: list[Change]) -> tuple[Config, list[Change]]:
    """The settings for the steps that follow the checkpoint, and all of the run's changes.

    Some lie ahead if a later checkpoint was lost. Each is made again at its step, unless its setting now changes.
    """
    saved, wanted = checkpoint.config.flat(), latest.flat()
    ahead = [change for change in recorded if change.step > checkpoint.step]
    standing = {key for key, value in values_after(ahead).items() if wanted.get(key) == value}
    ahead = [change for change in ahead if change.setting in standing]
    now = wanted | values_before(ahead)
    absent = {key: 0.0 for key in saved | now if key.startswith(TERM_TABLES)}  # A term may come or go.
    saved, now = absent | saved, absent | now
    changed = [key for key in adjustable_keys(saved) if key in saved and now[key] != saved[key]]
    made = [Change(checkpoint.step, key, saved[key], now[key]) for key in changed]
    return with_settings(latest, values_before(ahead)), [*checkpoint.changes, *made, *ahead]


def describe_changes(changes: list[Change], from_step: int) -> list[str]:
    return [
        f"change  {change.setting}: {toml_value(change.before)} → {toml_value(change.after)} from step {change.step}"
        for change in changes
        if change.step >= from_step
    ]


def check_learning(config: Config, checkpoint: Checkpoint | None, warn: Callable[[str], None]) -> None:
    """Steps at a rate of zero are wasted. An extension in which the generator would have no others is refused."""
    steps, end, start = config.train.steps, config.schedule.steps, 0 if checkpoint is None else checkpoint.step
    sides = {"generator": config.generator, "discriminator": config.discriminator}
    stalled = [name for name, side in sides.items() if side.lr_schedule != "constant" and not side.lr_final]
    if not stalled or steps <= max(start, end):
        return
    text = (
        f"the rate of the {' and the '.join(stalled)} is zero from step {end:,}, so steps {max(start, end) + 1:,} to "
        f"{steps:,} cannot learn. Set schedule.steps = {steps}, or {' and '.join(f'{s}.lr_final' for s in stalled)} "
        "above 0"
    )
    if checkpoint is not None and steps > checkpoint.config.train.steps and start >= end and "generator" in stalled:
        raise UserError(text)
    warn(text)


def restore(engine: Engine, checkpoint: Checkpoint, config: Config) -> None:
    """Refuse networks whose code has changed: the next checkpoints would replace the weights that no longer fit."""
    own, saved = engine.state.snapshot(), checkpoint.tensors
    optional = ["scaler."]
    if bool(config.penalty.path_length) != bool(checkpoint.config.penalty.path_length):
        optional.append("network.path_length.")
    misfits = []
    for name in sorted(own.keys() | saved.keys(), key=lambda name: (not name.startswith("network."), name)):
        there, here = (list(tensors[name].shape) if name in tensors else "absent" for tensors in (saved, own))
        if there != here and not name.startswith(tuple(optional)):
            misfits.append(f"{name} is {there} in the checkpoint and {here} now")
    if misfits:
        others = f", and {len(misfits) - 1} more tensors differ" if len(misfits) > 1 else ""
        raise UserError(
            f"the networks of {config.model.kind} no longer fit the checkpoint: {misfits[0]}{others}. "
            "Register the model and the task as they were, or start a new run"
        )
    engine.restore(own | saved, checkpoint.step)
