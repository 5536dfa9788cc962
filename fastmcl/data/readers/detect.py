"""Which of a path's files are the dataset: their format, their split and their shards. The rest are reported."""

import heapq
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from fastmcl.config.data import DataSettings
from fastmcl.data.cache import cache_folder
from fastmcl.data.old_runs import ReadingRules
from fastmcl.data.readers.containers import TEXT_SUFFIXES, Container, Entry, Folder, is_metadata, suffix_of
from fastmcl.data.readers.reader import FORMATS, DataFiles, Format, NoSamples, Reader
from fastmcl.data.report import LoadReport, counted, some, tally
from fastmcl.errors import UserError

_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "validation")
_WORD = re.compile(rf"(?<![A-Za-z])(?i:{'|'.join(sorted(_WORDS, key=len, reverse=True))})(?![a-z])")
_OF_TOTAL = re.compile(r"(?P<number>\d{1,9})(?P<after>[-_.]of[-_.](?P<total>\d{1,9}))(?P<hash>-[0-9a-f]{8,})?")
_SPARK = re.compile(r"^part-(?P<number>\d{1,9})(?P<hash>-[0-9a-f]{8}-[^.]*)")
_LAST_NUMBER = re.compile(r"(?<!\d)(?P<number>\d{1,9})(?=[^\d]*(\.(h5|hdf5|tar\.bz2))?$)")

MAX_PREVIEWS = 10
PROBED_FILES = 9
MAX_SNIFFED_BYTES = 2**26

Found = dict[Format, DataFiles]


def _refuse(name: str, files: DataFiles) -> NoReturn:
    raise UserError(
        f"{files.paths[0]} is {name}, which fastmcl does not read. Wrap it in a PyTorch Dataset, "
        "and pass that to fastmcl.train(..., data=dataset)"
    )


def _refused(name: str, *suffixes: str, **options: Any) -> Format:
    return Format(name, partial(_refuse, name), suffixes, is_sharded=True, **options)


def _tfrecords(files: DataFiles) -> list[Entry]:
    return [entry for entry in files.entries if re.search(r"\.tfrecord(s?|-[^/]*)$", entry.name.lower())]


REFUSED = (
    _refused("LMDB", ".lmdb", ".mdb"),
    _refused("DICOM", ".dcm", ".dicom", sniff=lambda head: head[128:132] == b"DICM"),
    _refused("Arrow", ".arrow"),
    _refused("TFRecord", "", select=_tfrecords),
)


def open_reader(path: Path, settings: DataSettings, points: bool = False) -> Reader:
    """With `points`, a folder's arrays and CSV files come before its images."""
    if settings.format != "auto":
        FORMATS.get(settings.format, "data.format")
    if not path.exists():
        raise UserError(f"the data path {path} does not exist")
    folder = Folder(path, cache_folder(settings.cache), ReadingRules.of(settings).follows_links_last)
    files = DataFiles(path, folder, folder.entries, settings, points)
    found = _sort_files(files)
    if found and not path.is_dir():
        return next(iter(found)).open(files)
    for format in _formats():
        if names := format.find(files):
            if path.is_dir():
                _report_rest(files, found, names)
            return _open(format, files.only(names))
    if not path.is_dir():
        raise UserError(
            f"{path} is not a folder or an image, nor a zip, tar, parquet, HDF5, .npy, .npz, CSV, idx, "
            "CIFAR-10 .bin or SVHN .mat file"
        )
    return _open_chosen(files, found)


def open_archive(archive: Container, files: DataFiles) -> Reader:
    """The reader of the dataset inside the archives `files`."""
    inside = replace(files, container=archive, entries=archive.entries)
    return _open_chosen(inside, _sort_files(inside))


def _formats() -> list[Format]:
    return [*reversed(FORMATS.entries().values()), *REFUSED]


def _sort_files(files: DataFiles) -> Found:
    """The files of each format that is present, with loose images first and shards last."""
    formats = _formats()
    format_of: dict[str, Format] = {}
    rest = [entry for entry in files.entries if not is_metadata(entry.name)]
    for format in formats:
        if named := [entry for entry in rest if entry.name.lower().endswith(format.suffixes)]:
            format_of |= {entry.name: format for entry in format.select(replace(files, entries=named))}
            rest = [entry for entry in rest if entry.name not in format_of]
    for entry in rest:  # Scraped images and DICOM series often have no extension, or an odd one.
        if entry.size <= MAX_SNIFFED_BYTES and suffix_of(entry.name) not in TEXT_SUFFIXES:
            head = files.container.head(entry.name)
            # A DICOM file may begin with a TIFF's header, so the refused formats come first.
            if sniffed := next((format for format in (*REFUSED, *formats) if format.sniff(head)), None):
                format_of[entry.name] = sniffed
    groups = defaultdict(list)
    for entry in files.entries:
        if entry.name in format_of:
            groups[format_of[entry.name]].append(entry)
    order = sorted(groups, key=lambda format: (format.is_sharded, not format.has_file_per_image, format.name))
    return {format: replace(files, entries=groups[format]) for format in order}


def _open(format: Format, files: DataFiles) -> Reader:
    return format.open(replace(files, path=files.paths[0]) if len(files.entries) == 1 else files)


