"""What a `train` command asks for, and whether its folder allows that. Nothing here writes."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastmcl import __version__
from fastmcl.config import Config
from fastmcl.config.load import Stated, read_stated, toml_value, validate, with_settings
from fastmcl.config.resolve import auto_keys, build_config, derive, resolve, without_auto
from fastmcl.config.schema import defaults
from fastmcl.data.load import typical_side
from fastmcl.engine.config import EngineConfig
from fastmcl.errors import UserError
from fastmcl.models.registry import FAMILIES
from fastmcl.runs.changes import Change, values_after, values_before
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder, open_checkpoint
from fastmcl.runs.nvidia import SHAPE_KEYS, is_nvidia_snapshot
from fastmcl.runs.outputs import check_output
from fastmcl.runs.shared import fetched
from fastmcl.tasks.own_terms import check_terms
from fastmcl.tasks.real_data import check_data_path, shapes_need_data, smallest_shapes
from fastmcl.tasks.task import task_for
from fastmcl.training.assemble import check_batches
from fastmcl.training.preflight import check_disk, check_memory, measure
from fastmcl.training.resume import changes_from, check_conflicts, check_learning, without_first_values
from fastmcl.training.transfer import check_generator_fits
from fastmcl.training.unused_settings import check_sections_used

Warn = Callable[[str], None]
LENGTH_KEYS = ("train.steps", "schedule.steps")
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
    auto: tuple[str, ...] = ()
    """A new run's "auto" settings. Until its data has been counted, `config` holds their forecast."""
    checkpoint: Checkpoint | None = None
    damaged: list[Path] = field(default_factory=list)
    source: Checkpoint | None = None
    """What `--init-from` names, for a run that starts at step 0."""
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


def _open_source(settings: dict[str, Any], warn: Warn) -> Checkpoint | None:
    if not settings.get("train.init_from"):
        return None
    name = with_settings(Config(), {"train.init_from": settings["train.init_from"]}).train.init_from
    if not (path := fetched(Path(name))).exists():
        raise UserError(f"--init-from: {name} does not exist")
    return open_checkpoint(path, warn)


def _from_source(settings: dict[str, Any], source: Checkpoint) -> dict[str, Any]:
    """What the source of `--init-from` decides in the preset's place: all of an NVIDIA snapshot's shape."""
    ours, theirs, path = defaults() | settings, source.config.flat(), Path(settings["train.init_from"]).expanduser()
    kind, keys = ours["model.kind"], list[str]()
    if is_nvidia_snapshot(path.resolve()):
        if kind != theirs["model.kind"]:
            raise UserError(f"--init-from: {path} holds StyleGAN2, not {kind}; use the preset photos")
        keys += SHAPE_KEYS
    elif kind == theirs["model.kind"]:
        keys += FAMILIES.get(kind, "model.kind").inherited
    # A preset that switches on classes, or a bias, keeps them.
    return FINE_TUNING | {key: theirs[key] for key in keys if ours[key] is not True}


def _length(own: dict[str, Any]) -> dict[str, Any]:
    """The user's minutes take the place of a preset's steps, and the user's steps that of a preset's minutes."""
    if own.get("train.steps", "auto") != "auto":
        return {"train.minutes": 0.0}
    return dict.fromkeys(LENGTH_KEYS, "auto") if own.get("train.minutes") else {}


def _new_plan(stated: Stated, request: Request, ranks: int, warn: Warn) -> Plan:
    settings = stated.preset | _length(stated.own) | stated.own
    if (source := _open_source(settings, warn)) and request.source is not None:  # A restart has them already.
        settings |= _from_source(settings, source) | stated.own
    auto = auto_keys(settings)
    config = validate(without_auto(settings))
    if "train.steps" in auto and not config.train.minutes:
        raise UserError('train.steps = "auto" needs --minutes')
    facts = {}
    if "data.size" in auto and (request.datasets or config.data.path or config.data.dataset):
        facts["image_side"] = typical_side(request.datasets.get("data.path", config.data.path), config.data)
    config = resolve(config, auto, ranks, **facts)
    auto = tuple(key for key in auto if key != "data.size")  # The data is decoded at that size, so it is final.
    chosen, usual = config.flat(), defaults() | stated.preset | derive(config, auto_keys(stated.preset), ranks)
    return Plan(config, auto, source=source, given=tuple(key for key in stated.own if chosen[key] != usual.get(key)))


def _check_may_restart(folder: RunFolder, config: Config, warn: Warn) -> None:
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


