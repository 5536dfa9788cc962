"""Printing. A user's text is never read as markup or as a control sequence."""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrapped(text: str, console: Console) -> str:
    """On a terminal, lines break between words, under the text of a "label   text" line. A log keeps them whole."""
    if not console.is_terminal:
        return text
    label = re.match(r"\w* {2,}", text)
    indent = " " * (label.end() if label else 0)
    lines = textwrap.wrap(text, console.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines)


def say(text: str, style: str = "") -> None:
    out.print(Text(_wrapped(printable(text), out), style=style), soft_wrap=True)


def say_command(lead: str, command: str) -> None:
    """The command is never broken into lines, so that it can be copied."""
    say(lead if out.is_terminal else f"{lead} {command}")
    if out.is_terminal:
        out.print(Text(f"  {printable(command)}"), soft_wrap=True)


def warn(text: str) -> None:
    err.print(Text(_wrapped(f"warning: {printable(text)}", err), style="yellow"), soft_wrap=True)


def complain(text: str) -> None:
    message = Text("\n".join(_wrapped(printable(line), err) for line in f"error: {text}".split("\n")))
    message.stylize("bold red", 0, len("error:"))
    err.print(message, soft_wrap=True)


def print_table(title: str, columns: list[str], rows: Iterable[Iterable[str]], text_columns: int = 1) -> None:
    """The first columns are text, of which only the last may wrap. The rest are figures, which are never split."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, column in enumerate(columns):
        justify: Any = "left" if index < text_columns else "right"
        table.add_column(Text(column), justify=justify, overflow="fold", no_wrap=index != text_columns - 1)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(title, "bold")
    out.print(table)


class Counter:
    """A progress bar on a terminal, and a line at each tenth elsewhere."""

    def __init__(self, activity: str) -> None:
        self._activity, self._tenths = activity, -1
        self._bar = Progress(
            activity, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), console=out, transient=True
        )
        self._task = self._bar.add_task(activity)

    def __call__(self, done: int, total: int) -> None:
        if out.is_terminal:
            self._bar.update(self._task, completed=done, total=total)
            self._bar.start()
            if done == total:
                self.close()
        elif 10 * done // total != self._tenths:
            self._tenths = 10 * done // total
            say(f"{self._activity} {done:,}/{total:,}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def counters() -> Iterator[Callable[[str], Counter]]:
    """Gives a function from an activity's name to its counter, and closes them all at the end."""
    with ExitStack() as stack:
        yield lambda activity: stack.enter_context(closing(Counter(activity)))
