"""All that the data of runs from versions 0.1 and 0.2 needs, so that they resume."""

import hashlib
import re

from fastmcl.data.arrays import spread
from fastmcl.data.dataset import Dataset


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
