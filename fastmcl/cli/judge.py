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
    from fastmcl.inference.trained import TrainedRun
    from fastmcl.runs.outputs import check_output

    if pairs is not None and (pairs.suffix.lower() != ".png" or pairs == json_file):
        raise UserError(f"--pairs must be a file of its own that ends in .png; got {pairs}")
    for out in (json_file, pairs):
        check_output(out, samples, data, features)
    reading = scoring_settings(parse_assignments(assignments or []), of_run=run is not None)
    written: list[Path] = []
    with terminal.counters() as counting:
        decoding, scoring, searching = map(counting, ("decoding", "scoring", "searching the real set"))
        evaluation = Evaluation(
            data, features, count, seed, choose_device(device), terminal.warn, decoding, scoring, reading,
            lpips=lpips, pairs=pairs, searching=searching, wrote=written.append,
        )  # fmt: skip
        if run is not None and samples is None and size is None:
            opened = Run(run, device, step, terminal.warn, counting)
            for out in (json_file, pairs):
                opened.check_output(out)
            scores = evaluation.of_run(TrainedRun(opened.checkpoint, opened.device), reverse, opened.path)
        elif run is None and samples is not None and not reverse and step is None:
            scores = evaluation.of_samples(samples, size)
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
