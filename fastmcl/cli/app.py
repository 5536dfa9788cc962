"""The `fastmcl` program."""

import atexit
import gc
import io
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from fastmcl import __version__
from fastmcl.cli import artifacts, bench, check, judge, pack, presets, reproduce, train
from fastmcl.errors import FastmclError, UserError

app = Typer(
    help="Train GANs on your own images. To start: fastmcl train --data FOLDER",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command()(presets.presets)
app.command()(artifacts.sample)
app.command()(artifacts.interpolate)
app.command()(artifacts.mix)
app.command()(artifacts.project)
app.command("eval")(judge.evaluate)
app.command()(judge.report)
app.command()(artifacts.export)
app.command()(reproduce.sweep)
app.command()(pack.pack)
app.command()(check.check)
app.command()(reproduce.reproduce)
app.add_typer(bench.app, name="bench")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fastmcl {__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _fail(message: str, status: int) -> None:
    from fastmcl.display import terminal

    terminal.complain(message)
    sys.exit(status)


def main() -> None:
    atexit.register(gc.freeze)  # Python would otherwise search all of torch for garbage, several times, as it exits.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A cluster's locale may not be UTF-8.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fastmcl")
    except FastmclError as error:
        _fail(str(error), error.exit_status)
    except (RuntimeError, MemoryError) as error:
        from fastmcl.device import allocation_failure, is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _fail(f"there is not enough memory for this command: {allocation_failure(error)}", UserError.exit_status)
