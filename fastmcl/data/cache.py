"""The folder that keeps what is slow to make: decoded datasets, listings of tars, and digests."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fastmcl.data.arrays import slices
from fastmcl.errors import UserError
from fastmcl.files import explaining, locked, write_atomically

REHASHED_BYTES = 2**26
"""A smaller array is hashed faster than the cache is worth."""


def cache_folder(chosen: str = "") -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "fastmcl"
    return Path(chosen or os.environ.get("FASTMCL_CACHE") or default).expanduser()


def cache_key(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(ascii(part).encode())
    return digest.hexdigest()[:32]


def change_mark(status: os.stat_result) -> int:
    """`cp -p` keeps the time of modification, and on Windows ctime is the time of creation. So both count."""
    return hash((status.st_ctime_ns, status.st_mtime_ns))


def file_version(path: Path) -> tuple[str, int, int]:
    """Changes whenever the file does."""
    with explaining("read", path):
        status = path.stat()
    return str(path.resolve()), status.st_size, change_mark(status)


def made_once(path: Path, make: Callable[[], Any], still_holds: Callable[[Any], bool] = lambda record: True) -> Any:
    """The JSON record that `make` returned when it wrote `path`. If `path` ends in .json, it is the record itself."""
    record = path.with_suffix(".json")

    def read() -> Any:
        with explaining("read", record):
            return json.loads(record.read_bytes())

    def is_made() -> bool:
        return path.exists() and record.exists()

    with suppress(UserError):  # Another job may have just removed the record.
        if is_made() and still_holds(kept := read()):
            return kept
    # The first rank or job to arrive does the work. The others wait here, where nothing times out.
    with locked(path.with_suffix(".lock")):
        if not (is_made() and still_holds(read())):
            with explaining("write", record):
                record.unlink(missing_ok=True)  # Or a crash could leave it beside another array.
            write_atomically(record, json.dumps(make()).encode())
        return read()


def array_digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(ascii((array.dtype.str, array.shape)).encode())
    for rows in slices(array):
        digest.update(rows.data)
    return digest.hexdigest()


def _digest_record(path: Path, cache: Path) -> Path:
    return cache / "digests" / f"{cache_key(file_version(path))}.json"


def remember_digest(path: Path, cache: Path, digest: str) -> None:
    made_once(_digest_record(path, cache), lambda: digest)


def mapped_digest(array: np.ndarray, path: Path, cache: Path) -> str:
    """The digest of the array in the file `path`, which if it is large is read once and not at every start."""
    if array.nbytes < REHASHED_BYTES and not _digest_record(path, cache).exists():
        return array_digest(array)
    return str(made_once(_digest_record(path, cache), lambda: array_digest(array)))
