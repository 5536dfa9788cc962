"""A dataset that is a single array, and so can be read a block at a time."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fastmcl.data.account import Account
from fastmcl.data.arrays import Layout, Sliceable, slices
from fastmcl.data.ranges import Extent
from fastmcl.data.source import Item, Source


class ImageArray(Source):
    def __init__(self, path: Path, array: Sliceable, as_nhwc: Layout, has_range: bool) -> None:
        """`has_range` says whether data.range is set."""
        super().__init__(path, Account())
        self._array, self._as_nhwc, self._has_range = array, as_nhwc, has_range

    def __len__(self) -> int:
        return self._array.shape[0]

    def version(self) -> list[object]:
        raise NotImplementedError("only the array's owner can tell whether it has changed")

    def blocks(self) -> Iterator[np.ndarray]:
        return map(self._as_nhwc, slices(self._array))

    def items(self) -> Iterator[Item]:
        for index, row in enumerate(row for block in self.blocks() for row in block):
            yield Item(f"{self.path.name} row {index}", partial(np.asarray, row), row.nbytes)

    def extent(self) -> Extent | None:
        """None if a value is not finite."""
        whole = None
        for extent in map(Extent.of, self.blocks()):
            if not extent.is_finite:
                return None
            whole = extent if whole is None else whole.including(extent)
            if whole.kind == "uint8" and whole.high > 1 and not self._has_range:
                break
        return whole
