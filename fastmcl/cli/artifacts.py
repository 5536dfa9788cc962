"""`fastmcl sample`, `export` and `pack`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from fastmcl.cli import terminal
from fastmcl.cli.options import Device, Run, Seed, require_suffix
from fastmcl.data.load import pack_images
from fastmcl.data.sources import ArrayFiles, find_source
from fastmcl.errors import UserError
from fastmcl.training.sheets import write_samples
from fastmcl.training.trained import TrainedRun
from fastmcl.training.tuning import choose_device


def sample(
    run: Run,
    out: Annotated[Path, Option(help="FILE.png for one sheet, FILE.npy for an array, or a new folder for a PNG each.")],
    count: Annotated[int, Option(min=1, help="How many samples.")] = 64,
    seed: Seed = 0,
    head: Annotated[int | None, Option(help="Keep only the samples whose expert is this head, counted from 0.")] = None,
    device: Device = "auto",
) -> None:
    """Generate samples from a run's averaged generator."""
    trained = TrainedRun.open(run, choose_device(device), terminal.warn)
    batches = trained.generate(count, seed) if head is None else trained.generate_for_head(head, count, seed)
    write_samples(batches, count, trained.sample_shape, out, trained.experts if trained.heads else None)
    terminal.say(f"wrote {count:,} samples of step {trained.step} to {out}")


def export(
    run: Run,
    out: Annotated[Path, Option(help="FILE.pt2")],
    device: Annotated[str, Option(help="The device that the file's weights are for.")] = "cpu",
) -> None:
    """Write a run's averaged generator as a torch.export file, which runs with torch alone."""
    require_suffix(out, ".pt2")
    trained = TrainedRun.open(run, choose_device(device), terminal.warn)
    trained.export(out)
    terminal.say(
        f"wrote {out}: it maps [N, {trained.generator.latent}] noise to [N, {str(trained.sample_shape)[1:-1].rstrip(',')}]"
    )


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
