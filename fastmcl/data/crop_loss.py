"""How much of a set's pictures the crop discards, and what would keep more."""

from collections import Counter

import numpy as np

from fastmcl.config.data import size_text
from fastmcl.data.account import Account
from fastmcl.data.frame import Frame
from fastmcl.models.grid import GridSizes

WORTH_SAYING = 0.2


class CropLoss:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._aspects: Counter[float] = Counter()

    def add(self, aspect: float) -> None:
        """A picture's width over its height. Rounding bounds the number of kinds."""
        self._aspects[float(f"{aspect:.3g}")] += 1

    def _discarded(self, size: tuple[int, int]) -> float:
        """The fraction of the average picture that a crop to this height and width loses."""
        ratios = np.array(list(self._aspects)) * size[0] / size[1]
        return float(1 - np.average(np.minimum(ratios, 1 / ratios), weights=list(self._aspects.values())))

    def note(self, account: Account) -> None:
        size = self._frame.height, self._frame.width
        if self._frame.fit != "crop" or (lost := self._discarded(size)) < WORTH_SAYING:
            return
        advice = 'data.fit = "pad" or "stretch" keeps it all'
        best = min(GridSizes(max(size), max(size)).all(), key=self._discarded, default=size)
        if self._discarded(best) <= lost / 2:
            advice += (
                f", and data.size = {size_text(*best)}, if the model takes it, keeps {1 - self._discarded(best):.0%}"
            )
        account.add("crop", f"discards {lost:.0%} of the average picture; {advice}")
