"""A set of picture files, in a folder, a zip or tars."""

import io
import posixpath
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, counted
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.captions import read_captions
from fastmcl.data.containers import Container, Entry, Folder
from fastmcl.data.file_kinds import kind_by_name, suffix_of
from fastmcl.data.labels import Labels
from fastmcl.data.picture_labels import picture_labels
from fastmcl.data.source import Item, Source, stop_at_passing_fault
from fastmcl.data.tiff_pages import WHOLE_FILE, TiffPage, page_offsets

Opener = Callable[[], BinaryIO]


def _open_page(opener: Opener, offset: int) -> BinaryIO:
    return cast(BinaryIO, TiffPage(opener(), offset))


def _unpacked_once(opener: Opener) -> Opener:
    """For an archive's member that is opened for each of its pages."""
    try:
        with opener() as file:
            return partial(io.BytesIO, file.read())
    except OSError:
        return opener  # Each page reports it.


def _page_name(name: str, page: int, pages: int) -> str:
    stem, suffix = posixpath.splitext(name)
    return name if pages == 1 else f"{stem}-page{page + 1}{suffix}"


class PictureFiles(Source):
    def __init__(
        self, container: Container, entries: list[Entry], settings: DataSettings, account: Account, cache: Path
    ) -> None:
        super().__init__(container.path, account)
        self._container, self._entries, self._settings, self._cache = container, entries, settings, cache
        self._files = [entry.name for entry in entries]

    def _find_stacks(self, names: list[str]) -> dict[str, Any]:
        stacks, is_whole = {}, True
        for name, opener in zip(names, self._container.openers(names), strict=True):
            try:
                with opener() as file:
                    if (offsets := page_offsets(file)) != [WHOLE_FILE]:
                        stacks[name] = offsets
            except OSError as error:  # Decoding will name it.
                stop_at_passing_fault(error, name)
                is_whole = False
        return {"stacks": stacks, "is_whole": is_whole}

    @cached_property
    def _stacks(self) -> dict[str, list[int]]:
        """The offsets of the pages, for each TIFF that has several."""
        names = [name for name in self._files if suffix_of(name) in (".tif", ".tiff") or kind_by_name(name) is None]
        if not names or self._settings.legacy:
            return {}
        record = self._cache / "listings" / f"{cache_key(['pages', *self.version()])}.json"
        stacks = made_once(record, partial(self._find_stacks, names), lambda found: found["is_whole"])["stacks"]
        if stacks:
            pages = sum(map(len, stacks.values()))
            self.account.add("pages", f"{pages:,} in {counted(len(stacks), 'TIFF stack')}, each taken as an image")
        return stacks

    def _page_counts(self) -> list[int]:
        return [len(self._stacks.get(name, [WHOLE_FILE])) for name in self._files]

    def __len__(self) -> int:
        return sum(self._page_counts())

    def is_random_access(self) -> bool:
        return self._container.is_random_access

    def items(self) -> Iterator[Item]:
        for entry, opener in zip(self._entries, self._container.openers(self._files), strict=True):
            if (offsets := self._stacks.get(entry.name)) is None:
                yield Item(entry.name, opener, entry.size)
                continue
            shared = opener if isinstance(self._container, Folder) else _unpacked_once(opener)
            for page, offset in enumerate(offsets, start=1):
                yield Item(f"{entry.name} page {page}", partial(_open_page, shared, offset), entry.size // len(offsets))

    def version(self) -> Iterator[object]:
        yield str(self.path.resolve())
        yield from map(tuple, self._entries)

    def files(self) -> Iterable[Path]:
        return self._container.files(self._files)

    def names(self) -> list[str]:
        if not self._stacks:
            return self._files
        counts = zip(self._files, self._page_counts(), strict=True)
        return [_page_name(name, page, pages) for name, pages in counts for page in range(pages)]

    def labels(self) -> Labels | None:
        labels = picture_labels(self._container, self._files, self._settings.label_key, self.account)
        return labels and labels.of_rows(np.repeat(np.arange(len(self._files)), self._page_counts()))

    def captions(self) -> list[list[str]]:
        captions = read_captions(self._container, self._files, self._settings.caption_key).values()
        return [texts for texts, pages in zip(captions, self._page_counts(), strict=True) for _ in range(pages)]
