"""`fastmcl bench quality`, `step`, `loss` and `scaling`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from fastmcl.cli.options import Assignments, Device, JsonFile, Plugins, write_json

if TYPE_CHECKING:
    import torch

    from fastmcl.config import Config

app = Typer(help="Measure speed.", no_args_is_help=True)

Source = Annotated[str | None, Argument(metavar="[PRESET|FILE.toml]", help="By default benchmark, the paper's DCGAN.")]
Size = Annotated[int | None, Option(help="Side of the images.")]
Width = Annotated[int | None, Option(help="Base channel count.")]
Heads = Annotated[int | None, Option(help="M.")]
Batch = Annotated[int | None, Option(min=1, help="Real samples a step. The generated ones keep their proportion.")]
Rounds = Annotated[int, Option(min=1, help="Interleaved rounds.")]
Seconds = Annotated[float, Option(min=0.001, max=3600, help="Length of one measurement.")]
ROW_HELP = "Only these of: eager fp32, eager bf16, reduce-overhead, one graph, fastmcl. Repeatable."
SMALL_ON_A_CPU = {"data.size": 32, "model.width": 16}


def _settings(
    source: str | None, device: str, assignments: list[str] | None, **flags: int | Path | None
) -> tuple[dict[str, Any], "torch.device"]:
    from fastmcl.config.load import parse_assignments, read_settings
    from fastmcl.device import choose_device, is_cpu

    chosen = choose_device(device)
    keys = {"size": "data.size", "width": "model.width", "heads": "model.heads", "data": "data.path"}
    overrides: dict[str, Any] = dict(SMALL_ON_A_CPU) if source is None and is_cpu(chosen) else {}
    overrides |= parse_assignments(assignments or []) | {keys[k]: v for k, v in flags.items() if v is not None}
    return read_settings(source or "benchmark") | overrides | {"engine.device": device}, chosen


def _config(
    source: str | None, device: str, assignments: list[str] | None, batch: int | None, **flags: int | Path | None
) -> tuple["Config", "torch.device"]:
    from fastmcl.config.resolve import build_config

    settings, chosen = _settings(source, device, assignments, **flags)
    config = build_config(settings)
    if batch is not None:
        latent_batch = max(1, batch * config.train.latent_batch // config.train.batch)
        config = build_config(settings | {"train.batch": batch, "train.latent_batch": latent_batch})
    return config, chosen


def last_results(so_far: Iterator[dict[str, Any]], json_file: Path | None) -> dict[str, Any]:
    """The file is written as the results come, so that a benchmark cut short keeps them."""
    results = None
    for results in so_far:
        write_json(json_file, results)
    assert results is not None
    return results


@app.command()
def quality(
    source: Annotated[str, Argument(metavar="PRESET|FILE.toml")],
    distance: Annotated[float, Option(min=1e-9, help="The Fréchet distance to reach, in eval.features.")],
    data: Annotated[Path | None, Option(help="The dataset; by default the preset's.")] = None,
    width: Width = None,
    assignments: Assignments = None,
    row: Annotated[list[str] | None, Option(help="Only these of: fastmcl, plain, tuned, textbook. Repeatable.")] = None,
    seeds: Annotated[int, Option(min=1, max=100, help="How many seeds, from train.seed on.")] = 3,
    device: Device = "auto",
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Time training to a stated distance, against plain PyTorch.

    The plain loops have one head. One has the preset's settings, and one the textbook DCGAN's.
    A run gives up at train.steps.
    """
    from fastmcl.bench.quality import bench_quality
    from fastmcl.cli import bench_tables
    from fastmcl.config.resolve import build_config
    from fastmcl.display import terminal
    from fastmcl.runs.outputs import check_output

    settings, chosen = _settings(source, device, assignments, width=width, data=data)
    check_output(json_file, build_config(settings).data.path or None)
    so_far = bench_quality(settings, chosen, distance, row, seeds, terminal.say)
    bench_tables.print_quality(last_results(so_far, json_file))


@app.command()
def step(
    source: Source = None,
    size: Size = None,
    width: Width = None,
    heads: Heads = None,
    batch: Batch = None,
    assignments: Assignments = None,
    row: Annotated[list[str] | None, Option(help=ROW_HELP)] = None,
    column: Annotated[list[str] | None, Option(help="Only these of: one-head, mcl, gman. Repeatable.")] = None,
    ablate: Annotated[bool, Option("--ablate", help="Time fastmcl's step without each fast path in turn.")] = False,
    headline: Annotated[bool, Option("--headline", help="Only fastmcl, one head and the main baselines.")] = False,
    rounds: Rounds = 3,
    seconds: Seconds = 2.0,
    device: Device = "auto",
    profile: Annotated[bool, Option("--profile", help="Also break fastmcl's step down, and write a trace.")] = False,
    trace: Annotated[Path, Option(dir_okay=False, help="Where --profile writes its trace.")] = Path("trace.json"),
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Time a whole training step against plain PyTorch.

    It is timed on random data, with one head, with M heads and as GMAN.
    """
    from fastmcl.bench.step import bench_step, profile_step, variants_for
    from fastmcl.bench.timing import in_fresh_process
    from fastmcl.cli import bench_tables
    from fastmcl.display import terminal
    from fastmcl.display.tables import print_profile
    from fastmcl.runs.outputs import check_output

    if profile:
        check_output(trace, json_file, source)
    config, chosen = _config(source, device, assignments, batch, size=size, width=width, heads=heads)
    variants = variants_for(config, row, column, ablate, headline)
    results = last_results(bench_step(config, chosen, variants, rounds, seconds, terminal.say), json_file)
    bench_tables.print_step(results)
    if profile:
        found = in_fresh_process(profile_step, config, chosen, trace.absolute())
        print_profile(found)
        terminal.say(f"wrote {trace}, which Perfetto opens")
        write_json(json_file, results | {"profile": dataclasses.asdict(found)})


@app.command()
def loss(
    shape: Annotated[list[str] | None, Option(metavar="REAL,FAKE,F,M,DTYPE", help="In place of the sweep.")] = None,
    rounds: Rounds = 3,
    seconds: Seconds = 0.2,
    device: Device = "auto",
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Time the op against eager and compiled PyTorch.

    Each time is of a forward and a backward pass.
    """
    from fastmcl.bench.loss import Shape, bench_loss
    from fastmcl.cli import bench_tables
    from fastmcl.device import choose_device
    from fastmcl.display import terminal

    so_far = bench_loss([*map(Shape.parse, shape or [])], choose_device(device), rounds, seconds, terminal.say)
    bench_tables.print_loss(last_results(so_far, json_file))


@app.command()
def scaling(
    source: Source = None,
    ranks: Annotated[list[int] | None, Option(min=1, help="Repeatable; by default 1, 2, 4… up to the GPUs.")] = None,
    size: Size = None,
    width: Width = None,
    heads: Heads = None,
    batch: Batch = None,
    assignments: Assignments = None,
    rounds: Rounds = 3,
    seconds: Seconds = 2.0,
    device: Device = "auto",
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Measure throughput by rank count on this node.

    It is measured at a fixed global batch, and at a fixed batch per rank.
    """
    from fastmcl.bench.scaling import bench_scaling
    from fastmcl.cli import bench_tables
    from fastmcl.display import terminal

    config, chosen = _config(source, device, assignments, batch, size=size, width=width, heads=heads)
    so_far = bench_scaling(config, chosen, ranks, rounds, seconds, terminal.say)
    bench_tables.print_scaling(last_results(so_far, json_file))
