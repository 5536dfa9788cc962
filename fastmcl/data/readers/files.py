"""One image a file, in a folder or an archive."""

import io
import posixpath
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, BinaryIO, cast

import numpy as np

from fastmcl.data.cache import made_once
from fastmcl.data.images.decode import IMAGE_SUFFIXES, WHOLE_FILE, TiffPage, looks_like_image, page_offsets
from fastmcl.data.labels import Labels
from fastmcl.data.readers.containers import suffix_of
from fastmcl.data.readers.detect import choose_split, tally_suffixes
from fastmcl.data.readers.metadata import read_captions, read_labels
from fastmcl.data.readers.reader import DataFiles, Item, Reader, register_format, stop_at_passing_fault
from fastmcl.data.report import counted

_NEVER_STACKS = {*IMAGE_SUFFIXES, ".npy"} - {".tif", ".tiff"}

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


@register_format("pictures", *IMAGE_SUFFIXES, sniff=looks_like_image, has_file_per_image=True)
class ImageFiles(Reader):
    def __init__(self, files: DataFiles) -> None:
        super().__init__(files)
        self._container, self._names = files.container, files.names
        self.is_random_access = self._container.is_random_access
        if self.path == self._container.path:
            names = choose_split(
                self._names, self.settings.split, self.path, self.report, by_folder=True, noun="images"
            )
            self._names = self._container.samples_among(names, self.settings.key)
            self.report.taken(f"{tally_suffixes(self._names)} in {self.path}")
        else:
            self.report.taken(self.path.name)
        self._entries = files.only(self._names).entries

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
        names = [name for name in self._names if suffix_of(name) not in _NEVER_STACKS]
        if not names or not self.rules.reads_tiff_pages:
            return {}
        record = self.cached("listings", ".json", "pages")
        stacks = made_once(record, partial(self._find_stacks, names), lambda found: found["is_whole"])["stacks"]
        if stacks:
            pages = sum(map(len, stacks.values()))
            self.report.add("pages", f"{pages:,} in {counted(len(stacks), 'TIFF stack')}, each taken as an image")
        return stacks

    def _page_counts(self) -> list[int]:
        return [len(self._stacks.get(name, [WHOLE_FILE])) for name in self._names]

    def __len__(self) -> int:
        return sum(self._page_counts())

    def items(self) -> Iterator[Item]:
        for entry, opener in zip(self._entries, self._container.openers(self._names), strict=True):
            if (offsets := self._stacks.get(entry.name)) is None:
                yield Item(entry.name, opener, entry.size)
                continue
            shared = _unpacked_once(opener) if self._container.is_archive else opener
            for page, offset in enumerate(offsets, start=1):
                yield Item(f"{entry.name} page {page}", partial(_open_page, shared, offset), entry.size // len(offsets))

    def version(self) -> Iterator[object]:
        yield str(self.path.resolve())
        yield from map(tuple, self._entries)

    def names(self) -> list[str]:
        if not self._stacks:
            return self._names
        counts = zip(self._names, self._page_counts(), strict=True)
        return [_page_name(name, page, pages) for name, pages in counts for page in range(pages)]

    def labels(self) -> Labels | None:
        labels = read_labels(self._container, self._names, self.settings.label_key, self.report)
        return labels and labels.of_rows(np.repeat(np.arange(len(self._names)), self._page_counts()))

    def captions(self) -> list[list[str]]:
        captions = read_captions(self._container, self._names, self.settings.caption_key)
        return [texts for texts, pages in zip(captions, self._page_counts(), strict=True) for _ in range(pages)]
