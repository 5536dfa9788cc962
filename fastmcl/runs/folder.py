"""The folder that a run writes: its lock, config, metrics, checkpoints and snapshots."""

import dataclasses
import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import Timeout

from fastmcl.config import Config
from fastmcl.config.data import READING_KEYS
from fastmcl.config.load import read_settings, to_toml, with_settings
from fastmcl.config.local_paths import is_withheld, without_local_paths
from fastmcl.errors import UserError
from fastmcl.files import explaining, locked, partial_name, unused_name, write_atomically
from fastmcl.runs import metrics_file
from fastmcl.runs.changes import Change, read_changes, values_after, write_changes
from fastmcl.runs.checkpoint import Checkpoint, DamagedCheckpoint
from fastmcl.runs.migrate import migrated_record, migrated_settings, saved_without_a_mark
from fastmcl.runs.nvidia import is_nvidia_snapshot, load_nvidia_snapshot
from fastmcl.runs.shared import WEIGHTS, load_shared
from fastmcl.runs.snapshots import thinned

LOCK_PATIENCE_SECONDS = 3
"""The ranks of a killed launcher need a moment to notice, save and exit."""
STEP_PATTERN = f"step-{'[0-9]' * 10}"
KEPT_NAMES = (
    "config.toml", "config-edited*.toml", "metrics.jsonl", "metrics-undone.jsonl", "real.png", ".lock", ".saved",
    "best.safetensors", "best*.damaged", "best-step-*.safetensors", "samples", f"samples/{STEP_PATTERN}.png",
    "checkpoints", "checkpoints/*", "snapshots", "snapshots/*", "tensorboard", "tensorboard/*",
    "attempt", "attempt/*", "attempt-[0-9]*", "evaluations", "evaluations/*", "changes.jsonl",
)  # fmt: skip
OWN_VALUE = r'("(\\.|[^"\\])*"|[\w.+-]++)'
OWN_CONFIG_LINE = rf"|\[[\w.]+\]|\w+ = ({OWN_VALUE}|\[({OWN_VALUE}(, )?)*\])"
PLACES = ("data.path", "data.target", "data.cache", "eval.", *READING_KEYS)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.changes_file = path / "changes.jsonl"
        self.best_checkpoint = path / "best.safetensors"
        self.samples = path / "samples"
        self.real_grid = path / "real.png"
        self._checkpoints, self._snapshots = path / "checkpoints", path / "snapshots"
        self._lock_file, self._saved_mark = path / ".lock", path / ".saved"

    @staticmethod
    def unused(name: str) -> "RunFolder":
        """runs/NAME, or else the first free one of runs/NAME-2, runs/NAME-3 and so on."""
        paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return RunFolder(next(path for path in paths if not os.path.lexists(path)))

    @staticmethod
    def owning(file: Path) -> "RunFolder | None":
        """The run that keeps this file, as a checkpoint or a snapshot."""
        whole = file.resolve()
        return next((run for run in map(RunFolder, whole.parents[:2]) if run.keeps(whole) and run.is_run()), None)

    @staticmethod
    def create_unused(name: str) -> "RunFolder":
        """Only one process can make a folder, so runs that start together get one each."""
        while True:
            folder = RunFolder.unused(name)
            with explaining("create", folder.path):
                folder.path.parent.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    folder.path.mkdir()
                    return folder

    def is_vacant(self) -> bool:
        """Absent, empty, or holding only what a run killed in its first instant leaves."""
        if not self.path.is_dir():
            return not self.path.exists()
        with explaining("list", self.path):
            return set(self.path.iterdir()) <= {self._lock_file, partial_name(self.config_file)}

    def is_run(self) -> bool:
        """Whether fastmcl made this folder. A config.toml alone could be anyone's."""
        if self.checkpoints():
            return True
        return (self._lock_file.exists() or self.real_grid.exists()) and self._has_own_config()

    def _has_own_config(self, verbatim: bool = False) -> bool:
        """Whether config.toml states every kind of setting, as a run's does and, if `verbatim`, nothing besides."""
        try:
            lines = self.config_file.read_text(encoding="utf-8").splitlines()
        except (OSError, ValueError):
            return False
        if verbatim and not all(re.fullmatch(OWN_CONFIG_LINE, line) for line in lines):
            return False
        return {"[data]", "[model]", "[loss]", "[schedule]", "[train]", "[engine]"} <= set(lines)

    def keeps(self, path: Path) -> bool:
        """Whether `path`, which lies in this folder, has a name that a run writes or may yet write."""
        name = path.relative_to(self.path).as_posix().lower()
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in KEPT_NAMES)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees this lock when its holder dies, so a killed job never blocks the next."""
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._lock_file, LOCK_PATIENCE_SECONDS))
            except Timeout:
                raise UserError(f"another run is writing to {self.path}") from None
            yield

    def remove_if_vacant(self) -> None:
        """Undo `locked`, for a new run that failed before it wrote anything."""
        with suppress(OSError):
            if self.is_vacant():
                self._lock_file.unlink(missing_ok=True)
                self.path.rmdir()

    def begin(self, config: Config, step: int, damaged: list[Path], changes: Sequence[Change] = ()) -> None:
        """Make the folder agree with a run that stands at `step`. What does not is moved aside, never erased."""
        with explaining("tidy", self.path):
            if step == 0 and self.metrics():
                self._set_attempt_aside()
            if self.config_file.exists() and not self._has_own_config(verbatim=True):
                write_atomically(unused_name(self.path / "config-edited.toml"), self.config_file.read_bytes())
            for path in damaged:
                path.replace(unused_name(path.with_suffix(".damaged")))
            for path in self.path.glob("**/.*.partial"):
                if self.keeps(path.with_name(path.stem[1:])):
                    path.unlink()
        if changes or self.changes_file.exists():
            write_changes(self.changes_file, changes)
        latest = with_settings(config, values_after(changes))
        write_atomically(self.config_file, to_toml(latest).encode())
        metrics_file.cut_back(self.metrics_file, step, self.path / "metrics-undone.jsonl")

    def _set_attempt_aside(self) -> None:
        """The run starts again, perhaps with other settings. The metrics go last, since they mark an attempt."""
        attempt = unused_name(self.path / "attempt")
        write_atomically(attempt / self.config_file.name, self.config_file.read_bytes())
        for path in (self.samples, self._snapshots, self.metrics_file):
            if path.exists():
                path.replace(attempt / path.name)

    def settings(self) -> dict[str, Any]:
        """What config.toml says."""
        return migrated_settings(read_settings(self.config_file))

    def changes(self) -> list[Change]:
        return read_changes(self.changes_file)

    def metrics(self) -> list[dict[str, Any]]:
        return [*map(migrated_record, metrics_file.read_records(self.metrics_file))]

    def log(self, record: dict[str, Any]) -> None:
        metrics_file.append_record(self.metrics_file, record)

    def log_scores(self, step: int, scores: dict[str, Any]) -> None:
        metrics_file.add_scores(self.metrics_file, step, scores)

    def sample_file(self, step: int) -> Path:
        return self.samples / f"step-{step:010d}.png"

    def checkpoint_file(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:010d}.safetensors"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._checkpoints.glob(f"{STEP_PATTERN}.safetensors"))

    def snapshots(self) -> list[Path]:
        """Oldest first."""
        return sorted(self._snapshots.glob(f"{STEP_PATTERN}.safetensors"))

    def has_saved(self, config: Config) -> bool:
        """Whether the run ever had a checkpoint."""
        return (
            self._saved_mark.exists() or self.best_checkpoint.exists() or saved_without_a_mark(config, self.metrics())
        )

    def save(self, checkpoint: Checkpoint) -> None:
        """Old checkpoints go only once the new one, and the metrics up to it, are on the disk."""
        with suppress(UserError):  # The next log reports it, and the checkpoint matters more.
            metrics_file.sync(self.metrics_file)
        checkpoint.save(self.checkpoint_file(checkpoint.step))
        with explaining("tidy", self.path):
            self._saved_mark.touch()
            for path in self.checkpoints()[: -checkpoint.config.train.keep_checkpoints]:
                path.unlink()

    def save_snapshot(self, checkpoint: Checkpoint) -> None:
        """Add the checkpoint's generator to the series, and thin that to `train.keep_snapshots`."""
        most = checkpoint.config.train.keep_snapshots
        if most == 0:
            return
        checkpoint.generator_only().save(self._snapshots / f"step-{checkpoint.step:010d}.safetensors")
        by_step = {step_of(path): path for path in self.snapshots()}
        for step in by_step.keys() - thinned(list(by_step), most):
            with explaining("remove", by_step[step]):
                by_step[step].unlink()

    def at_step(self, step: int) -> Checkpoint:
        """The checkpoint of that step, or else its snapshot."""
        by_step = {step_of(path): path for path in (*self.snapshots(), *self.checkpoints())}
        if step not in by_step and self.best_checkpoint.exists():
            by_step.setdefault(Checkpoint.load(self.best_checkpoint).step, self.best_checkpoint)
        if step not in by_step:
            kept = ", ".join(map(str, sorted(by_step))) or "none"
            raise UserError(f"{self.path} keeps nothing of step {step}; it has the steps: {kept}")
        return Checkpoint.load(by_step[step])

    def newest_checkpoint(self, warn: Callable[[str], None]) -> tuple[Checkpoint | None, list[Path]]:
        """The newest whole checkpoint, and the damaged ones that are newer."""
        damaged: list[Path] = []
        for path in reversed(self.checkpoints()):
            try:
                return Checkpoint.load(path), damaged
            except DamagedCheckpoint as error:
                warn(f"{error}; trying the one before it")
                damaged.append(path)
        if damaged:
            raise UserError(f"every checkpoint in {self.path} is damaged")
        return None, damaged


