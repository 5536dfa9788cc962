"""What a shell, the option parser and the terminal do for a command, for the same call from Python."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral
from os import PathLike
from os.path import expanduser
from pathlib import Path

from fastmcl.data.report import Progress, no_progress
from fastmcl.errors import UserError

AnyPath = str | PathLike[str]
LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Feedback:
    """Where a call's warnings and progress go."""

    warn: Callable[[str], None] = warnings.warn
    progress: Callable[[str], Progress] = lambda activity: no_progress
    """From an activity's name to the function that is told how far it has come."""
    wrote: Callable[[Path], None] = lambda path: None
    """Told of each file that `eval` writes."""

    def warn_all(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.warn(line)


QUIET = Feedback()
"""Python's warnings, and no progress."""


def whole_number(name: str, value: object, least: int, most: int = LARGEST) -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise UserError(f"{name} must be from {least:,} to {most:,}, and a whole number; got {value!r}")
    return int(value)


def user_path(path: AnyPath) -> Path:
    if not isinstance(path, str | PathLike) or path == "":
        raise UserError(f"expected a path; got {path!r:.60}")
    return Path(expanduser(path))  # noqa: PTH111  Path's own raises on a name such as ~old.png.


def optional_path(path: AnyPath | None) -> Path | None:
    return None if path is None else user_path(path)
