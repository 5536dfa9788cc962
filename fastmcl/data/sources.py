"""The one place that decides what set a path holds, and accounts for the files that are not part of it."""

import heapq
import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, counted, some, tally
from fastmcl.data.annotations import webdataset_key
from fastmcl.data.array_files import labels_file
from fastmcl.data.array_sets import ArraySet
from fastmcl.data.cache import cache_folder
from fastmcl.data.containers import Container, Entry, Folder, Zips
from fastmcl.data.csv_sets import CsvSet
from fastmcl.data.file_kinds import PROBED_FILES, REFUSED_KINDS, Kinds, kind_of, sort_files, suffix_of
from fastmcl.data.keys import named_key
from fastmcl.data.parquet import ParquetShards
from fastmcl.data.picture_files import PictureFiles
from fastmcl.data.published import published_set
from fastmcl.data.shards import are_shards, note_missing_shards
from fastmcl.data.source import NoSamples, Source
from fastmcl.data.splits import choose_split, find_splits, without_split
from fastmcl.data.tars import Tars
from fastmcl.errors import UserError

AUTOMATIC = DataSettings()
PICTURE_KINDS = ("pictures", "npy-pictures")
SHARD_KINDS = ("npy-pictures", "parquet", "tar", *REFUSED_KINDS)
"""Sets in these forms are published with a preview or two."""
SET_KINDS = ("pictures", "arrays", "zip", *SHARD_KINDS)
MAX_PREVIEWS = 10


def _size(entries: list[Entry]) -> int:
    return sum(entry.size for entry in entries)


def _refusal(kind: str, path: Path) -> UserError:
    return UserError(
        f"{path} is {kind}, which fastmcl does not read. Wrap it in a PyTorch Dataset, "
        "and pass that to fastmcl.train(..., data=dataset)"
    )


