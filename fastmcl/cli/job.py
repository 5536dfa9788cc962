"""The three ways in which `fastmcl train` acts on a request."""

from contextlib import closing

from fastmcl.cli import terminal
from fastmcl.cli.display import Display
from fastmcl.cli.outlet import unfailing_output
from fastmcl.config_files import to_toml
from fastmcl.devices import choose_device
from fastmcl.distributed.ranks import is_first_rank
from fastmcl.distributed.stopping import StopSignals
from fastmcl.errors import STOPPED_STATUS, FastmclError
from fastmcl.tasks.samples import load_samples, shapes_need_data, shapes_of
from fastmcl.training.plan import Request, check_plan_fits, make_plan
from fastmcl.training.resume import describe_changes
from fastmcl.training.session import run_training
from fastmcl.training.summary import describe_engine
from fastmcl.training.transfer import check_generator_fits
from fastmcl.training.tuning import decide_tuning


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
    decide_tuning(config, choose_device(config.engine.device, ranks - 1))
    return launch(ranks, ["-m", "fastmcl", *arguments])


def print_plan(request: Request, ranks: int) -> None:
    folder = request.folder()
    plan = make_plan(request, folder, ranks, terminal.warn)
    config = plan.config
    tuning = decide_tuning(config, choose_device(config.engine.device))
    check_plan_fits(plan, folder, tuning, ranks)
    if plan.source is not None and shapes_need_data(config):
        check_generator_fits(config, shapes_of(config, load_samples(config)), plan.source)
    lines = *describe_engine(config, tuning, ranks), *tuning.notes, *describe_changes(plan.changes, plan.step)
    comments = [f"# {line}" for line in lines]
    if plan.awaiting_set_size:
        comments.append('# What is "auto" under [optimizer] is decided when the set has been counted.')
    for line in [*comments, "", *to_toml(config, plan.awaiting_set_size).splitlines()]:
        terminal.out.print(terminal.printable(line), soft_wrap=True)  # Unwrapped, so that it stays TOML.
