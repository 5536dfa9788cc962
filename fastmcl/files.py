"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastmcl.errors import UserError


@contextmanager
def explaining(action: str, path: Path) -> Iterator[None]:
    """Turn the system's refusal into a message that names the file."""
    try:
        yield
    except OSError as error:
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or error
        raise UserError(f"cannot {action} {path}: {cause}") from error


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that appears at `path`, whole, only if the block succeeds. A durable one also survives a power cut."""
    partial = partial_name(path)
    with explaining("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
            if durable:
                sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        file.write(content)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock on `path`. The system frees it when its holder dies, so it is never stale."""
    with explaining("lock", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
        fcntl.lockf(file, fcntl.LOCK_EX)
    with file:
        yield
