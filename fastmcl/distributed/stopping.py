"""Signals that ask a run to save and stop, and the step at which all ranks do."""

import atexit
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastmcl.distributed.ranks import Ranks

STOP_SIGNALS = tuple(
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
    if hasattr(signal, name)  # Windows has the first two, and alone has the last.
)
SECONDS_BETWEEN_VOTES = 0.5
MOST_STEPS_BETWEEN_VOTES = 100


class Interrupted(BaseException):
    """A stop signal arrived inside `StopSignals.interrupting`. No library's `except Exception` swallows it."""


class StopSignals:
    """Remembers the first stop signal, from `listen` until `close`, which puts the earlier handlers back."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._before: dict[signal.Signals, Any] = {}
        self._interrupting = False

    def listen(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return  # Python gives signals to the main thread alone.
        for number in STOP_SIGNALS:
            handler = signal.getsignal(number)
            under_nohup = number.name == "SIGHUP" and handler == signal.SIG_IGN
            # None is a handler that was installed from C, which could not be put back.
            if number not in self._before and handler is not None and not under_nohup:
                self._before[number] = handler
                signal.signal(number, self._remember)

    def close(self) -> None:
        while self._before:
            signal.signal(*self._before.popitem())

    def hold_until_exit(self) -> None:
        """For a command that is stopping: `close` then leaves the handlers, lest a later signal replace its status."""
        self._before.clear()
        atexit.register(_ignore_stop_signals)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For slow work that can be dropped: a stop signal raises Interrupted inside the block."""
        try:
            self._interrupting = True
            if self.received is not None:
                raise Interrupted
            yield
        finally:
            self._interrupting = False

    def _remember(self, number: int, frame: object) -> None:
        self.received = self.received or signal.Signals(number)
        if self._interrupting:
            self._interrupting = False
            raise Interrupted


def _ignore_stop_signals() -> None:
    """Python drops its own handlers as it exits."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Stop(NamedTuple):
    signal: signal.Signals | None
    """None when it was asked for without a signal."""


class StopVote:
    """Gives every rank the same answer to whether any has had a stop signal, or `wanted` to stop."""

    def __init__(self, ranks: Ranks, signals: StopSignals, wanted: Callable[[], bool] = lambda: False) -> None:
        self._ranks, self._signals, self._wanted = ranks, signals, wanted
        self._interval = self._countdown = 1
        self._voted_at = time.perf_counter()

    def after_step(self) -> Stop | None:
        """A vote also fixes the next one's step, so most steps exchange nothing."""
        self._countdown -= 1
        return None if self._countdown > 0 else self.now()

    def now(self) -> Stop | None:
        now = time.perf_counter()
        number, wanted, step_seconds = self._ranks.greatest(
            self._signals.received or 0,
            self._wanted(),
            (now - self._voted_at) / max(1, self._interval - self._countdown),
        )
        if self._ranks.count > 1:
            steps = int(SECONDS_BETWEEN_VOTES / max(step_seconds, 1e-6))
            # A device's queue hides the cost of the first few steps, so the interval grows gradually.
            self._interval = max(1, min(steps, 2 * self._interval, MOST_STEPS_BETWEEN_VOTES))
        self._countdown, self._voted_at = self._interval, now
        if number:
            return Stop(signal.Signals(int(number)))
        return Stop(None) if wanted else None
