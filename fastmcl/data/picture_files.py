"""A set with one file for each picture, in a folder, a zip or tars."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account
from fastmcl.data.captions import read_captions
from fastmcl.data.containers import Container, Entry
from fastmcl.data.labels import Labels
from fastmcl.data.picture_labels import picture_labels
from fastmcl.data.source import Item, Source


class PictureFiles(Source):
    def __init__(self, container: Container, entries: list[Entry], settings: DataSettings, account: Account) -> None:
        super().__init__(container.path, account)
        self._container, self._entries, self._settings = container, entries, settings

    def __len__(self) -> int:
        return len(self._entries)

    def items(self) -> Iterator[Item]:
        for entry, opener in zip(self._entries, self._container.openers(self.names()), strict=True):
            yield Item(entry.name, opener, entry.size)

    def version(self) -> Iterator[object]:
        yield str(self.path.resolve())
        yield from map(tuple, self._entries)

    def files(self) -> Iterable[Path]:
        return self._container.files(self.names())

    def names(self) -> list[str]:
        return [entry.name for entry in self._entries]

    def labels(self) -> Labels | None:
        return picture_labels(self._container, self.names(), self._settings.label_key)

    def captions(self) -> list[list[str]]:
        return list(read_captions(self._container, self.names(), self._settings.caption_key).values())
