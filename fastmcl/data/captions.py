"""Each picture's captions: from a .txt beside it, or from a metadata.csv or metadata.jsonl."""

import csv
import io
import json
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from fastmcl.data.containers import Folder, Zip
from fastmcl.errors import UserError
from fastmcl.files import explaining


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.replace("\\", "/")))


def _text(container: Folder | Zip, name: str) -> io.StringIO:
    try:
        with explaining("read", container.path / name), container.open(name) as file:
            return io.StringIO(file.read().decode("utf-8-sig"), newline=None)
    except UnicodeDecodeError as error:
        raise UserError(f"{container.path / name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def _records(text: io.StringIO, is_csv: bool) -> Iterator[tuple[int, Any]]:
    """Each line's number and content."""
    if is_csv:
        header = text.getvalue().partition("\n")[0]
        reader = csv.DictReader(text, delimiter=max(",;\t", key=header.count), skipinitialspace=True, strict=True)
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or []]
        if not {"file_name", "text"} <= set(reader.fieldnames):
            raise ValueError(f"its first line must name the columns file_name and text; it is {header[:80]!r}")
        yield from ((reader.line_num, row) for row in reader if any(row.values()))
        return
    for number, line in enumerate(text, start=1):
        try:
            yield from [(number, json.loads(line))] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"line {number} is not JSON") from error


def _listed(container: Folder | Zip, name: str) -> Iterator[tuple[str, str]]:
    try:
        for number, record in _records(_text(container, name), name.lower().endswith(".csv")):
            if not isinstance(record, dict) or not isinstance(record.get("file_name"), str) or "text" not in record:
                raise ValueError(f"line {number} needs the fields file_name and text")
            if any(record.get(None, [])):
                raise ValueError(
                    f"line {number} has more fields than the header; quote a text that holds the separator"
                )
            texts = record["text"] if isinstance(record["text"], list) else [record["text"] or ""]
            if not all(isinstance(text, str) for text in texts):
                raise ValueError(f"the text on line {number} is not a string or a list of strings")
            picture = posixpath.join(posixpath.dirname(name), record["file_name"].strip())
            yield from ((_comparable(picture), text) for text in texts)
    except (ValueError, csv.Error) as error:
        raise UserError(f"cannot read {container.path / name}: {error}") from error


def read_captions(container: Folder | Zip, pictures: list[str]) -> dict[str, list[str]]:
    """By picture. One with no caption has an empty list."""
    listed: dict[str, list[str]] = defaultdict(list)
    beside = {}
    for entry in container.entries:
        stem, suffix = posixpath.splitext(entry.name)
        if suffix.lower() == ".txt":
            beside[_comparable(stem)] = entry.name
        elif posixpath.basename(entry.name).lower() in ("metadata.csv", "metadata.jsonl"):
            for picture, text in _listed(container, entry.name):
                listed[picture].append(text)

    def captions(picture: str) -> list[str]:
        own_file = beside.get(posixpath.splitext(picture)[0])
        texts = [*listed.get(picture, []), *(_text(container, own_file) if own_file else [])]
        return list(
            dict.fromkeys(unicodedata.normalize("NFC", " ".join(text.split())) for text in texts if text.strip())
        )

    return {name: captions(_comparable(name)) for name in pictures}
