"""Signals that ask a run to save and stop, and the step at which all ranks do."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fastmcl.training.ranks import Ranks

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
SECONDS_BETWEEN_VOTES = 0.5
MOST_STEPS_BETWEEN_VOTES = 100


class StopVote:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._received = 0
        self._interval = self._countdown = 1
        self._voted_at = time.perf_counter()

    @contextmanager
    def listening(self) -> Iterator[None]:
        def remember(number: int, frame: object) -> None:
            self._received = number

        before = {number: signal.signal(number, remember) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            # A signal often comes twice, directly and through torchrun; the second must not cut the exit short.
            for number, handler in before.items():
                signal.signal(number, signal.SIG_IGN if self._received else handler)

    def after_step(self) -> signal.Signals | None:
        """Every rank gets the same answer. A vote also fixes the next one's step, so most steps exchange nothing."""
        self._countdown -= 1
        if self._countdown > 0:
            return None
        now = time.perf_counter()
        number, step_seconds = self._ranks.greatest(self._received, (now - self._voted_at) / self._interval)
        if self._ranks.count > 1:
            steps = int(SECONDS_BETWEEN_VOTES / max(step_seconds, 1e-6))
            self._interval = max(1, min(steps, MOST_STEPS_BETWEEN_VOTES))
        self._countdown, self._voted_at = self._interval, now
        self._received = self._received or int(number)
        return signal.Signals(int(number)) if number else None
