"""Numbered files that make one dataset, and the numbers that are missing among them."""

import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastmcl.data.account import Account
from fastmcl.data.splits import without_split

_OF_TOTAL = re.compile(r"(?P<number>\d{1,9})(?P<after>[-_.]of[-_.](?P<total>\d{1,9}))(?P<hash>-[0-9a-f]{8,})?")
_SPARK = re.compile(r"^part-(?P<number>\d{1,9})(?P<hash>-[0-9a-f]{8}-[^.]*)")
_LAST_NUMBER = re.compile(r"(?<!\d)(?P<number>\d{1,9})(?=[^\d]*(\.(h5|hdf5|tar\.bz2))?$)")


class _Family(NamedTuple):
    before: str
    after: str
    total: int
    """Zero unless the names state it."""


def _families(names: Iterable[str]) -> dict[_Family, list[str]]:
    """The shards' numbers as they are written, by what the names have in common."""
    families = defaultdict(list)
    for name in names:
        base = posixpath.basename(name)
        found = _OF_TOTAL.search(base) or _SPARK.search(base) or _LAST_NUMBER.search(base)
        if found and base[found.start() - 1 :].lower() not in ("h5", "f5"):
            parts = found.groupdict("")
            before = name[: len(name) - len(base) + found.start("number")]
            after = parts.get("after", "") + ("-*" if parts.get("hash") else "") + base[found.end() :]
            families[_Family(before, after, int(parts.get("total", 0)))].append(parts["number"])
    return families


def _expected(family: _Family, written: list[str]) -> range | None:
    """None for numbers that lie too far apart to be counting, such as sizes or dates."""
    numbers = set(map(int, written))
    low, high = min(numbers), max(numbers)
    if family.total:
        first = int(low > 0 and high == family.total)
        return range(first, first + family.total)
    is_padded = len(numbers) > 1 and any(len(text) > 2 and text[0] == "0" for text in written)
    for first in (min(low, 1), low):
        if high - first < (100 if is_padded else 2) * len(numbers) and len(numbers) > 1:
            return range(first, high + 1)
    return None


def are_shards(names: list[str]) -> bool:
    """Whether the files differ only in their number and their split."""
    families = _families(names)
    kinds = {without_split(family.before + re.sub(r"\d+", "", family.after)) for family in families}
    are_counted = all(_expected(*family) or family[1][0].strip("0") in ("", "1") for family in families.items())
    return sum(map(len, families.values())) == len(names) and len(kinds) == 1 and are_counted


def _missing(family: _Family, written: list[str], expected: range) -> Iterator[str]:
    present, width = set(map(int, written)), min(map(len, written))
    return (f"{family.before}{number:0{width}}{family.after}" for number in expected if number not in present)


def note_missing_shards(names: list[str], holder: object, account: Account, total: int = 0) -> None:
    """`total` is for a published dataset whose shards are known to run from 1 to that."""
    for family, written in _families(names).items():
        expected = range(1, total + 1) or _expected(family, written) or range(0)
        if count := len(expected) - len({number for number in map(int, written) if number in expected}):
            named = list(itertools.islice(_missing(family, written, expected), 5))
            more = f" and {count - len(named):,} more" if count > len(named) else ""
            account.warnings.append(f"{holder} lacks {count:,} of {len(expected):,} shards: {', '.join(named)}{more}")
