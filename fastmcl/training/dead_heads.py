"""The callback that warns when heads have died."""

from pathlib import Path

import numpy as np

from fastmcl.config import Config
from fastmcl.metrics.heads import dead_heads
from fastmcl.training.callbacks import Callback, Callbacks, Record

SHARE = "discriminator.share"
STEPS_TO_JUDGE = 100
"""Shares are judged over at least this many steps, since a few batches are noisy."""
STEPS_TO_SETTLE = 200
"""Heads often start idle and come into use by themselves."""


class DeadHeads(Callback):
    def __init__(self, audience: Callbacks) -> None:
        self._audience, self._logged_at = audience, 0
        self._dead: list[int] = []
        self._window, self._window_steps = np.zeros(()), 0

    def on_start(self, config: Config, folder: Path, step: int) -> None:
        self._logged_at = step

    def on_log(self, record: Record) -> None:
        if SHARE not in record:
            return
        shares, step = np.array(record[SHARE]), record["step"]
        steps, self._logged_at = step - self._logged_at, step
        if step <= STEPS_TO_SETTLE:
            return
        self._window, self._window_steps = self._window + shares * steps, self._window_steps + steps
        if self._window_steps < STEPS_TO_JUDGE:
            return
        dead, self._window, self._window_steps = dead_heads(self._window), np.zeros(()), 0
        if len(dead) > len(self._dead):
            names = ", ".join(map(str, dead))
            self._audience.warn(
                f"{len(dead)} of {len(shares)} heads have died by step {step} (head {names}): they are the expert of "
                "almost no real sample. A higher loss.beta_load keeps more in use"
            )
        elif self._dead and not dead:
            self._audience.note(f"all {len(shares)} heads are in use again at step {step}")
        if len(dead) > len(self._dead) or not dead:
            self._dead = dead
