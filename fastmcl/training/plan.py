"""What a `train` command asks for, and whether its folder allows that. Nothing here writes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastmcl import __version__
from fastmcl.config import Config
from fastmcl.config_files import (
    DEFAULTS,
    DERIVABLE_KEYS,
    awaiting_set_size,
    build_config,
    read_presets_settings,
    read_settings,
    read_users_settings,
    toml_value,
    without_derived,
)
from fastmcl.engine.tuning import Tuning
from fastmcl.errors import UserError
from fastmcl.runs.changes import Change, values_after, values_before
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, open_checkpoint
from fastmcl.runs.nvidia import SHAPE_KEYS, WIDTH_KEYS, is_nvidia_snapshot
from fastmcl.runs.outputs import check_output
from fastmcl.tasks.samples import check_data_path, shapes_need_data, smallest_shapes
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import check_batches
from fastmcl.training.preflight import check_disk, check_memory, measure
from fastmcl.training.resume import changes_from, check_conflicts, check_learning, without_first_values
from fastmcl.training.transfer import check_generator_fits

FINE_TUNING = {"train.ema_ramp": 0, "augment.ramp_images": 100_000}
"""The source's average is worth keeping, and its discriminator overfits soon. As in StyleGAN2-ADA."""


@dataclass(frozen=True)
class Request:
    source: str | None = None
    """A preset or a TOML file."""
    overrides: dict[str, Any] = field(default_factory=dict)
    out: Path | None = None
    resume: Path | None = None
    datasets: dict[str, Any] = field(default_factory=dict)
    """Sets that are given in Python, by the setting whose path they replace."""

    @property
    def default_name(self) -> str | None:
        """What the folder under runs/ is named after, if the user has named none."""
        return None if self.out or self.resume or self.source is None else Path(self.source).stem

    def folder(self) -> RunFolder:
        if self.out and self.resume and self.out.resolve() != self.resume.resolve():
            raise UserError("--resume continues a run in its own folder; use --init-from to start another from it")
        if path := self.resume or self.out:
            return RunFolder(path)
        if self.default_name is None:
            raise UserError("give a preset or a TOML file (see `fastmcl presets`), or --resume RUN")
        return RunFolder.unused(self.default_name)


