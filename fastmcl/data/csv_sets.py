"""A dataset in CSV files, whose rows are points or the pixels of images. It is parsed once, into the cache."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, some
from fastmcl.data.array_files import read_array
from fastmcl.data.arrays import slices
from fastmcl.data.cache import cache_key, file_version, made_once
from fastmcl.data.csv_files import CsvFile, is_text
from fastmcl.data.labels import Labels, labels_from_array, labels_from_cells
from fastmcl.data.one_array import ImageArray
from fastmcl.data.pixel_rows import is_label_first, row_layout, row_shape
from fastmcl.data.point_files import write_points
from fastmcl.data.ranges import Extent
from fastmcl.data.source import Item, Source
from fastmcl.errors import UserError

PARSER_VERSION = 1
"""Raise it whenever the same files would give other values."""


class _Table(NamedTuple):
    values: np.ndarray
    label_cells: list[str]


def _sort_numbered_columns(file: CsvFile) -> None:
    """Sorting a table's columns by name puts pixel10 before pixel2."""
    found = {column: re.fullmatch(r"(\D+)(\d+)", file.header[column]) for column in file.columns}
    numbers = {column: int(name[2]) for column, name in found.items() if name}
    if len(numbers) == len(found) and len({name[1] for name in found.values() if name}) == 1:
        file.columns.sort(key=numbers.__getitem__)


class CsvSet(Source):
    def __init__(
        self, path: Path, files: list[Path], settings: DataSettings, account: Account, cache: Path, points: bool
    ) -> None:
        super().__init__(path, account)
        self._settings, self._cache, self._are_points = settings, cache, points
        self._files = [CsvFile(file, settings) for file in files]
        first = self._files[0]
        self._width = len(first.columns)
        for file in self._files:
            with suppress(UserError):  # `labels` reports it, to a run that needs them.
                file.label_column = file.find_labels()
            if not points:
                self._set_text_label_aside(file)
                _sort_numbered_columns(file)
        names = [first.header[column] for column in first.columns]
        for file in self._files[1:]:
            self._order_like(file, names)
        account.taken(f"the columns {some(names, 10)} of {some((file.name for file in files), 2)}")
        if others := [name or "(unnamed)" for index, name in enumerate(first.header) if index not in first.columns]:
            account.add("ignored", f"as {'coordinates' if points else 'pixels'}, the columns {some(others, 10)}")

    def _has_spare_column(self, file: CsvFile) -> bool:
        """Whether the rows are an image and one more value, which is then its label."""
        count, settings = len(file.columns), self._settings
        return file.label_column is None and not row_shape(count, settings) and bool(row_shape(count - 1, settings))

    def _set_text_label_aside(self, file: CsvFile) -> None:
        ends = [column for column in (file.columns[0], file.columns[-1]) if column < len(file.first_row)]
        if self._has_spare_column(file) and (texts := [end for end in ends if is_text(file.first_row[end])]):
            file.label_column = texts[0]
            file.columns.remove(texts[0])

    def _order_like(self, file: CsvFile, names: list[str]) -> None:
        own = [file.header[column] for column in file.columns]
        if sorted(own) != sorted(names):
            raise UserError(f"{file.path} has the columns {some(own)}, and {self._files[0].path} has {some(names)}")
        if own != names:
            file.columns = [file.header.index(name) for name in names]

    def version(self) -> list[object]:
        files = [(*file_version(file.path), file.columns, file.label_column) for file in self._files]
        return [PARSER_VERSION, self._settings.legacy, *files]

    def files(self) -> list[Path]:
        return [file.path for file in self._files]

    @cached_property
    def _table(self) -> _Table:
        parsed = self._cache / "decoded" / f"{cache_key(['csv', *self.version()])}.npy"

        def parse() -> dict[str, Any]:
            write_points(
                lambda: (rows for file in self._files for rows in file.values()), parsed, self._settings.legacy
            )
            totals = [f"line {line} of {file.path.name}" for file in self._files for line in file.totals]
            return {"labels": [cell for file in self._files for cell in file.label_cells], "totals": totals}

        record = made_once(parsed, parse)
        if record["totals"]:
            self.account.warnings.append(f"left out the totals under the table, on {some(record['totals'])}")
        return _Table(read_array(parsed), record["labels"])

    def points(self) -> Iterator[np.ndarray]:
        return slices(self._table.values)

    def mapped(self) -> np.ndarray | None:
        return self._table.values if self._are_points else None

    def sample_shape(self) -> tuple[int, ...]:
        return (self._width,)

    @cached_property
    def _spare_column(self) -> int | None:
        """0 or -1, for the label of an image in a column that has no usual name."""
        if self._are_points or not self._has_spare_column(self._files[0]):
            return None
        return 0 if is_label_first(self._table.values) else -1

    @cached_property
    def _images(self) -> ImageArray:
        spare, count = self._spare_column, len(self._files[0].columns)
        if (shape := row_shape(count - (spare is not None), self._settings)) is None:
            raise UserError(
                f'{self.path} is read as points, which need model.kind = "mlp": its {count:,} values a row are not the '
                "pixels of a square image, nor of one of data.size. For picture files, give their folder"
            )
        rows = self._table.values[:, {None: slice(None), 0: slice(1, None), -1: slice(-1)}[spare]]
        as_nhwc, order = row_layout(rows, shape)
        self.account.add("rows", f"images of {'×'.join(map(str, shape))}{order}")
        return ImageArray(self.path, rows, as_nhwc, self._settings.range != "auto")

    def __len__(self) -> int:
        return len(self._images)

    def items(self) -> Iterator[Item]:
        return self._images.items()

    def blocks(self) -> Iterator[np.ndarray]:
        return self._images.blocks()

    def extent(self) -> Extent | None:
        return self._images.extent()

    def labels(self) -> Labels | None:
        first = self._files[0]
        first.find_labels()
        if (spare := self._spare_column) is not None:
            origin = f"the column {first.header[first.columns[spare]]}"
            return labels_from_array(np.array(self._table.values[:, spare]), origin)
        if first.label_column is None:
            return None
        return labels_from_cells(self._table.label_cells, f"the column {first.header[first.label_column]}")
