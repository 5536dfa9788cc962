"""`fastmcl train`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fastmcl.cli.options import Assignments, Data, Minutes, Plugins, Target, TrainingDevice


def train(
    source: Annotated[
        str | None, Argument(metavar="[PRESET|FILE.toml]", help="See `fastmcl presets`. With --data alone, quick.")
    ] = None,
    data: Data = None,
    target: Target = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="The run's new folder; by default under runs/.")] = None,
    resume: Annotated[
        Path | None, Option(metavar="RUN", help="Continue RUN; given a preset, start it if absent.")
    ] = None,
    init_from: Annotated[
        str | None, Option(metavar="RUN", help="Start from another run, a shared model or an NVIDIA StyleGAN2 .pkl.")
    ] = None,
    steps: Annotated[int | None, Option(help="The step to stop at.")] = None,
    minutes: Minutes = None,
    seed: Annotated[int | None, Option(help="Seed of the weights, the data's order and the noise.")] = None,
    device: TrainingDevice = None,
    assignments: Assignments = None,
    nproc: Annotated[int, Option(min=1, help="Ranks to start on this node, one a GPU.")] = 1,
    profile: Annotated[bool, Option("--profile", help="First show where a step's time goes.")] = False,
    plugin: Plugins = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and print the settings, and start no run.")] = False,
) -> None:
    """Train a GAN."""
    from fastmcl.api import training_request
    from fastmcl.cli import job
    from fastmcl.config.load import parse_assignments
    from fastmcl.distributed.ranks import launched_by_torchrun

    flags = {
        "train.init_from": init_from,
        "train.steps": steps,
        "train.minutes": minutes,
        "train.seed": seed,
        "engine.device": device,
    }
    overrides = parse_assignments(assignments or []) | {k: v for k, v in flags.items() if v is not None}
    request = training_request(source, data, target, out, resume, overrides)
    if dry_run:
        job.print_plan(request, int(os.environ.get("WORLD_SIZE", nproc)))
    elif nproc > 1 and not launched_by_torchrun():
        raise Exit(job.launch_ranks(request, nproc, sys.argv[1:]))
    else:
        raise Exit(job.train_here(request, profile))
