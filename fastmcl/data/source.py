"""What every form of data gives the loader. A new form implements `__len__`, `items` and `version`."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from fastmcl.data.account import Account
from fastmcl.data.labels import Labels
from fastmcl.data.picture_formats import UnreadablePicture
from fastmcl.data.pictures import picture_shape
from fastmcl.data.ranges import Extent
from fastmcl.errors import UserError

_PASSING_FAULTS = (
    "EAGAIN", "EBUSY", "ECONNABORTED", "ECONNRESET", "EHOSTDOWN", "EHOSTUNREACH", "EIO", "EMFILE", "ENETDOWN",
    "ENETUNREACH", "ENFILE", "ENOMEM", "ENOTCONN", "EREMOTEIO", "ESTALE", "ETIMEDOUT", "EWOULDBLOCK",
)  # fmt: skip


class NoSamples(UserError):
    """The files are whole, but hold something else, such as labels or statistics."""


def stop_at_passing_fault(error: BaseException, name: str) -> None:
    """A run that skipped a sound file could not be resumed once the file could be read again."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and errno.errorcode.get(cause.errno or 0) in _PASSING_FAULTS:
            raise UserError(f"cannot read {name}: {cause.strerror}. Try again; if it lasts, remove the file") from error
        cause = cause.__cause__


class Item(NamedTuple):
    name: str
    load: Callable[[], BinaryIO | np.ndarray]
    """Gives a picture file or an HWC array, in any thread. May raise OSError or UnreadablePicture."""
    size: int = 0
    """The bytes that it may hold in memory while it waits."""

    @contextmanager
    def opened(self) -> Iterator[BinaryIO | np.ndarray]:
        picture = self.load()
        if isinstance(picture, np.ndarray):
            yield picture
        else:
            with picture:
                yield picture


class Source(ABC):
    def __init__(self, path: Path, account: Account) -> None:
        self.path = path
        self.account = account

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def items(self) -> Iterator[Item]:
        """Every picture, in the same order each time."""

    @abstractmethod
    def version(self) -> Iterable[object]:
        """Values that change whenever the pictures do, and are quick to get: the cache's key."""

    def files(self) -> Iterable[Path]:
        """The files that are read, which no output may replace."""
        return []

    def names(self) -> list[str] | None:
        """Each sample's file, where it has one."""
        return None

    def is_random_access(self) -> bool:
        """Whether `items` reads nothing until an item is loaded."""
        return False

    def blocks(self) -> Iterator[np.ndarray] | None:
        """The images as NHWC, many at a time, if they are one array."""
        return None

    def extent(self) -> Extent | None:
        """Of all the values, where that is quicker to find than decoding them."""
        return None

    def labels(self) -> Labels | None:
        """None if the set has none. Raises UserError if it has some that cannot be used."""
        return None

    def captions(self) -> list[list[str]] | None:
        """Each sample's, or None if the set has none."""
        return None

    def points(self) -> Iterator[np.ndarray]:
        """`[N, D]` in the type that they are stored in, a slice at a time."""
        raise UserError(
            f'the MLP takes points, from an array or a CSV file, but {self.path} holds images; use model.kind = "dcgan"'
        )

    def mapped(self) -> np.ndarray | None:
        """The samples as they are stored, if they are one array that can be used without a copy."""
        return None

    def sample_shape(self) -> tuple[int, ...]:
        """`(D,)` for points, or the height, width and channels of the first picture that can be read."""
        for item in self.items():
            with suppress(OSError, UnreadablePicture), item.opened() as picture:
                return picture_shape(picture)
        raise UserError(f"none of the images in {self.path} could be read")
