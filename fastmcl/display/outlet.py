"""Output that can neither fail nor hold up training, whatever becomes of the pipe, file or terminal behind it."""

import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

BACKLOG = 10_000
"""Writes that may wait for a slow reader. Beyond that the oldest are dropped."""
PATIENCE_SECONDS = 3
"""How long the end of a run waits for a reader that takes nothing."""


class Outlet(io.TextIOBase):
    """Stands in for a stream, and writes to it from a thread. What the stream refuses is dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._descriptor = stream, _descriptor(stream)
        self._is_terminal = self._descriptor is not None and os.isatty(self._descriptor)
        self._waiting: deque[str] = deque(maxlen=BACKLOG)
        self._changed, self._closing, self._written = threading.Condition(), False, 0
        with suppress(OSError, ValueError):
            stream.flush()
        self._thread = threading.Thread(target=self._pump, daemon=True)
        self._thread.start()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, text: str) -> int:
        if not self._closing:
            with self._changed:
                self._waiting.append(text)
                self._changed.notify()
        else:  # A logger that was made during the run may keep this stream after it.
            with suppress(OSError, ValueError):
                self._send(text)
        return len(text)

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
        written = -1
        while self._thread.is_alive() and written != self._written:
            written = self._written
            self._thread.join(PATIENCE_SECONDS)

    def __del__(self) -> None:
        """A stream would close itself here, and wait again."""

    def _pump(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                if not self._waiting:
                    return
                text = self._waiting.popleft()
            with suppress(OSError, ValueError):
                self._send(text)
            self._written += 1

    def _send(self, text: str) -> None:
        if self._descriptor is None:
            self._stream.write(text)
            return
        # Past Python's buffer, whose lock a blocked write would still hold when the interpreter exits.
        content = text.encode(self.encoding, "backslashreplace")
        while content:
            try:
                content = content[os.write(self._descriptor, content) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])


def _descriptor(stream: Any) -> int | None:
    try:
        return stream.fileno()
    except (AttributeError, OSError, ValueError):
        return None


def _share_a_file(first: TextIO, second: TextIO) -> bool:
    one, other = _descriptor(first), _descriptor(second)
    try:
        return one is not None and other is not None and os.path.sameopenfile(one, other)
    except OSError:
        return False


@contextmanager
def unfailing_output() -> Iterator[None]:
    """Send stdout and stderr through outlets: through one if they lead to the same place, to keep their order."""
    with ExitStack() as stack:
        out: Any = sys.stdout and stack.enter_context(closing(Outlet(sys.stdout)))
        err: Any = out
        if not _share_a_file(sys.stdout, sys.stderr):
            err = sys.stderr and stack.enter_context(closing(Outlet(sys.stderr)))
        with redirect_stdout(out), redirect_stderr(err):
            yield
