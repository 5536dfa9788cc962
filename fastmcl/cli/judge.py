"""`fastmcl eval` and `fastmcl report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastmcl.cli.options import Device, JsonFile, Plugins, Reading, Reverse, Seed, Step, write_json
from fastmcl.errors import UserError


def evaluate(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run folder, or a checkpoint file.")] = None,
    samples: Annotated[Path | None, Option(help="Score this folder or array in place of a run.")] = None,
    data: Annotated[Path | None, Option(help="The real set or its saved statistics; by default the run's.")] = None,
    features: Annotated[str | None, Option(help="inception, pixels, a timm or DINOv2 name, or a local file.")] = None,
    count: Annotated[int | None, Option(min=20, help="Samples to score; by default as eval.count.")] = None,
    size: Annotated[int | None, Option(min=1, max=4096, help="With --samples: the side at which to compare.")] = None,
    lpips: Annotated[str | None, Option(help="For a conditional run: alex (the default), vgg or off.")] = None,
    pairs: Annotated[
        Path | None, Option(dir_okay=False, help="FILE.png: samples beside their nearest real pictures.")
    ] = None,
    assignments: Reading = None,
    seed: Seed = 0,
    reverse: Reverse = False,
    step: Step = None,
    device: Device = "auto",
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Score a run, or any samples, against real data. A run keeps its scores for `report`."""
    from fastmcl.cli import terminal
    from fastmcl.cli.tables import print_scores
    from fastmcl.config_files import parse_assignments
    from fastmcl.devices import choose_device
    from fastmcl.evaluation.evaluate import Evaluation, scoring_settings
    from fastmcl.evaluation.run import Run
    from fastmcl.inference.arguments import optional_path, user_path
    from fastmcl.runs.outputs import check_output

    if pairs is not None and pairs == json_file:
        raise UserError(f"--pairs must be a file of its own that ends in .png; got {pairs}")
    check_output(json_file, samples, data, features)
    settings = parse_assignments(assignments or [])
    written: list[Path] = []
    with terminal.counters() as counting:
        if run is not None and samples is None and size is None:
            opened = Run(run, device, step, terminal.warn, counting, written.append)
            opened.check_output(json_file)
            scores = opened.evaluate(
                data=data, features=features, count=count, seed=seed, reverse=reverse, lpips=lpips, pairs=pairs,
                settings=settings,
            )  # fmt: skip
        elif run is None and samples is not None and not reverse and step is None:
            scores = Evaluation(
                optional_path(data), features, count, seed, choose_device(device), terminal.warn,
                counting("decoding"), counting("scoring"), scoring_settings(settings, of_run=False),
                lpips, optional_path(pairs), counting("searching the real set"), written.append,
            ).of_samples(user_path(samples), size)  # fmt: skip
        else:
            raise UserError("give either a RUN [--step N] [--reverse], or --samples PATH --data PATH [--size N]")
    print_scores(scores)
    for path in written:
        terminal.say(f"wrote {path}")
    write_json(json_file, scores)


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, Option(help="FILE.html; by default report.html in the first run.")] = None,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Write one page about a run, or comparing several."""
    from fastmcl.cli import terminal
    from fastmcl.devices import choose_device
    from fastmcl.evaluation.report import write_report

    terminal.say(f"wrote {write_report(runs, out, choose_device(device), terminal.warn)}")
