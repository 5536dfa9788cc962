"""`fastmcl sample`, `export` and `pack`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from fastmcl.cli import terminal
from fastmcl.cli.options import Device, Reverse, Run, Seed, require_suffix
from fastmcl.data.load import pack_images
from fastmcl.data.sources import ArrayFiles, find_source
from fastmcl.errors import UserError
from fastmcl.training.conditions import given_conditions, run_conditions
from fastmcl.training.sheets import write_samples
from fastmcl.training.trained import TrainedRun, picker
from fastmcl.training.tuning import choose_device

Truncation = Annotated[float | None, Option(help="For StyleGAN2: from 1, all the variety, to 0, the mean image.")]
SAMPLES, SAMPLES_PER_INPUT = 64, 8


def sample(
    run: Run,
    out: Annotated[Path, Option(help="FILE.png for one sheet, FILE.npy for an array, or a new folder for a PNG each.")],
    count: Annotated[int | None, Option(min=1, help="How many, for each condition given: 64, or 8 an input.")] = None,
    seed: Seed = 0,
    head: Annotated[int | None, Option(help="Keep only the samples whose expert is this head, counted from 0.")] = None,
    truncation: Truncation = None,
    classes: Annotated[list[str] | None, Option("--class", help="A label or a sub-folder's name. Repeatable.")] = None,
    texts: Annotated[list[str] | None, Option("--text", help="A caption. Repeatable.")] = None,
    pictures: Annotated[Path | None, Option("--input", help="A picture, or a set of them, to translate.")] = None,
    reverse: Reverse = False,
    device: Device = "auto",
) -> None:
    """Generate samples from a run's averaged generator."""
    trained = TrainedRun.open(run, choose_device(device), terminal.warn)
    trained.steer(truncation, reverse)
    each = count or (SAMPLES_PER_INPUT if pictures else SAMPLES)
    with terminal.counting("decoding") as progress:
        given = given_conditions(trained, classes or [], texts or [], pictures, progress, terminal.warn)
        pool, names = given or (None, [])
        pick = picker(run_conditions(trained, progress), seed=seed) if pool is None else picker(pool, each)
    total = each * (1 if pool is None else len(pool))
    if head is not None and total > each:
        raise UserError("--head takes one class, text or picture at a time")
    batches = (
        trained.generate(total, seed, pick) if head is None else trained.generate_for_head(head, total, seed, pick)
    )
    write_samples(batches, total, trained.shapes.sample, out, trained.experts if trained.heads else None, pool, names)
    terminal.say(f"wrote {total:,} samples of step {trained.step} to {out}")


def export(
    run: Run,
    out: Annotated[Path, Option(help="FILE.pt2")],
    truncation: Truncation = None,
    reverse: Reverse = False,
    device: Annotated[str, Option(help="The device that the file's weights are for.")] = "cpu",
) -> None:
    """Write a run's averaged generator as a torch.export file, which runs with torch alone."""
    require_suffix(out, ".pt2")
    trained = TrainedRun.open(run, choose_device(device), terminal.warn)
    trained.steer(truncation, reverse)
    trained.export(out)
    shapes = [*(x.shape[1:] for x in trained.example_inputs()), trained.shapes.sample]
    *inputs, output = (f"[{', '.join(map(str, ['N', *shape]))}]" for shape in shapes)
    terminal.say(f"wrote {out}: it maps {' and '.join(inputs)} to {output}")


def pack(
    path: Annotated[Path, Argument(help="Anything that `train --data` takes.")],
    size: Annotated[int, Option(min=1, max=4096, help="Side of the images, in pixels.")],
    out: Annotated[Path, Option(help="FILE.npy")],
    channels: Annotated[int, Option(help="1 for grey, 3 for colour.")] = 3,
) -> None:
    """Write the images exactly as training would see them: uint8 NHWC."""
    require_suffix(out, ".npy")
    if channels not in (1, 3):
        raise UserError(f"--channels must be 1 or 3; got {channels}")
    source = find_source(path)
    if isinstance(source, ArrayFiles) and out.exists() and any(map(out.samefile, source.paths)):
        raise UserError(f"--out would overwrite the data itself, {out}")
    with terminal.counting("decoding") as progress:
        notes, _ = pack_images(source, out, size, channels, progress)
    for note in notes:
        terminal.warn(note)
    terminal.say(f"wrote {len(np.load(out, mmap_mode='r')):,} images of {size}×{size}×{channels} to {out}")
