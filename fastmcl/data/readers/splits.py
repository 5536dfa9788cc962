"""What files' names say of a dataset's division: into train, validation and test, and into numbered shards."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastmcl.data.report import LoadReport, some
from fastmcl.errors import UserError

_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation")
_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(sorted(_WORDS, key=len, reverse=True))})(?![a-z])")
_OF_TOTAL = re.compile(r"(?P<number>\d{1,9})(?P<after>[-_.]of[-_.](?P<total>\d{1,9}))(?P<hash>-[0-9a-f]{8,})?")
_SPARK = re.compile(r"^part-(?P<number>\d{1,9})(?P<hash>-[0-9a-f]{8}-[^.]*)")
_LAST_NUMBER = re.compile(r"(?<!\d)(?P<number>\d{1,9})(?=[^\d]*(\.(h5|hdf5|tar\.bz2))?$)")


def without_split(name: str) -> str:
    return _WORD.sub("*", name)


def split_words(name: str) -> set[str]:
    return {_WORDS[word.lower()] for word in _WORD.findall(name)}


def find_splits(paths: set[str]) -> dict[str, tuple[str, str]]:
    """For each path that lies in a split: the split, and the path with a * for the split's name.

    A name counts only beside its counterpart, so that a class called "train" or "test_tube" stays a class.
    """
    families: dict[tuple[str, str], dict[str, tuple[str, str]]] = defaultdict(dict)
    for path in paths:
        for word in _WORD.finditer(path):
            before, after = path[: word.start()], path[word.end() :]
            # Shards are numbered, and often carry a hash, after the split's name.
            rest_of_name = re.split(r"[/\d]", after)[0].rstrip("-_")
            families[before, rest_of_name][path] = _WORDS[word[0].lower()], f"{before}*{after}"
    found: dict[str, tuple[str, str]] = {}
    for _, family in sorted(families.items(), reverse=True):  # The outermost division has the last word.
        if len({split for split, _ in family.values()}) > 1:
            found |= family
    return found


def choose_split(
    names: list[str], wanted: str, holder: object, report: LoadReport, by_folder: bool = False, noun: str = "files"
) -> list[str]:
    """The names in the wanted split, or all of them if the dataset is not divided."""
    places = [posixpath.dirname(name) for name in names] if by_folder else names
    found = find_splits(set(places))
    if not found and wanted not in ("train", "all"):
        report.warnings.append(f'data.split is "{wanted}", but {holder} is not divided, so all of it is taken')
    if wanted == "all" or not found:
        return names
    splits = [found[place][0] if place in found else "" for place in places]
    counts = Counter(splits)
    outside = [name for name, split in zip(names, splits, strict=True) if not split]
    named = [split for split in counts if split]
    if wanted not in counts:
        raise UserError(f'{holder} has the splits {some(named)}, and no "{wanted}". Set data.split to one, or to "all"')
    if len(outside) > counts[wanted]:
        raise UserError(
            f"{holder} has the splits {some(named)}, but more {noun} lie outside them ({some(outside, 3)}). "
            'Give the path of one split, or set data.split = "all"'
        )
    others = ", ".join(f"{split} ({counts[split]:,})" for split in named if split != wanted)
    report.add("split", f'{wanted}; left out the {noun} of {others}, which data.split = "all" takes too')
    if outside:
        report.warnings.append(f"left out what is in no split: {some(outside)}")
    return [name for name, split in zip(names, splits, strict=True) if split == wanted]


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


def note_missing_shards(names: list[str], holder: object, report: LoadReport, total: int = 0) -> None:
    """`total` is for a published dataset whose shards are known to run from 1 to that."""
    for family, written in _families(names).items():
        expected = range(1, total + 1) or _expected(family, written) or range(0)
        if count := len(expected) - len({number for number in map(int, written) if number in expected}):
            named = list(itertools.islice(_missing(family, written, expected), 5))
            more = f" and {count - len(named):,} more" if count > len(named) else ""
            report.warnings.append(f"{holder} lacks {count:,} of {len(expected):,} shards: {', '.join(named)}{more}")
