"""The three ways in which `fastmcl train` acts on a request."""

from contextlib import closing

from fastmcl.device import choose_device
from fastmcl.display import terminal
from fastmcl.display.outlet import unfailing_output
from fastmcl.display.progress import Display
from fastmcl.distributed.ranks import is_first_rank
from fastmcl.distributed.stopping import StopSignals
from fastmcl.errors import STOPPED_STATUS, FastmclError
from fastmcl.training.assemble import engine_config_for
from fastmcl.training.dry_run import dry_run
from fastmcl.training.plan import Request, make_plan
from fastmcl.training.session import run_training


def train_here(request: Request, profile: bool) -> int:
    """Train in this process, which may be one of a job's ranks, and return the exit status."""
    with closing(StopSignals()) as signals, unfailing_output():
        display = Display(in_command=True)
        try:
            status = 0 if run_training(request, [display], signals, profile).finished else STOPPED_STATUS
        except FastmclError as error:
            if is_first_rank() and not display.showed_error:
                raise
            status = error.exit_status
        if signals.received is not None or status == STOPPED_STATUS:
            signals.hold_until_exit()
    return status


def launch_ranks(request: Request, ranks: int, arguments: list[str]) -> int:
    """Refuse a plain mistake at once, or else run the command as that many ranks. Return the job's exit status."""
    from fastmcl.distributed.launch import launch  # torchrun takes a while to import.

    config = make_plan(request, request.folder(), ranks, lambda _: None).config
    engine_config_for(config, choose_device(config.engine.device, ranks - 1))
    return launch(ranks, ["-m", "fastmcl", *arguments])


def print_plan(request: Request, ranks: int) -> None:
    for line in dry_run(request, ranks, terminal.warn).splitlines():
        terminal.out.print(terminal.printable(line), soft_wrap=True)  # Unwrapped, so that it stays TOML.