def _repeated_command(stated: Stated, saved: dict[str, Any], checkpoint: Checkpoint, warn: Warn) -> dict[str, Any]:
    """What counts of a preset or a file on a resume. The command that started a run must always continue it."""
    preset = without_auto(stated.preset)
    preset.pop("train.minutes", None)
    if checkpoint.config.train.minutes:
        preset = {key: value for key, value in preset.items() if key not in LENGTH_KEYS}
    if checkpoint.config.train.init_from:  # These may have come from the source, which need not be there any more.
        inherited = *SHAPE_KEYS, *FINE_TUNING, *task_for(checkpoint.config).family.inherited
        preset = {key: value for key, value in preset.items() if key not in inherited}
    steps = max(saved.get("train.steps", 0), preset.pop("train.steps", 0))  # It may extend a run, but not cut it short.
    first = checkpoint.config.flat() | values_before(checkpoint.changes)
    settings = without_first_values(preset | stated.own, saved, first, warn)
    if checkpoint.started_by != __version__:  # Presets change between versions.
        if changed := [key for key in settings if key not in stated.own and saved.get(key) != settings[key]]:
            kept = ", ".join(f"{key} = {toml_value((defaults() | saved).get(key))}" for key in changed)
            warn(
                f"this run began with fastmcl {checkpoint.started_by}, "
                f"and keeps its own settings where the preset differs: {kept}"
            )
        settings = {key: value for key, value in settings.items() if key in stated.own}
    return {"train.steps": steps} | settings


def _resumed(request: Request, stated: Stated, folder: RunFolder, ranks: int, warn: Warn) -> Plan:
    if not folder.is_run():
        raise UserError(f"{folder.path} is not a run, and is not empty; choose another folder")
    checkpoint, damaged = folder.newest_checkpoint(warn)
    if checkpoint is not None and not folder.config_file.exists():
        saved = checkpoint.config.flat() | values_after(folder.changes())
    else:
        saved = folder.settings()
    if checkpoint is None:
        _check_may_restart(folder, build_config(saved, ranks), warn)
        if request.source is not None:
            return _new_plan(stated, request, ranks, warn)  # The run starts again as it is now described.
        return _new_plan(Stated(saved, without_auto(stated.own)), request, ranks, warn)
    if checkpoint.is_snapshot():
        raise UserError(f"step {checkpoint.step} of {folder.path} is a snapshot; --init-from starts a new run from it")
    # What was derived at the start stays, whatever the rank count is now.
    now = without_auto(stated.own if request.source is None else _repeated_command(stated, saved, checkpoint, warn))
    latest = build_config(saved | now, ranks)
    check_conflicts(checkpoint, latest, {key for key in now if key not in stated.own and now[key] != saved.get(key)})
    config, changes = changes_from(checkpoint, latest, folder.changes())
    given = tuple(change.setting for change in changes if change.step == checkpoint.step)
    return Plan(config, checkpoint=checkpoint, damaged=damaged, changes=changes, given=given)


def check_plan_learns(plan: Plan, warn: Warn) -> None:
    check_learning(with_settings(plan.config, values_after(plan.changes)), plan.checkpoint, warn)


def make_plan(request: Request, folder: RunFolder, ranks: int, warn: Warn) -> Plan:
    stated = Stated({}, {}) if request.source is None else read_stated(request.source)
    if request.overrides.get("train.minutes"):
        if request.overrides.get("train.steps", "auto") != "auto":
            raise UserError("give --minutes or --steps, not both")
        stated = replace(stated, own={key: value for key, value in stated.own.items() if key not in LENGTH_KEYS})
    stated = replace(stated, own=stated.own | request.overrides)
    if request.default_name or folder.is_vacant():
        if request.source is None:
            raise UserError(f"there is no run in {folder.path} to resume; name a preset to start one")
        check_output(folder.path)
        plan = _new_plan(stated, request, ranks, warn)
    elif request.resume is None:
        raise UserError(f"{folder.path} already exists. Continue it with --resume, or choose another --out")
    else:
        plan = _resumed(request, stated, folder, ranks, warn)

    check_batches(plan.config, ranks)
    check_terms(plan.config)
    check_sections_used(plan.config, plan.given)
    if task_for(plan.config).is_built_in:
        check_plan_learns(plan, warn)
    if not request.datasets:  # Otherwise the paths come when those have been read.
        check_data_path(plan.config)
    return plan


def check_plan_fits(plan: Plan, folder: RunFolder, engine_config: EngineConfig, ranks: int) -> None:
    """The memory, the disk and, where the settings alone decide its shape, the generator of `--init-from`."""
    config = plan.config
    if shapes_need_data(config) and not task_for(config).family.tuned:
        return  # Its builder is owed the data's true shapes.
    sizes = measure(config)
    check_memory(config, sizes, engine_config, ranks)
    check_disk(config, sizes, folder, plan.step)
    if plan.source is not None and not shapes_need_data(config):
        check_generator_fits(config, smallest_shapes(config), plan.source)
