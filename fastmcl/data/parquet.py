"""Parquet shards with a column of picture files, as Hugging Face datasets are published."""

import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fastmcl.config.data import DataSettings
from fastmcl.data.account import Account, some
from fastmcl.data.cache import file_version
from fastmcl.data.captions import as_texts, tidy
from fastmcl.data.extras import import_extra
from fastmcl.data.keys import CAPTION_KEYS, LABEL_KEYS, choose_key, named_key
from fastmcl.data.labels import Labels, labels_from_list
from fastmcl.data.picture_formats import UnreadablePicture, looks_like_picture
from fastmcl.data.source import Item, NoSamples, Source
from fastmcl.data.tables import reading
from fastmcl.errors import UserError

PICTURE_ROWS, TEXT_ROWS = 32, 4096


def _open(path: Path) -> Any:
    parquet = import_extra("pyarrow.parquet", "parquet", path)
    with reading(path):
        # Without a buffer, or with reading ahead, pyarrow holds a whole row group or more.
        return parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)


def _column(path: Path, name: str, rows: int) -> Iterator[Any]:
    with reading(path), _open(path) as file:
        if name not in file.schema_arrow.names:
            raise UserError(f"{path} lacks the column {name}, which the first shard has")
        for batch in file.iter_batches(rows, columns=[name], use_threads=False):
            yield from batch.column(0).to_pylist()


def _picture_file(content: Any) -> BinaryIO:
    if not isinstance(content, bytes):
        raise UnreadablePicture("the row does not hold the picture's bytes")
    return io.BytesIO(content)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column that Hugging Face's library marked as classes, their names."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {name: about["names"] for name, about in features.items() if isinstance(about, dict) and "names" in about}


class ParquetShards(Source):
    def __init__(self, path: Path, shards: list[Path], settings: DataSettings, account: Account) -> None:
        super().__init__(path, account)
        self._shards, self._settings = shards, settings
        self._schema = _open(shards[0]).schema_arrow
        self._pictures = self._picture_column()
        account.taken(f"the column {self._pictures} of {some((shard.name for shard in shards), 2)}")

    def _holds_pictures(self, field: Any) -> bool:
        if str(field.type).startswith("struct"):
            return field.type.get_field_index("bytes") >= 0
        if "binary" not in str(field.type) or field.type.num_fields:
            return False
        return looks_like_picture(next(filter(None, _column(self._shards[0], field.name, 1)), b""))

    def _picture_column(self) -> str:
        first, columns = self._shards[0], self._schema.names
        if self._settings.key:
            return named_key(columns, self._settings.key, "data.key", first)
        found = [field.name for field in self._schema if self._holds_pictures(field)]
        if not found:
            raise NoSamples(f"{first} has no column of picture files among {some(columns, 20)}")
        if len(found) > 1:
            raise UserError(f"{first} has pictures in {' and '.join(found)}; choose one with data.key")
        return found[0]

    def __len__(self) -> int:
        return sum(_open(shard).metadata.num_rows for shard in self._shards)

    def version(self) -> list[object]:
        return [self._pictures, *map(file_version, self._shards)]

    def files(self) -> list[Path]:
        return self._shards

    def items(self) -> Iterator[Item]:
        for shard in self._shards:
            for index, cell in enumerate(_column(shard, self._pictures, PICTURE_ROWS)):
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                size = len(content) if isinstance(content, bytes) else 0
                yield Item(f"{shard.name} row {index}", partial(_picture_file, content), size)

    def _cells(self, column: str) -> list[Any]:
        return [cell for shard in self._shards for cell in _column(shard, column, TEXT_ROWS)]

    def labels(self) -> Labels | None:
        first, columns = self._shards[0], self._schema.names
        with reading(first):
            classes = _class_names(self._schema)
        usual = LABEL_KEYS if {name.lower() for name in columns} & {*LABEL_KEYS} else [x.lower() for x in classes]
        column = choose_key(columns, usual, self._settings.label_key, "data.label_key", first)
        if column is None:
            return None
        cells = self._cells(column)
        if column in classes:
            names = dict(enumerate(classes[column]))
            cells = [names.get(cell) for cell in cells]  # A row without a label has -1.
        return labels_from_list(cells, f"the column {column}")

    def captions(self) -> list[list[str]] | None:
        given = self._settings.caption_key
        column = choose_key(self._schema.names, CAPTION_KEYS, given, "data.caption_key", self._shards[0])
        if column is None:
            return None
        return [tidy(as_texts(cell, f"in the column {column} of {self.path}")) for cell in self._cells(column)]
