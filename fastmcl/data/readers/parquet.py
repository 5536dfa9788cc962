"""Parquet shards with a column of image files, as Hugging Face datasets are published."""

import io
import json
import os
import posixpath
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fastmcl.data.cache import cache_key, file_version, made_once
from fastmcl.data.images.decode import looks_like_image
from fastmcl.data.labels import CAPTION_KEYS, LABEL_KEYS, Labels, as_captions, choose_key, labels_from_list, named_key
from fastmcl.data.readers.reader import DataFiles, Item, NoSamples, Reader, import_extra, register_format
from fastmcl.data.report import reading, some
from fastmcl.errors import UserError

IMAGE_ROWS, TEXT_ROWS = 32, 4096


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


def _image_file(content: bytes | Path | None) -> BinaryIO:
    if content is None:
        raise OSError("the row does not hold the image's bytes")
    return io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")


def _linked_file(shard: Path, name: str) -> Path:
    """Hugging Face keeps its shards in data/, so a relative path may start above that."""
    places = [folder / name.replace("\\", "/") for folder in (shard.parent, shard.absolute().parent.parent)]
    return next((place for place in places if place.is_file()), places[0])


def _may_have_links(shard: Path, column: str) -> bool:
    """Whether some row may hold an image's path in place of its bytes. The footer usually tells."""
    with reading(shard), _open(shard) as file:
        leaves = [file.schema.column(index).path for index in range(len(file.schema))]
        if f"{column}.path" not in leaves or f"{column}.bytes" not in leaves:
            return False
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        counts = [group.column(leaves.index(f"{column}.bytes")).statistics for group in groups]
        return not all(count is not None and count.has_null_count and not count.null_count for count in counts)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """For each column that Hugging Face's library marked as classes, their names."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {name: about["names"] for name, about in features.items() if isinstance(about, dict) and "names" in about}


@register_format("parquet", ".parquet", dataset_of=posixpath.dirname, is_sharded=True)
class ParquetShards(Reader):
    def __init__(self, files: DataFiles) -> None:
        super().__init__(files)
        self._shards = files.paths
        self._schema = _open(self._shards[0]).schema_arrow
        self._images = self._image_column()
        self.report.taken(f"the column {self._images} of {some((shard.name for shard in self._shards), 2)}")

    def _is_image_column(self, field: Any) -> bool:
        if str(field.type).startswith("struct"):
            return field.type.get_field_index("bytes") >= 0
        if "binary" not in str(field.type) or field.type.num_fields:
            return False
        return looks_like_image(next(filter(None, _column(self._shards[0], field.name, 1)), b""))

    def _image_column(self) -> str:
        first, columns = self._shards[0], self._schema.names
        if self.settings.key:
            return named_key(columns, self.settings.key, "data.key", first)
        found = [field.name for field in self._schema if self._is_image_column(field)]
        if not found:
            raise NoSamples(f"{first} has no column of image files among {some(columns, 20)}")
        if len(found) > 1:
            raise UserError(f"{first} has images in {' and '.join(found)}; choose one with data.key")
        return found[0]

    def __len__(self) -> int:
        return sum(_open(shard).metadata.num_rows for shard in self._shards)

    def _contents(self, shard: Path) -> Iterator[bytes | str | None]:
        """Each row's image file, or else its path."""
        for cell in _column(shard, self._images, IMAGE_ROWS):
            content = cell.get("bytes") if isinstance(cell, dict) else cell
            is_link = content is None and isinstance(cell, dict) and self.rules.reads_linked_images
            yield content if isinstance(content, bytes) else (is_link and cell.get("path")) or None

    def _links(self, shard: Path) -> list[Path]:
        if not self.rules.reads_linked_images or not _may_have_links(shard, self._images):
            return []
        record = self.cache / "listings" / f"{cache_key([*file_version(shard), self._images])}.json"
        names = made_once(record, lambda: [name for name in self._contents(shard) if isinstance(name, str)])
        return [_linked_file(shard, name) for name in names]

    def version(self) -> list[object]:
        files = (file for shard in self._shards for file in (shard, *self._links(shard)))
        return [self._images, *(file_version(file) if os.access(file, os.R_OK) else None for file in files)]

    def items(self) -> Iterator[Item]:
        for shard in self._shards:
            for index, content in enumerate(self._contents(shard)):
                name = f"{shard.name} row {index}"
                if isinstance(content, str):
                    yield Item(f"{name} ({content})", partial(_image_file, _linked_file(shard, content)))
                else:
                    yield Item(name, partial(_image_file, content), len(content or b""))

    def labels(self) -> Labels | None:
        first, columns = self._shards[0], self._schema.names
        with reading(first):
            classes = _class_names(self._schema)
        usual = LABEL_KEYS if {name.lower() for name in columns} & {*LABEL_KEYS} else [x.lower() for x in classes]
        column = choose_key(columns, usual, self.settings.label_key, "data.label_key", first)
        if column is None:
            return None
        cells, named = [], {}
        for shard in self._shards:  # Each numbers the classes by its own list.
            with reading(shard):
                names = (_class_names(_open(shard).schema_arrow) if self.rules.names_classes else classes).get(column)
            own, by_number = list(_column(shard, column, TEXT_ROWS)), dict(enumerate(names or []))
            if names is not None:
                own = [by_number.get(cell) for cell in own]  # A row without a label has -1.
            if (label := next((cell for cell in own if cell is not None), None)) is not None:
                named[isinstance(label, str)] = shard.name
            cells += own
        if len(named) > 1:
            raise UserError(f"the classes have names in {named[True]}, and only numbers in {named[False]}")
        return labels_from_list(cells, f"the column {column}")

    def captions(self) -> list[list[str]]:
        given = self.settings.caption_key
        column = choose_key(self._schema.names, CAPTION_KEYS, given, "data.caption_key", self._shards[0])
        if column is None:
            return []
        cells = (cell for shard in self._shards for cell in _column(shard, column, TEXT_ROWS))
        return [as_captions(cell, f"in the column {column} of {self.path}") for cell in cells]
