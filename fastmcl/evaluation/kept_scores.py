"""A run's evaluations/ folder, where `fastmcl eval` leaves its scores. Training never writes there."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fastmcl.data.cache import cache_key
from fastmcl.files import locked, write_atomically
from fastmcl.runs.folder import RunFolder, is_shared

FOLDER = "evaluations"
LogMark = tuple[int, float]
"""The step and seconds of a line in metrics.jsonl. A resume that undoes the step takes the line away."""


class KeptScores(BaseModel):
    step: int
    data: str
    """The real dataset, in words that hold no path."""
    data_digest: str
    reverse: bool
    method: dict[str, Any]
    scores: dict[str, int | float]
    per_class: dict[str, dict[str, int | float]] = {}
    last_log: LogMark | None
    """The run's last log up to that step, when the scoring began."""

    def comparison(self) -> str:
        """Equal for results that may be compared."""
        return json.dumps([self.data_digest, self.reverse, self.method], sort_keys=True)


def owning_run(path: Path) -> RunFolder | None:
    """The run that `path` is, or that keeps it as a checkpoint or a snapshot."""
    return RunFolder(path) if path.is_dir() and not is_shared(path) else RunFolder.owning(path)


def _log_marks(run: RunFolder) -> list[LogMark]:
    return [(record["step"], record["seconds"]) for record in run.metrics()]


def last_log(run: RunFolder, step: int) -> LogMark | None:
    return max((mark for mark in _log_marks(run) if mark[0] <= step), default=None)


def keep(run: RunFolder, kept: KeptScores, generator_digest: str, closest_pairs: bytes | None) -> list[Path]:
    """It replaces only the same scores of the same generator, by the same method against the same dataset."""
    key = cache_key([kept.comparison(), generator_digest, sorted(kept.scores)])[:12]
    path = run.path / FOLDER / f"step-{kept.step:010d}-{key}.json"
    files = {} if closest_pairs is None else {path.with_suffix(".png"): closest_pairs}
    files[path] = (json.dumps(kept.model_dump(), indent=1) + "\n").encode()
    with locked(path.with_name(".lock")):
        for file, content in files.items():
            write_atomically(file, content)
    return [*files]


def read_kept(run: RunFolder, warn: Callable[[str], None]) -> dict[Path, KeptScores]:
    """By step. Those of steps that a resume has undone stay on the disk, and are left out."""
    marks, found = set(_log_marks(run)), {}
    for path in sorted((run.path / FOLDER).glob("step-*.json")):
        try:
            kept = KeptScores.model_validate(json.loads(path.read_bytes()))
        except (OSError, ValueError):
            warn(f"{path} cannot be read as scores, and is left out")
            continue
        if kept.last_log is None or kept.last_log in marks:
            found[path] = kept
        else:
            warn(f"{path} is of a step that the run has since undone, and is left out")
    return found
