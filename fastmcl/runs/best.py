"""best.safetensors, which gives way only to a checkpoint that scores better by the same method."""

from collections.abc import Callable
from typing import Any

from fastmcl.files import explaining, unused_name
from fastmcl.runs.checkpoint import Checkpoint, DamagedCheckpoint
from fastmcl.runs.folder import RunFolder

SMALL_SET = 5000
"""In samples. It is above any built-in network's count of features, up to which a covariance is singular."""


def ranking_score(scores: dict[str, Any]) -> str:
    """The score by which the lowest is the best: KID for a small dataset of images, and else the Fréchet distance."""
    if "kernel_distance" not in scores:
        return "distance"
    fewest = min(scores["method"][count] for count in ("generated_count", "real_count"))
    return "kernel_distance" if fewest < SMALL_SET else "distance"


class BestCheckpoint:
    def __init__(self, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._path = folder.best_checkpoint
        self._scores: dict[str, Any] = {}
        self._rescored_step: int | None = None
        """The file's step, while it holds the winner of another method."""
        if self._path.exists():
            try:
                self._scores = Checkpoint.load(self._path).scores
            except DamagedCheckpoint as error:
                warn(f"{error}; the next score will take its place")
                with explaining("rename", self._path):
                    self._path.replace(unused_name(self._path.with_suffix(".damaged")))

    def make_comparable(self, scores: dict[str, Any], score: Callable[[Checkpoint], dict[str, Any]]) -> None:
        """Score the kept checkpoint again if `scores` come from another method than its own."""
        is_comparable = self._scores.get("method") == scores["method"] and ranking_score(scores) in self._scores
        if self._path.exists() and not is_comparable:
            kept = Checkpoint.load(self._path)
            self._scores, self._rescored_step = score(kept), kept.step

    def offer(self, checkpoint: Checkpoint) -> None:
        by = ranking_score(checkpoint.scores)
        if self._scores and not checkpoint.scores[by] < self._scores[by]:
            return
        if self._rescored_step is not None:  # By its own method it may still be the best.
            aside = unused_name(self._path.with_stem(f"best-step-{self._rescored_step:010d}"))
            with explaining("rename", self._path):
                self._path.replace(aside)
        checkpoint.save(self._path)
        self._scores, self._rescored_step = checkpoint.scores, None