@dataclass
class _Finder:
    settings: DataSettings
    cache: Path
    points: bool
    account: Account

    def find(self, path: Path) -> Source:
        if path.is_dir():
            folder = Folder(path, self.cache, links_last=not self.settings.legacy)
            names = [entry.name for entry in folder.entries]
            may_be_published = self.settings.format in ("auto", "arrays") and not self.points
            if may_be_published and (files := published_set(names, self.settings.split, path, self.account)):
                self._note_rest(folder, sort_files(folder, self.points), set(files))
                note_missing_shards(files, path, self.account, total=5 if "data_batch" in files[0] else 0)
                return ArraySet(path, [path / name for name in files], self.settings, self.account)
            return self._in_container(folder)
        folder = Folder(path)
        kind = kind_of(folder, folder.entries[0])
        if kind in ("idx", "arrays") or path.suffix.lower() in (".bin", ".mat"):
            return ArraySet(path, [path], self.settings, self.account)
        if kind == "pictures":
            self.account.taken(path.name)
            return PictureFiles(folder, folder.entries, self.settings, self.account, self.cache)
        if kind in ("text", "other"):
            raise UserError(
                f"{path} is not a folder or a picture, nor a zip, tar, parquet, HDF5, .npy, .npz, CSV, idx, "
                "CIFAR-10 .bin or SVHN .mat file"
            )
        return self._of_files(kind, path, [path])

    def _of_files(self, kind: str, path: Path, files: list[Path]) -> Source:
        if kind in REFUSED_KINDS:
            raise _refusal(kind, files[0])
        holder = files[0] if len(files) == 1 else path
        if kind == "tar":
            return self._in_container(Tars(holder, files, self.cache, may_be_joined=not self.settings.legacy))
        if kind == "parquet":
            return ParquetShards(path, files, self.settings, self.account, self.cache)
        if kind == "arrays":
            return ArraySet(holder, files, self.settings, self.account)
        if kind == "zip":
            return self._in_container(Zips(holder, files))
        return CsvSet(holder, files, self.settings, self.account, self.cache, self.points)

    def _in_container(self, container: Container) -> Source:
        kinds = sort_files(container, self.points)
        kind = self._choose_kind(container, kinds)
        names = [entry.name for entry in kinds[kind]]
        if kind in PICTURE_KINDS:
            self._note_rest(container, kinds, set(names))
            return self._pictures(container, kinds[kind])
        self._check_unpacked(container, kind, kinds[kind])
        if kind == "arrays":
            labels = {labels_file(container.path / name) for name in names}
            names = [name for name in names if container.path / name not in labels]
        self._note_rest(container, kinds, {entry.name for entry in kinds[kind]})
        names = self._one_set(container.path, kind, names)
        note_missing_shards(names, container.path, self.account)
        return self._of_files(kind, container.path, [container.path / name for name in names])

    def _check_unpacked(self, container: Container, kind: str, entries: list[Entry]) -> None:
        if kind in REFUSED_KINDS:
            raise _refusal(kind, container.path / entries[0].name)
        if not isinstance(container, Folder):
            raise UserError(f"{container.path} holds {some((e.name for e in entries), 3)}; unpack it to use them")

    def _one_set(self, folder: Path, kind: str, names: list[str]) -> list[str]:
        if find_splits(set(names)) or kind in ("parquet", "csv"):  # Otherwise the splits may be inside the files.
            names = choose_split(names, self.settings.split, folder, self.account)
            self.settings = self.settings.model_copy(update={"split": "all"})
        if kind in ("tar", self.settings.format) or are_shards(names):
            return names
        places = [posixpath.dirname(name) for name in names] if kind == "parquet" else names
        if len(set(map(without_split, places))) > 1:
            raise UserError(
                f"{folder} holds several sets ({some(sorted(set(places)))}); "
                f'give the path of one, or join them with data.format = "{kind}"'
            )
        return names

    def _pictures(self, container: Container, entries: list[Entry]) -> Source:
        names = [entry.name for entry in entries]
        names = choose_split(names, self.settings.split, container.path, self.account, by_folder=True, noun="pictures")
        taken = set(self._one_field(container, names) if isinstance(container, Tars) else names)
        suffixes = Counter(suffix_of(name) or "without a suffix" for name in names if name in taken)
        self.account.taken(f"{tally(suffixes)} in {container.path}")
        entries = [entry for entry in entries if entry.name in taken]
        return PictureFiles(container, entries, self.settings, self.account, self.cache)

    def _one_field(self, tars: Tars, names: list[str]) -> list[str]:
        """A WebDataset sample can have several pictures, such as 1.jpg and 1.mask.png."""
        fields = Counter(webdataset_key(name)[1] for name in names)
        samples = len({webdataset_key(name)[0] for name in names})
        if self.settings.key:
            field = named_key(fields, self.settings.key, "data.key", tars.path)
            return [name for name in names if webdataset_key(name)[1] == field]
        # In a plain tar of cat.1.jpg and dog.1.jpg, what follows the first dot is a number and not a field.
        common = [field for field, count in fields.items() if 2 * count > samples > 1 and not field[:1].isdigit()]
        if len(common) > 1:
            raise UserError(f"the samples in {tars.path} have the pictures {some(common)}; choose one with data.key")
        return names

    def _count(self, container: Container, kind: str, entries: list[Entry]) -> int:
        """How many images the files of one kind hold, or for separate sets the most in any of the largest."""
        if kind in PICTURE_KINDS:
            return len(entries)
        self._check_unpacked(container, kind, entries)
        largest = heapq.nlargest(PROBED_FILES, entries, key=lambda entry: entry.size)
        counts = [0]
        for group in [entries] if kind in SHARD_KINDS else [[entry] for entry in largest]:
            finder = _Finder(self.settings.model_copy(update={"split": "all"}), self.cache, False, Account())
            with suppress(NoSamples):
                source = finder._of_files(kind, container.path, [container.path / entry.name for entry in group])
                if not isinstance(source, ArraySet) or source.holds_images():
                    counts.append(len(source))
        return max(counts)

    def _choose_kind(self, container: Container, kinds: Kinds) -> str:
        if self.settings.format in kinds:
            return self.settings.format
        tables = [kind for kind in ("arrays", "csv") if kind in kinds]
        present = tables if self.points and tables else [kind for kind in SET_KINDS if kind in kinds] or tables
        if not present:
            if any(entry.name.endswith("data_batch_1") for entry in container.entries):
                raise UserError(
                    f"{container.path} holds CIFAR-10's pickles, which fastmcl never loads; use the binary version"
                )
            others = tally(Counter(suffix_of(entry.name) or "without a suffix" for entry in container.entries))
            unpack = "; unpack it to use its arrays" if "idx" in kinds else ""
            raise NoSamples(f"{container.path} holds no images" + (f", only {others}" if others else "") + unpack)
        if len(present) > 1 and not self.points:
            present = self._plausible(container, {kind: kinds[kind] for kind in present})
        if len(present) > 1:
            readings = " and as ".join(f'"{kind}" ({some((e.name for e in kinds[kind]), 2)})' for kind in present)
            raise UserError(
                f"{container.path} can be read as {readings}. Give the path of one, or set data.format to its kind"
            )
        return present[0]

    def _plausible(self, container: Container, kinds: Kinds) -> list[str]:
        counts, failures = {}, {}
        for kind, entries in kinds.items():
            try:
                counts[kind] = self._count(container, kind, entries)
            except UserError as error:
                failures[kind] = error
        if not any(counts.values()):
            return [max(failures or kinds, key=lambda kind: _size(kinds[kind]))]
        best = max(counts, key=lambda kind: counts[kind])
        for kind, failure in failures.items():
            if _size(kinds[kind]) > _size(kinds[best]) or (kind in SHARD_KINDS and counts[best] <= MAX_PREVIEWS):
                cause, others = str(failure).rstrip("."), counted(counts[best], "other image")
                raise UserError(f'{cause}. To take the {others}, set data.format = "{best}"')
        if best == "pictures":  # Whatever else is there is no larger: a packed copy, a backup or masks.
            return [best]
        if best in SHARD_KINDS and counts.get("pictures", 0) <= MAX_PREVIEWS:
            counts.pop("pictures", None)
        return [kind for kind, count in counts.items() if count]

    def _note_rest(self, container: Container, kinds: Kinds, taken: set[str]) -> None:
        rest = {kind: [e.name for e in entries if e.name not in taken] for kind, entries in kinds.items()}
        if sets := [name for kind in SET_KINDS for name in rest.get(kind, [])]:
            self.account.warnings.append(f"left out what is not part of the set in {container.path}: {some(sets)}")
        others = (name for kind, names in rest.items() if kind not in SET_KINDS for name in names)
        if suffixes := Counter(suffix_of(name) or "without a suffix" for name in others):
            self.account.add("beside", f"files that are not samples: {tally(suffixes)}")
        self.account.skip(list(dict.fromkeys(container.unread)))
        if isinstance(container, Folder) and container.aliases:
            self.account.add("ignored", f"links to folders that are taken already: {some(container.aliases)}")
        if container.own_folders:
            self.account.add("ignored", f"fastmcl's own runs and caches: {some(container.own_folders)}")


def find_source(
    path: Path, *, settings: DataSettings = AUTOMATIC, cache: Path | None = None, points: bool = False
) -> Source:
    """With `points`, a folder's arrays and CSV files come before its pictures."""
    if not path.exists():
        raise UserError(f"the data path {path} does not exist")
    return _Finder(settings, cache or cache_folder(settings.cache), points, Account()).find(path)
