"""Telling the user what became of a dataset's files, in a few lines however many there are."""

import csv
import struct
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fastmcl.errors import UserError
from fastmcl.files import explaining

MAX_NAMED = 10

Progress = Callable[[int, int], None]
"""Takes how many are done, and how many there are."""


def no_progress(done: int, total: int) -> None:
    pass


@dataclass
class LoadReport:
    lines: list[str] = field(default_factory=list)
    """What was taken, converted and passed over."""
    warnings: list[str] = field(default_factory=list)
    """What the user may want to put right."""
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Black and white, for each type of value."""

    def __add__(self, other: "LoadReport") -> "LoadReport":
        return LoadReport(self.lines + other.lines, self.warnings + other.warnings)

    def add(self, heading: str, text: str) -> None:
        self.lines.append(f"{heading:<7} {text}")

    def taken(self, text: str) -> None:
        """The first line, though it is the last to be known."""
        self.lines.insert(0, f"read    {text}")

    def skip(self, reasons: Sequence[str], rest: str = "") -> None:
        """Each reason is "name: cause". `rest` says where those past the first few can be found."""
        self.warnings += [f"skipped {reason}" for reason in reasons[:MAX_NAMED]]
        if len(reasons) > MAX_NAMED:
            self.warnings.append(f"skipped {len(reasons) - MAX_NAMED:,} more, {len(reasons):,} in all{rest}")


def check_skipped(reasons: list[str], count: int, limit: float, fault: str) -> None:
    """Refuse a dataset of which too much would be left out."""
    if len(reasons) > limit * count:
        listed = "".join(f"\n  {reason}" for reason in reasons[:MAX_NAMED])
        raise UserError(
            f"at least {len(reasons):,} of the {count:,} images {fault}. data.max_skipped allows a fraction of "
            f"{limit:g}; raise it to train on the rest. The first are:{listed}"
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong with it."""
    try:
        with explaining("read", path):
            yield
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, EOFError, csv.Error, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise UserError(f"cannot read {path}: {error}") from error


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few, and how many more there are."""
    listed = list(names)
    return ", ".join(map(str, listed[:limit])) + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def tally(counts: Counter[str]) -> str:
    return some((f"{count:,} {what}" for what, count in counts.most_common()), MAX_NAMED)
