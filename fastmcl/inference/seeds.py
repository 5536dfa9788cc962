"""Seeds that each name one image."""

import itertools
import re
from collections.abc import Iterable
from numbers import Integral

import numpy as np

from fastmcl.errors import UserError

LARGEST_SEED = 2**32 - 1
MOST_LATENTS = 100_000

Seeds = str | int | Iterable[int]
"""Numbers, or text such as "3-5,9"."""


def _span(part: str, option: str) -> range:
    found = re.fullmatch(r"\s*([0-9]{1,20})\s*(?:-\s*([0-9]{1,20})\s*)?", part)
    if found is None:
        raise UserError(f"{option} takes whole numbers from 0 and ranges, as in 3-5,9; got {part[:40]!r}")
    first, last = int(found[1]), int(found[2] or found[1])
    if last < first:
        raise UserError(f"a range of {option} must rise, as in {last}-{first}; got {first}-{last}")
    return range(first, last + 1)


def listed_seeds(seeds: Seeds, option: str = "--seeds") -> list[int]:
    """In the order given. A range that is too long is refused without being counted out."""
    if isinstance(seeds, str):
        seeds = itertools.chain.from_iterable(_span(part, option) for part in seeds.split(","))
    listed = list(itertools.islice(seeds, MOST_LATENTS + 1)) if isinstance(seeds, Iterable) else [seeds]
    if not 1 <= len(listed) <= MOST_LATENTS:
        more = " images; --count draws any number" * (option == "--seeds")
        raise UserError(f"{option} must name from 1 to {MOST_LATENTS:,}{more}")
    for seed in listed:
        if not isinstance(seed, Integral) or not 0 <= seed <= LARGEST_SEED:
            raise UserError(f"a seed must be a whole number from 0 to {LARGEST_SEED}; got {seed!r}")
    return [int(seed) for seed in listed]


def noise_of_seeds(seeds: list[int], size: int) -> np.ndarray:
    """`RandomState(seed).randn(size)` for each, as NVIDIA's code has it. NumPy promises never to change that stream."""
    noise, random = np.empty((len(seeds), size), np.float32), np.random.RandomState()
    for row, seed in zip(noise, seeds, strict=True):
        random.seed(seed)  # Many times faster than making another.
        row[:] = random.randn(size)
    return noise
