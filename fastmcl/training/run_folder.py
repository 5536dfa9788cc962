"""The folder that a run writes: its lock, config, metrics and checkpoints."""

import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fastmcl.config import Config
from fastmcl.config_files import to_toml
from fastmcl.errors import UserError
from fastmcl.files import explaining, partial_name, write_atomically
from fastmcl.training.checkpoint import Checkpoint, DamagedCheckpoint

LOCK_PATIENCE_SECONDS = 3
"""The ranks of a killed launcher need a moment to notice and exit."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config_file = path / "config.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.best_checkpoint = path / "best.safetensors"
        self.samples = path / "samples"
        self._lock_file = path / ".lock"

    @staticmethod
    def unused(name: str) -> "RunFolder":
        """runs/NAME, or else the first free one of runs/NAME-2, runs/NAME-3 and so on."""
        paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        return RunFolder(next(path for path in paths if not path.exists()))

    def is_vacant(self) -> bool:
        """Absent, empty, or holding only what a run killed in its first instant leaves."""
        if not self.path.is_dir():
            return not self.path.exists()
        with explaining("list", self.path):
            return set(self.path.iterdir()) <= {self._lock_file, partial_name(self.config_file)}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees this lock when its holder dies, so a killed job never blocks the next."""
        with explaining("write", self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock_file.open("a")
        with file:
            deadline = time.monotonic() + LOCK_PATIENCE_SECONDS
            with explaining("lock", self._lock_file):
                while True:
                    try:
                        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        break
                    except (BlockingIOError, PermissionError):
                        if time.monotonic() > deadline:
                            raise UserError(f"another run is writing to {self.path}") from None
                        time.sleep(0.1)
            yield

    def begin(self, config: Config, step: int, damaged: list[Path]) -> None:
        """Make the folder agree with a run that stands at `step`."""
        write_atomically(self.config_file, to_toml(config).encode())
        kept = [json.dumps(record) + "\n" for record in self.metrics() if record["step"] <= step]
        write_atomically(self.metrics_file, "".join(kept).encode())
        with explaining("tidy", self.path):
            for path in damaged:
                path.replace(path.with_suffix(".damaged"))
            for path in self.path.glob("**/.*.partial"):
                path.unlink()

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines. A kill can tear the last, and a power cut can leave noise."""
        if not self.metrics_file.exists():
            return []
        with explaining("read", self.metrics_file):
            lines = self.metrics_file.read_bytes().splitlines()
        records = []
        for line in lines:
            try:
                records.append(json.loads(line))
            except ValueError:
                continue
        return [record for record in records if isinstance(record, dict) and "step" in record]

    def log(self, record: dict[str, Any]) -> None:
        with explaining("write", self.metrics_file), self.metrics_file.open("a") as file:
            file.write(json.dumps(record) + "\n")

    def sample_file(self, step: int) -> Path:
        return self.samples / f"step-{step:010d}.png"

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted((self.path / "checkpoints").glob(f"step-{'[0-9]' * 10}.safetensors"))

    def save(self, checkpoint: Checkpoint) -> None:
        """Old checkpoints go only once the new one, and the metrics up to it, are on the disk."""
        with explaining("write", self.metrics_file), self.metrics_file.open("a") as file:
            os.fsync(file.fileno())
        checkpoint.save(self.path / "checkpoints" / f"step-{checkpoint.step:010d}.safetensors")
        for path in self.checkpoints()[: -checkpoint.config.train.keep_checkpoints]:
            with explaining("remove", path):
                path.unlink()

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


def open_checkpoint(path: Path, warn: Callable[[str], None]) -> Checkpoint:
    """A checkpoint file, or a run's newest."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    checkpoint = RunFolder(path).newest_checkpoint(warn)[0] if path.is_dir() else Checkpoint.load(path)
    if checkpoint is None:
        raise UserError(f"{path} is not a run with a checkpoint")
    return checkpoint
