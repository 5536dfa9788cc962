"""All that the data of runs from versions 0.1 and 0.2 needs, so that they resume."""

import hashlib
import re
from typing import NamedTuple

from fastmcl.config.data import DataSettings
from fastmcl.data.arrays import spread
from fastmcl.data.dataset import Dataset


class ReadingRules(NamedTuple):
    """What those versions did not do. Each would change the samples or the labels of one of their runs."""

    reads_tiff_pages: bool
    reads_joined_tars: bool
    reads_csv_comments_and_totals: bool
    reads_linked_images: bool
    follows_links_last: bool
    names_classes: bool
    turns_pil_images: bool
    allows_float64: bool

    @classmethod
    def of(cls, settings: DataSettings) -> "ReadingRules":
        return cls._make(not settings.legacy for _ in cls._fields)


def is_same_data(saved: str, now: str, dataset: Dataset) -> bool:
    """Whether `dataset`, whose fingerprint is `now`, is the data of a checkpoint that kept `saved`."""
    if not re.fullmatch(r"\d+ samples, [0-9a-f]{16}", saved):
        return saved == now
    digest = hashlib.sha256(spread(dataset.array, 1024).tobytes())  # Format 1 hashed only these rows.
    if "captions" in dataset.columns:
        digest.update(dataset.digest("captions").encode())
    elif dataset.conditions is not None:
        digest.update(spread(dataset.conditions, 1024).tobytes())
    return saved == f"{len(dataset)} samples, {digest.hexdigest()[:16]}"
