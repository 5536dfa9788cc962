"""`fastmcl eval` and `fastmcl report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastmcl.cli.options import Device, JsonFile, Plugins, Reading, Reverse, Seed, Step, write_json
from fastmcl.errors import UserError


def evaluate(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A run folder, or a checkpoint file.")] = None,
    samples: Annotated[Path | None, Option(help="Score this folder or array in place of a run.")] = None,
    data: Annotated[Path | None, Option(help="The real dataset or its saved statistics; by default the run's.")] = None,
    features: Annotated[str | None, Option(help="inception, pixels, a timm or DINOv2 name, or a local file.")] = None,
    count: Annotated[int | None, Option(min=20, help="Samples to score; by default as eval.count.")] = None,
    size: Annotated[int | None, Option(min=1, max=4096, help="With --samples: the side at which to compare.")] = None,
    lpips: Annotated[str | None, Option(help="For a conditional run: alex (the default), vgg or off.")] = None,
    pairs: Annotated[
        Path | None, Option(dir_okay=False, help="FILE.png: samples beside their nearest real images.")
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
    from fastmcl.config.load import parse_assignments
    from fastmcl.device import choose_device
    from fastmcl.display import terminal
    from fastmcl.display.tables import print_scores
    from fastmcl.evaluation.evaluate import Evaluation
    from fastmcl.inference.arguments import Feedback
    from fastmcl.run import Run
    from fastmcl.runs.outputs import check_output

    if pairs is not None and pairs == json_file:
        raise UserError(f"--pairs must be a file of its own that ends in .png; got {pairs}")
    check_output(json_file, samples, data, features)
    options: dict[str, Any] = {"data": data, "features": features, "count": count, "seed": seed, "lpips": lpips}
    options |= {"pairs": pairs, "settings": parse_assignments(assignments or [])}
    written: list[Path] = []
    with terminal.counters() as progress:
        if run is not None and samples is None and size is None:
            opened = Run(run, device, step, terminal.warn, progress, written.append)
            opened.check_output(json_file)
            scores = opened.evaluate(reverse=reverse, **options)
        elif run is None and samples is not None and not reverse and step is None:
            feedback = Feedback(terminal.warn, progress, written.append)
            scores = Evaluation(choose_device(device), feedback, **options).of_samples(samples, size)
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
    from fastmcl.device import choose_device
    from fastmcl.display import terminal
    from fastmcl.evaluation.report import write_report

    terminal.say(f"wrote {write_report(runs, out, choose_device(device), terminal.warn)}")
