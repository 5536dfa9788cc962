"""One row of `fastmcl check`'s table."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from fastmcl.device import float64_device


@dataclass(frozen=True)
class Finding:
    name: str
    error: float | None = None
    """None when the check does not apply."""
    allowed: float | None = None
    remark: str = ""
    """Why the check does not apply, or where its error is largest."""
    remedy: str = ""
    """A setting that avoids the mismatch."""

    @property
    def failed(self) -> bool:
        return self.error is not None and self.allowed is not None and not self.error <= self.allowed


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of what was expected. Anything not finite counts as infinite."""
    expected = expected.detach().to(float64_device(expected.device)).double()
    error = ((found.detach().to(expected.device).double() - expected).norm() / expected.norm().clamp(min=1e-30)).item()
    return error if math.isfinite(error) else math.inf


def worst(name: str, errors: Iterable[tuple[str, float, float]], remedy: str = "") -> Finding:
    """From (place, error, allowed error), the one that comes closest to failing."""
    if not (entries := list(errors)):
        return Finding(name, remark="not in use")
    place, error, allowed = max(entries, key=lambda entry: entry[1] / max(entry[2], 1e-30))
    return Finding(name, error, allowed, place, remedy)
