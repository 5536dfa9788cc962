"""Images followed by their mirror images, as one array that holds no second copy."""

from typing import Any

import numpy as np

from fastmcl.data.arrays import release_pages


class Mirrored:
    """Row N + i is row i of the NHWC `images`, flipped left to right."""

    def __init__(self, images: np.ndarray) -> None:
        self.images = images
        self.shape = (2 * len(images), *images.shape[1:])
        self.dtype, self.ndim, self.nbytes = images.dtype, images.ndim, 2 * images.nbytes

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        if ((rows < -len(self)) | (rows >= len(self))).any():
            raise IndexError(f"there are {len(self)} images")
        is_flipped, originals = np.divmod(rows.ravel() % len(self), len(self.images))
        taken = np.asarray(self.images[originals])
        release_pages(self.images)
        taken[is_flipped == 1] = taken[is_flipped == 1, :, ::-1]
        return taken.reshape(*rows.shape, *self.shape[1:])[(*[slice(None)] * rows.ndim, *rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
