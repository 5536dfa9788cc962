"""A run as it goes: a live panel on a terminal, and plain lines elsewhere."""

import functools
import shlex
import warnings
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from fastmcl import plugins
from fastmcl.config import Config
from fastmcl.display import terminal
from fastmcl.display.tables import print_profile, score_line
from fastmcl.engine.profiling import Profile
from fastmcl.errors import FastmclError
from fastmcl.metrics.heads import dead_heads
from fastmcl.tasks.task import task_for
from fastmcl.training.callbacks import Callback, Outcome, Record
from fastmcl.training.dead_heads import SHARE

Arguments = ParamSpec("Arguments")


def _terms(record: Record, hidden: set[str]) -> dict[str, list[str]]:
    """Each phase's loss and terms, as "name value"."""
    lines: dict[str, list[str]] = {}
    for key, value in record.items():
        phase, _, name = key.partition(".")
        if name and isinstance(value, float) and key not in hidden:
            lines.setdefault(phase, []).append(f"{name} {value:.3g}")
    return lines


def _packed(terms: list[str], width: int) -> str:
    """Lines that never part a term's name from its value."""
    lines = terms[:1]
    for term in terms[1:]:
        if len(lines[-1]) + 2 + len(term) <= width:
            lines[-1] += f"  {term}"
        else:
            lines.append(term)
    return "\n".join(lines)


def _percentages(shares: list[float]) -> str:
    return " ".join(f"{share:.0%}" for share in shares)


def _unfailing(method: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """No fault in showing a run may end it. Python's warnings say each fault once."""

    @functools.wraps(method)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        try:
            method(*arguments, **options)
        except (Exception, SystemExit) as error:  # rich exits when its pipe is closed.
            warnings.warn(f"the display failed, and training goes on: {error!r}", stacklevel=1)

    return guarded


class Display(Callback):
    def __init__(self, in_command: bool = False) -> None:
        """Outside the command, errors are left to be raised, and advice is given as Python."""
        self._in_command, self.showed_error = in_command, False
        self._hidden: set[str] = set()
        self._scores = ""
        self._counters: dict[str, terminal.Counter] = {}
        self._spinner: Spinner | None = None
        self._step = self._total = 0
        self._record: dict[str, Any] = {}
        self._live = Live(console=terminal.out, get_renderable=self._render, refresh_per_second=4, transient=True)

    def on_start(self, config: Config, folder: Path, step: int) -> None:
        self._hidden = task_for(config).unweighted_terms
        self.on_step(step, config.train.steps)

    @_unfailing
    def _close(self) -> None:
        for counter in self._counters.values():
            counter.close()
        self._live.stop()

    @_unfailing
    def on_error(self, error: FastmclError) -> None:
        self._close()
        if self._in_command:
            terminal.complain(str(error))
            self.showed_error = True

    @_unfailing
    def on_end(self, outcome: Outcome | None) -> None:
        self._close()
        if outcome is None:
            return
        for line in self._summary():
            terminal.say(line)
        if outcome.finished:
            terminal.say(f"finished at step {outcome.step}; samples are in {outcome.folder / 'samples'}")
            return
        cause = "a callback" if outcome.stopped_by is None else outcome.stopped_by.name
        stopped = f"stopped by {cause} and saved at step {outcome.step}; continue with:"
        terminal.say_command(stopped, self._how_to_resume(str(outcome.folder)))

    def _how_to_resume(self, folder: str) -> str:
        if not self._in_command:
            return f"fastmcl.train(resume={folder!r})"
        return shlex.join(["fastmcl", "train", "--resume", folder, *(f"--plugin={name}" for name in plugins.loaded)])

    def _summary(self) -> list[str]:
        """What the live panel showed last, since it goes when the run ends."""
        record = self._record
        if not record:
            return []
        time = timedelta(seconds=round(record["seconds"]))
        lines = [f"time    {time}, lately at {record['images_per_second']:,.0f} images/s"]
        losses = (f"{key.removesuffix('.loss')} {value:.3g}" for key, value in record.items() if key.endswith(".loss"))
        lines.append(f"losses  {', '.join(losses)}")
        if len(shares := record.get(SHARE, [])) > 1:
            lines.append(f"heads   {len(shares) - len(dead_heads(np.array(shares)))} of {len(shares)} in use")
        return [*lines, f"scores  {self._scores}"] if self._scores else lines

    @_unfailing
    def on_note(self, text: str) -> None:
        terminal.say(text)

    @_unfailing
    def on_warning(self, text: str) -> None:
        terminal.warn(text)

    def on_decoding(self, done: int, total: int) -> None:
        self.on_progress("decoding", done, total)

    @_unfailing
    def on_progress(self, activity: str, done: int, total: int) -> None:
        if activity not in self._counters:
            self._counters[activity] = terminal.Counter(activity)
        self._counters[activity](done, total)

    @_unfailing
    def on_busy(self, activity: str) -> None:
        if terminal.out.is_terminal:
            self._spinner = Spinner("dots", Text(f"{activity}…"))
            self._live.start()
        else:
            terminal.say(f"{activity}…")

    @_unfailing
    def on_profile(self, profile: Profile) -> None:
        print_profile(profile)

    def on_step(self, step: int, total: int) -> None:
        self._step, self._total, self._spinner = step, total, None

    @_unfailing
    def on_log(self, record: Record) -> None:
        self._record = record
        if not terminal.out.is_terminal:
            phases = _terms(record, self._hidden).items()
            parts = [self._pace(), *(f"{phase}: {'  '.join(terms)}" for phase, terms in phases)]
            terminal.say(" | ".join(parts + ([f"heads {_percentages(record[SHARE])}"] if SHARE in record else [])))
        if "scores" in record:
            self._scores = f"step {record['step']}: {score_line(record['scores'])}"
            terminal.say(f"scores at {self._scores}")

    def _pace(self) -> str:
        pace = f"step {self._step}/{self._total}"
        if self._record:
            left = timedelta(seconds=round((self._total - self._step) * self._record["ms_per_step"] / 1000))
            pace += f"  {self._record['images_per_second']:,.0f} images/s  {left} left"
        return pace

    def _render(self) -> RenderableType:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        phases = _terms(self._record, self._hidden)
        for phase, terms in phases.items():
            table.add_row(phase, _packed(terms, terminal.out.width - max(map(len, phases)) - 2))
        if shares := self._record.get(SHARE):
            dead = dead_heads(np.array(shares))
            cells = (Text(f"{share:.0%}", "red" if head in dead else "green") for head, share in enumerate(shares))
            table.add_row("heads", Text(" ").join(cells))
        progress = Table.grid(padding=(0, 2))
        if self._total:
            progress.add_row(ProgressBar(self._total, self._step, width=20), self._pace())
        return Group(progress, table, *([self._spinner] if self._spinner else []))
