"""Printing. A user's text is never read as markup or as a control sequence."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from fastmcl.data import decode

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str, style: str = "") -> None:
    out.print(Text(printable(text), style=style), soft_wrap=True)


def warn(text: str) -> None:
    err.print(Text(f"warning: {printable(text)}", style="yellow"), soft_wrap=True)


def complain(text: str) -> None:
    lines = "\n".join(map(printable, text.split("\n")))
    err.print(Text.assemble(("error: ", "bold red"), lines), soft_wrap=True)


def print_table(title: str, columns: list[str], rows: Iterable[Iterable[str]], text_columns: int = 1) -> None:
    """The first columns are text, and the rest are figures."""
    table = Table(title=Text(printable(title)), title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for index, column in enumerate(columns):
        table.add_column(Text(column), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    # A log file has no width, so nothing in it is wrapped.
    (out if out.is_terminal else Console(width=240, markup=False, highlight=False)).print(table)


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
def counting(activity: str) -> Iterator[decode.Progress]:
    counter = Counter(activity)
    try:
        yield counter
    finally:
        counter.close()
