"""Writing files so that a crash or a full disk never leaves half of one."""

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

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


def unused_name(path: Path) -> Path:
    """`path`, or else the first free one of STEM-2, STEM-3 and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def nearest_existing(path: Path) -> Path:
    """`path`, or the closest folder above it that exists."""
    whole = Path(os.path.realpath(path))
    return next(place for place in (whole, *whole.parents) if os.path.lexists(place))


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:,.1f} kB"


def require_disk_space(path: Path, size: int, what: str, advice: str) -> None:
    with explaining("write", path):
        disk = shutil.disk_usage(nearest_existing(path))
    if disk.total and size > disk.free:  # Some network file systems report no size at all.
        free = format_bytes(disk.free)
        raise UserError(f"{what} need {format_bytes(size)}, and the disk of {path} has {free} free; {advice}")


def sync_folder(folder: Path) -> None:
    if not hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Where to write a file that appears at `path`, whole, only if the block succeeds.

    A durable one also survives a power cut.
    """
    partial = partial_name(path)
    with explaining("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if durable:
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
            partial.replace(path)
            if durable:
                sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    with atomic_path(path, durable) as partial, partial.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    with atomic_file(path, durable) as file:
        file.write(content)


@contextmanager
def locked(path: Path, seconds: float = -1) -> Iterator[None]:
    """Wait for the lock on `path`, or raise filelock's Timeout. The system frees it when its holder dies."""
    lock = FileLock(path, timeout=seconds, thread_local=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise
    except OSError:
        with explaining("lock", path):
            raise
    try:
        yield
    finally:
        lock.release()


def require_suffix(path: Path, *suffixes: str, option: str = "--out") -> None:
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{option} must end in {' or '.join(suffixes)}; got {path}")
    if path.is_dir():
        raise UserError(f"{path} is a folder")
