"""Digests of whole arrays, by which a resumed run knows its data."""

import hashlib
from pathlib import Path

import numpy as np

from fastmcl.data.arrays import slices
from fastmcl.data.cache import cache_key, file_version, made_once

REHASHED_BYTES = 2**26
"""A smaller array is hashed faster than the cache is worth."""


def array_digest(array: np.ndarray) -> str:
    digest = hashlib.sha256(ascii((array.dtype.str, array.shape)).encode())
    for rows in slices(array):
        digest.update(rows.data)
    return digest.hexdigest()


def _record(path: Path, cache: Path) -> Path:
    return cache / "digests" / f"{cache_key(file_version(path))}.json"


def remember_digest(path: Path, cache: Path, digest: str) -> None:
    made_once(_record(path, cache), lambda: digest)


def mapped_digest(array: np.ndarray, path: Path, cache: Path) -> str:
    """The same for the array in the file `path`, which if it is large is read once and not at every start."""
    if array.nbytes < REHASHED_BYTES and not _record(path, cache).exists():
        return array_digest(array)
    return str(made_once(_record(path, cache), lambda: array_digest(array)))
