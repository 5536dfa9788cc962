"""How a run talks to whoever is watching."""

from collections.abc import Callable
from typing import Any

from fastmcl.config import Config
from fastmcl.data.load import Samples
from fastmcl.training.profiling import Profile
from fastmcl.training.trained import TrainedRun

Scorer = Callable[[TrainedRun], dict[str, Any]]
"""Returns scores by name. The lowest "distance" marks the best checkpoint."""
ScorerFactory = Callable[[Config, Samples, Any], Scorer]


class Observer:
    """Hears nothing, as on every rank but the first."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def busy(self, activity: str) -> None:
        """Something slow, such as compiling, has begun."""

    def decoding(self, done: int, total: int) -> None: ...

    def profiled(self, profile: Profile) -> None: ...

    def stepped(self, step: int, total: int) -> None: ...

    def logged(self, record: dict[str, Any]) -> None: ...