def _open_chosen(files: DataFiles, found: Found) -> Reader:
    format = _choose_format(files, found)
    chosen = found[format]
    _report_rest(files, found, chosen.names)
    if format.has_file_per_image:
        return format.open(chosen)
    _check_readable(format, chosen)
    chosen = _one_dataset(format, chosen)
    note_missing_shards(chosen.names, files.path, files.report)
    return _open(format, chosen)


def _check_readable(format: Format, files: DataFiles) -> None:
    if format in REFUSED:
        _refuse(format.name, files)
    if files.container.is_archive:
        raise UserError(f"{files.path} holds {some(files.names, 3)}; unpack it to use them")


def _with_every_split(files: DataFiles) -> DataFiles:
    return replace(files, settings=files.settings.model_copy(update={"split": "all"}))


def _one_dataset(format: Format, files: DataFiles) -> DataFiles:
    if find_splits(set(files.names)) or not format.has_splits_inside:
        files = _with_every_split(files.only(choose_split(files.names, files.settings.split, files.path, files.report)))
    datasets = sorted(set(map(format.dataset_of, files.names)))
    is_joined = files.settings.format == format.name or are_shards(files.names)
    if not is_joined and len(set(map(without_split, datasets))) > 1:
        raise UserError(
            f"{files.path} holds several datasets ({some(datasets)}); "
            f'give the path of one, or join them with data.format = "{format.name}"'
        )
    return files


def _choose_format(files: DataFiles, found: Found) -> Format:
    candidates = (
        [format for format in found if format.name == files.settings.format]
        or [format for format in found if files.points and format.has_points]
        or [format for format in found if not format.is_last_resort]
        or list(found)
    )
    if not candidates:
        raise _no_images(files)
    if len(candidates) > 1 and not files.points:
        candidates = _plausible({format: found[format] for format in candidates})
    if len(candidates) > 1:
        readings = " and as ".join(f'"{format.name}" ({some(found[format].names, 2)})' for format in candidates)
        raise UserError(f"{files.path} can be read as {readings}. Give the path of one, or set data.format to its kind")
    return candidates[0]


def tally_suffixes(names: Iterable[str]) -> str:
    return tally(Counter(suffix_of(name) or "without a suffix" for name in names))


def _no_images(files: DataFiles) -> UserError:
    if any(name.endswith("data_batch_1") for name in files.names):
        return UserError(f"{files.path} holds CIFAR-10's pickles, which fastmcl never loads; use the binary version")
    others = f", only {tally_suffixes(files.names)}" if files.entries else ""
    has_idx = any(re.search(r"idx\d[-.]ubyte|\.idx\d?(\.gz)?$", name.lower()) for name in files.names)
    return NoSamples(f"{files.path} holds no images{others}" + ("; unpack it to use its arrays" if has_idx else ""))


def _count_images(format: Format, files: DataFiles) -> int:
    """How many the files hold, or for separate datasets the most in any of the largest."""
    if format.has_file_per_image:
        return len(files.entries)
    _check_readable(format, files)
    largest = heapq.nlargest(PROBED_FILES, files.entries, key=lambda entry: entry.size)
    counts = [0]
    for entries in [files.entries] if format.is_sharded else [[entry] for entry in largest]:
        with suppress(NoSamples):
            reader = _open(format, replace(_with_every_split(files), entries=entries, report=LoadReport()))
            counts.append(len(reader) if reader.holds_images() else 0)
    return max(counts)


def _plausible(found: Found) -> list[Format]:
    """The formats that may be the dataset, and are not its previews, its copies or its labels."""
    sizes = {format: sum(entry.size for entry in files.entries) for format, files in found.items()}
    counts, failures = {}, {}
    for format, files in found.items():
        try:
            counts[format] = _count_images(format, files)
        except UserError as error:
            failures[format] = error
    if not any(counts.values()):
        return [max(failures or found, key=sizes.__getitem__)]
    best = max(counts, key=counts.__getitem__)
    for format, failure in failures.items():
        if sizes[format] > sizes[best] or (format.is_sharded and counts[best] <= MAX_PREVIEWS):
            cause, others = str(failure).rstrip("."), counted(counts[best], "other image")
            raise UserError(f'{cause}. To take the {others}, set data.format = "{best.name}"')
    loose = [format for format in counts if format.has_file_per_image and not format.is_sharded]
    if best in loose:  # Whatever else is there is no larger: a packed copy, a backup or masks.
        return [best]
    previews = [format for format in loose if best.is_sharded and counts[format] <= MAX_PREVIEWS]
    return [format for format, count in counts.items() if count and format not in previews]


def _report_rest(files: DataFiles, found: Found, taken: list[str]) -> None:
    report, container, known = files.report, files.container, set(taken)
    left_out = [name for format in found if not format.is_last_resort for name in found[format].names]
    if left_out := [name for name in left_out if name not in known]:
        report.warnings.append(f"left out what is not part of the dataset in {files.path}: {some(left_out)}")
    known.update(left_out)
    if others := tally_suffixes(name for name in files.names if name not in known):
        report.add("beside", f"files that are not samples: {others}")
    report.skip(list(dict.fromkeys(container.unread)))
    if container.aliases:
        report.add("ignored", f"links to folders that are taken already: {some(container.aliases)}")
    if container.own_folders:
        report.add("ignored", f"fastmcl's own runs and caches: {some(container.own_folders)}")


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
