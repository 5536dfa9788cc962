"""Stacked MNIST (Metz et al., 2017), from any labelled set: three random grey pictures as one picture's channels."""

from pathlib import Path

import numpy as np

from fastmcl.data.array_files import read_array, write_npy_header
from fastmcl.data.arrays import release_pages
from fastmcl.data.cache import cache_key, made_once
from fastmcl.data.digests import array_digest
from fastmcl.data.load import Samples
from fastmcl.files import atomic_file, require_disk_space

USES = 6
"""How often each grey picture appears: twice in each channel, so that MNIST gives 120,000 samples."""
CHANNELS = 3


def stacked(grey: Samples, labels: np.ndarray, cache: Path) -> Samples:
    """A sample's class is its mode: its channels' `labels` as the digits of one number, red's first."""
    count, height, width, _ = grey.array.shape
    # RandomState's stream is frozen, so a run finds the same set under any later NumPy.
    chosen = np.random.RandomState(0).permutation(USES * count).reshape(-1, CHANNELS) % count
    file = cache / "decoded" / f"{cache_key(['stacked', grey.digest()])}.npy"

    def write() -> str:
        require_disk_space(file, USES * grey.array.nbytes, "the stacked set", "use another disk for data.cache")
        rows = max(1, 2**22 // (height * width))
        with atomic_file(file) as out:
            write_npy_header(out, (len(chosen), height, width, CHANNELS))
            for start in range(0, len(chosen), rows):
                out.write(grey.array[chosen[start : start + rows], :, :, 0].transpose(0, 2, 3, 1).tobytes())
                release_pages(grey.array)
        return array_digest(read_array(file))

    digest = made_once(file, write)
    classes = int(labels.max()) + 1
    modes = np.ravel_multi_index(tuple(labels[chosen].T), (classes,) * CHANNELS)
    account = [*grey.account, f"stacked three pictures to a sample, for {classes**CHANNELS:,} modes"]
    return Samples(read_array(file), lambda: modes, grey.notes, account=account, known_digest=lambda: digest)