@dataclass(frozen=True)
class Plan:
    config: Config
    checkpoint: Checkpoint | None = None
    damaged: list[Path] = field(default_factory=list)
    source: Checkpoint | None = None
    """What `--init-from` names, for a run that starts at step 0."""
    awaiting_set_size: tuple[str, ...] = ()
    """A new run's "auto" settings that are worked out again once its set has been counted."""
    changes: list[Change] = field(default_factory=list)
    """All of the run's, also any that lie ahead."""
    given: tuple[str, ...] = ()
    """The settings that the user has just chosen, against the preset's or the checkpoint's."""

    @property
    def step(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint.step

    @property
    def next_change(self) -> int | None:
        return min((change.step for change in self.changes if change.step > self.step), default=None)


def _new_plan(stated: dict[str, Any], ranks: int) -> Plan:
    return Plan(build_config(stated, ranks), awaiting_set_size=awaiting_set_size(stated))


def _check_may_restart(folder: RunFolder, config: Config, warn: Callable[[str], None]) -> None:
    """Only a run that was killed before its first checkpoint starts again by itself."""
    if folder.has_saved(config):
        raise UserError(
            f"{folder.path} has been trained, but {folder.path / 'checkpoints'} holds no checkpoint. "
            "Put them back to continue it, or start a new run in another folder"
        )
    if history := folder.metrics():
        warn(
            f"{folder.path} reached step {history[-1]['step']} without a checkpoint, so it starts again from step 0. "
            "What it had logged moves to a sub-folder, attempt"
        )


def _users_settings(request: Request) -> dict[str, Any]:
    """Those that no preset gave."""
    return read_users_settings(request.source or "") | request.overrides


def _without_presets(
    stated: dict[str, Any], own: dict[str, Any], saved: dict[str, Any], version: str, warn: Callable[[str], None]
) -> dict[str, Any]:
    """Presets change between versions, and the command that started a run must still continue it."""
    own = {key: value for key, value in stated.items() if key in own or key == "train.steps"}
    changed = [key for key, value in without_derived(stated).items() if key not in own and saved.get(key) != value]
    if changed:
        kept = ", ".join(f"{key} = {toml_value(saved.get(key, DEFAULTS.get(key)))}" for key in changed)
        warn(f"this run began with fastmcl {version}, and keeps its own settings where the preset differs: {kept}")
    return own


def _resumed(
    request: Request, stated: dict[str, Any], folder: RunFolder, ranks: int, warn: Callable[[str], None]
) -> Plan:
    if not folder.is_run():
        raise UserError(f"{folder.path} is not a run, and is not empty; choose another folder")
    checkpoint, damaged = folder.newest_checkpoint(warn)
    if checkpoint is not None and not folder.config_file.exists():
        saved = checkpoint.config.flat() | values_after(folder.changes())
    else:
        saved = folder.settings()
    own = _users_settings(request)
    if checkpoint is None:
        _check_may_restart(folder, build_config(saved, ranks), warn)
        if request.source is not None:
            return _new_plan(stated, ranks)  # The run starts again as it is now described.
        return Plan(build_config(saved | without_derived(stated), ranks))
    if checkpoint.is_snapshot():
        raise UserError(f"step {checkpoint.step} of {folder.path} is a snapshot; --init-from starts a new run from it")
    if saved.get("train.init_from"):  # These may have come from that file, which need not be there any more.
        stated = {key: value for key, value in stated.items() if key not in (*SHAPE_KEYS, *FINE_TUNING) or key in own}
    if request.source is not None:
        if "train.steps" not in own:  # A preset may extend a run, but does not cut an extension short.
            stated["train.steps"] = max(saved.get("train.steps", 0), stated.get("train.steps", 0))
        first = checkpoint.config.flat() | values_before(checkpoint.changes)
        stated = without_first_values(stated, saved, first, warn)
        if checkpoint.started_by != __version__:
            stated = _without_presets(stated, own, saved, checkpoint.started_by, warn)
    # What was derived at the start stays, whatever the rank count is now.
    stated = without_derived(stated)
    latest = build_config(saved | stated, ranks)
    check_conflicts(checkpoint, latest, {key for key in stated if key not in own and stated[key] != saved.get(key)})
    config, changes = changes_from(checkpoint, latest, folder.changes())
    given = tuple(change.setting for change in changes if change.step == checkpoint.step)
    return Plan(config, checkpoint, damaged, changes=changes, given=given)


def _with_source(plan: Plan, request: Request, stated: dict[str, Any], ranks: int, warn: Callable[[str], None]) -> Plan:
    """An NVIDIA snapshot's shape takes the place of the preset's, and gives way to the user's own settings."""
    path = Path(plan.config.train.init_from)
    if not path.exists():
        raise UserError(f"--init-from: {path} does not exist")
    source, config, own = open_checkpoint(path, warn), plan.config, _users_settings(request)
    if request.source is None:  # A run that starts again has its settings already.
        return replace(plan, source=source)
    theirs, fitting = source.config.flat(), dict(FINE_TUNING)
    if is_nvidia_snapshot(path):
        if config.model.kind != source.config.model.kind:
            raise UserError(f"--init-from: {path} holds StyleGAN2, not {config.model.kind}; use the preset photos")
        shape = {key: theirs[key] for key in SHAPE_KEYS}
        shape["model.conditional"] |= config.model.conditional  # A preset with classes keeps them.
        config = build_config(stated | shape | own, ranks)
    elif source.config.model.kind == config.model.kind == "stylegan2":
        fitting |= {key: theirs[key] for key in WIDTH_KEYS}
    elif source.config.model.kind == config.model.kind == "dcgan":
        # The quick presets differ in these, and the source's generator would not fit without its own.
        fitting["model.latent"] = theirs["model.latent"]
        fitting["model.last_bias"] = theirs["model.last_bias"] or config.model.last_bias
    config = build_config(config.flat() | {key: value for key, value in fitting.items() if key not in own})
    return replace(plan, config=config, source=source)


def _given(request: Request, stated: dict[str, Any], ranks: int) -> tuple[str, ...]:
    """The user's own settings, less those that the preset would have given or derived anyway."""
    preset, own = read_presets_settings(request.source or ""), _users_settings(request)
    derived = {key: "auto" for key in DERIVABLE_KEYS if preset.get(key) == "auto"}
    chosen, usual = (build_config(settings, ranks).flat() for settings in (stated, stated | derived))
    usual = DEFAULTS | preset | {key: usual[key] for key in derived}
    return tuple(key for key in own if chosen[key] != usual.get(key))


def check_plan_learns(plan: Plan, warn: Callable[[str], None]) -> None:
    check_learning(build_config(plan.config.flat() | values_after(plan.changes)), plan.checkpoint, warn)


def make_plan(request: Request, folder: RunFolder, ranks: int, warn: Callable[[str], None]) -> Plan:
    stated = ({} if request.source is None else read_settings(request.source)) | request.overrides
    if request.default_name or folder.is_vacant():
        if request.source is None:
            raise UserError(f"there is no run in {folder.path} to resume; name a preset to start one")
        check_output(folder.path)
        plan = _new_plan(stated, ranks)
    elif request.resume is None:
        raise UserError(f"{folder.path} already exists. Continue it with --resume, or choose another --out")
    else:
        plan = _resumed(request, stated, folder, ranks, warn)

    if plan.checkpoint is None and plan.config.train.init_from:
        plan = _with_source(plan, request, stated, ranks, warn)
    if plan.checkpoint is None:
        plan = replace(plan, given=_given(request, stated, ranks))
    check_batches(plan.config, ranks)
    if task_for(plan.config).is_built_in:
        check_plan_learns(plan, warn)
    if not request.datasets:  # Otherwise the paths come when those have been read.
        check_data_path(plan.config)
    return plan


def check_plan_fits(plan: Plan, folder: RunFolder, tuning: Tuning, ranks: int) -> None:
    """The memory, the disk and, where the settings alone decide its shape, the generator of `--init-from`."""
    config = plan.config
    if shapes_need_data(config) and not task_for(config).family.tuned:
        return  # Its builder is owed the data's true shapes.
    sizes = measure(config)
    check_memory(config, sizes, tuning, ranks)
    check_disk(config, sizes, folder, plan.step)
    if plan.source is not None and not shapes_need_data(config):
        check_generator_fits(config, smallest_shapes(config), plan.source)
