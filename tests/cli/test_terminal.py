"""What the commands show on a terminal of 80 columns, and how soon."""

import io
import re
import sys

import pytest
from rich.console import Console
from typer.main import get_command

from fastmcl import __version__
from fastmcl.cli import bench_tables
from fastmcl.cli.app import app
from fastmcl.config.resolve import load_config
from fastmcl.display import terminal
from fastmcl.display.progress import Display
from helpers.commands import finish, start

COLUMNS = 80
ASK_FOR_HELP = """
import contextlib, sys
from fastmcl.cli.app import main
for words in sys.argv[1:]:
    sys.argv = ["fastmcl", *words.split()]
    with contextlib.suppress(SystemExit):
        main()
print("imported:", sorted({"torch", "numpy"} & sys.modules.keys()))
"""


@pytest.fixture
def screen(monkeypatch):
    """Gives the lines that have been written to a terminal, without their control sequences."""
    console = Console(file=io.StringIO(), width=COLUMNS, force_terminal=True, markup=False, highlight=False)
    monkeypatch.setattr(terminal, "out", console)
    monkeypatch.setattr(terminal, "err", console)

    def lines():
        shown = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", console.file.getvalue()))
        assert max(map(len, shown)) <= COLUMNS
        return shown

    return lines


def command_names(group, prefix=""):
    for name, command in getattr(group, "commands", {}).items():
        yield prefix + name
        yield from command_names(command, f"{name} ")


def test_the_version_and_every_help_fit_and_come_without_torch(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(COLUMNS))
    asked = ["--help", *(f"{name} --help" for name in command_names(get_command(app)))]
    lines = finish(start(sys.executable, "-c", ASK_FOR_HELP, "--version", *asked)).out.splitlines()
    assert (lines[0], lines[-1]) == (f"fastmcl {__version__}", "imported: []")
    assert sum(line.startswith("Usage:") for line in lines) == len(asked) > 10
    assert [line for line in lines if len(line) > COLUMNS or re.search(r"[a-z]\.\.\.$", line)] == []


def test_a_run_leaves_a_summary(screen, fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "run", "--steps", 2)
    *_, time, losses, heads, end = filter(None, screen())
    assert time.startswith("time ") and re.fullmatch(r"losses  discriminator [\d.]+, generator [\d.]+", losses)
    assert re.fullmatch(r"heads   \d+ of 10 in use", heads) and end.startswith("finished at step 2")


def test_the_live_panel_hides_terms_with_no_weight_and_keeps_each_value_by_its_name(screen, tmp_path):
    weighted = ["loss", "expert", "fake", "non_expert", "balance", "lcnn_real"]
    record = {"step": 1, "seconds": 1.0, "ms_per_step": 1.0, "images_per_second": 1.0}
    record |= {f"discriminator.{name}": 0.0123 for name in [*weighted, "sparsity", "lcnn_fake"]}
    display = Display()
    display.on_start(load_config("mnist", {"loss.lcnn_real": 0.1, "loss.lcnn_fake": 0.0}), tmp_path, 0)
    display.on_log(record)
    display.on_busy("scoring")
    display.on_end(None)
    assert {name for line in screen() for name in re.findall(r"(\w+) 0\.0123", line)} == set(weighted)


def test_tables_keep_long_numbers_whole_and_drop_what_nothing_measured(screen):
    cell = {"ms": 123.4567, "spread": 0.5, "graph_ms": 98.7654, "extra_mib": 12345.6, "launches": None}
    variants = {"fastmcl": cell, "compiled, reduce-overhead, with a long name": cell, "unmeasured": {"ms": None}}
    bench_tables._print_variants("a shape", variants, bench_tables.LOSS_TABLES)
    text = "\n".join(screen())
    assert [text.count(number) for number in ("123,456.7", "98,765.4", "12,345.6")] == [2, 2, 2]
    assert "lower is better" in text and not re.search("n/a|launches|unmeasured", text)