def _with_places(checkpoint: Checkpoint, file: Path, warn: Callable[[str], None]) -> Checkpoint:
    """With the local paths that a config gives. The data may have moved, and the scoring changed, since the step."""
    if not file.is_file():
        return checkpoint
    saved = checkpoint.config.flat()
    local = {key for key, value in without_local_paths(saved).items() if is_withheld(value)}
    try:
        now = {key: value for key, value in read_settings(file).items() if key in local or key.startswith(PLACES)}
        return dataclasses.replace(checkpoint, config=with_settings(checkpoint.config, now))
    except UserError as error:  # Sampling needs none of it.
        warn(f"the paths in {file} cannot be used: {error}")
        return checkpoint


def is_shared(path: Path) -> bool:
    """Whether it is a folder that `export` wrote."""
    return os.path.isfile(path / WEIGHTS) and not RunFolder(path).is_run()  # noqa: PTH113  Path's own may raise.


def open_checkpoint(path: Path, warn: Callable[[str], None], step: int | None = None) -> Checkpoint:
    """A checkpoint, a shared model, an NVIDIA snapshot, or what a run keeps of `step`, by default its newest.

    Its local paths come from its run's config.toml, or for a lone NAME.safetensors from NAME.toml.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if path.is_dir() and not is_shared(path):
        folder = RunFolder(path)
        checkpoint = folder.newest_checkpoint(warn)[0] if step is None else folder.at_step(step)
        if checkpoint is None:
            raise UserError(f"{path} is not a run with a checkpoint")
        return _with_places(checkpoint, folder.config_file, warn)
    load = load_shared if path.is_dir() else load_nvidia_snapshot if is_nvidia_snapshot(path) else Checkpoint.load
    found = load(path)
    if step is not None and step != found.step:
        raise UserError(f"{path} holds step {found.step}; --step {step} needs the run's folder")
    if path.is_dir():
        return found
    run = RunFolder.owning(path)
    return _with_places(found, path.with_suffix(".toml") if run is None else run.config_file, warn)
