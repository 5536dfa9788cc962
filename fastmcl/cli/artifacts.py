"""`fastmcl sample`, `interpolate`, `mix`, `project` and `export`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from fastmcl.cli.options import Device, Plugins, Reverse, RunPath, Seed, Step

if TYPE_CHECKING:
    from fastmcl.run import Run

Truncation = Annotated[float | None, Option(help="For StyleGAN2: from 1, all the variety, to 0, the mean image.")]
Seeds = Annotated[str | None, Option(metavar="3-5,9", help="Each seed names one image, whatever else is asked for.")]
Latents = Annotated[list[Path] | None, Option(help="A file from --save-latents or from project. Repeatable.")]
Classes = Annotated[list[str] | None, Option("--class", help="A label or a sub-folder's name. Repeatable.")]
Heads = Annotated[list[int] | None, Option("--head", help="For cluster heads: a head's number. Repeatable.")]
Texts = Annotated[list[str] | None, Option("--text", help="A caption. Repeatable.")]
Inputs = Annotated[Path | None, Option("--input", help="An image, or several, to translate or enlarge.")]


@contextmanager
def _opened(run: Path, device: str, step: int | None) -> Iterator["Run"]:
    """A run whose warnings and progress go to the terminal."""
    from fastmcl.display import terminal
    from fastmcl.run import Run

    with terminal.counters() as progress:
        yield Run(run, device, step, terminal.warn, progress)


def _of(step: int) -> str:
    """A file from NVIDIA's code has no step."""
    return f"of step {step} " if step else ""


def sample(
    run: RunPath,
    out: Annotated[Path, Option(help="FILE.png for one grid, FILE.npy for an array, or a new folder for a PNG each.")],
    seeds: Seeds = None,
    latents: Latents = None,
    save_latents: Annotated[Path | None, Option(help="Also write the samples' latents to FILE.npz.")] = None,
    count: Annotated[
        int | None,
        Option(
            min=1, help="How many random samples, for each condition given: 64; for each input 1, or 8 in translation."
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, max=2**63 - 1, help="One seed for all --count samples; by default 0.")
    ] = None,
    head: Annotated[int | None, Option(help="Only this head's samples, counted from 0.")] = None,
    truncation: Truncation = None,
    classes: Classes = None,
    texts: Texts = None,
    inputs: Inputs = None,
    reverse: Reverse = False,
    step: Step = None,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Generate samples from a run's averaged generator."""
    from fastmcl.display import terminal

    options = {"latents": latents, "truncation": truncation, "classes": classes, "texts": texts, "inputs": inputs}
    with _opened(run, device, step) as opened:
        total = opened.save_samples(
            out, count, seeds=seeds, seed=seed, head=head, save_latents=save_latents, reverse=reverse, **options
        )
    also = "" if save_latents is None else f", and their latents to {save_latents}"
    terminal.say(f"wrote {total:,} sample{'s' * (total != 1)} {_of(opened.step)}to {out}{also}")


def interpolate(
    run: RunPath,
    out: Annotated[Path, Option(help="FILE.gif or FILE.mp4; or, for the frames, FILE.npy, FILE.png or a new folder.")],
    seeds: Seeds = None,
    latents: Latents = None,
    frames: Annotated[int | None, Option(help="In the whole loop; by default 50 for each seed or latent.")] = None,
    fps: Annotated[float | None, Option(help="Frames a second; by default 25.")] = None,
    scale: Annotated[int | None, Option(help="Enlarge this many times; by default to 256 pixels or more.")] = None,
    head: Heads = None,
    truncation: Truncation = None,
    classes: Classes = None,
    texts: Texts = None,
    inputs: Inputs = None,
    reverse: Reverse = False,
    step: Step = None,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Make a looping video through some seeds' images."""
    from fastmcl.display import terminal

    options = {"latents": latents, "truncation": truncation, "classes": classes, "texts": texts, "inputs": inputs}
    with _opened(run, device, step) as opened:
        total = opened.save_interpolation(
            out, seeds, frames=frames, fps=fps, scale=scale, head=head, reverse=reverse, **options
        )
    terminal.say(f"wrote {total:,} frames {_of(opened.step)}to {out}")


def mix(
    run: RunPath,
    out: Annotated[Path, Option(help="FILE.png.")],
    rows: Annotated[str, Option(metavar="SEEDS", help="The images to start from.")] = "0-3",
    columns: Annotated[str, Option(metavar="SEEDS", help="The images whose styles they take.")] = "4-7",
    layers: Annotated[
        str | None, Option(metavar="0-3", help="Where they take them. By default the coarse half: pose and shape.")
    ] = None,
    truncation: Truncation = None,
    classes: Classes = None,
    step: Step = None,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Mix the styles of a StyleGAN2's seeds, as a grid."""
    from fastmcl.display import terminal

    with _opened(run, device, step) as opened:
        opened.mix(rows, columns, out, layers=layers, truncation=truncation, classes=classes)
    terminal.say(f"wrote the mixtures {_of(opened.step)}to {out}")


def project(
    run: RunPath,
    images: Annotated[Path, Option("--input", help="The image to redraw, or several.")],
    out: Annotated[
        Path | None, Option(help="NAME.png or NAME.npz: both are written. By default INPUT-projected.png, here.")
    ] = None,
    steps: Annotated[int, Option(help="Of gradient descent, for each image.")] = 500,
    classes: Annotated[
        list[str] | None, Option("--class", help="Search this class, and not all of them. Repeatable.")
    ] = None,
    head: Heads = None,
    seed: Seed = 0,
    step: Step = None,
    device: Device = "auto",
    plugin: Plugins = None,
) -> None:
    """Find the latent that best redraws an image. It needs no download."""
    from fastmcl.display import terminal

    out = out or Path(f"{images.resolve().stem}-projected.png")
    with _opened(run, device, step) as opened:
        errors = opened.project(images, out, steps=steps, seed=seed, classes=classes, head=head).errors
    spread = "" if len(errors) == 1 else f" on average, from {errors.min():.1f} to {errors.max():.1f}"
    terminal.say(f"the root mean square error is {errors.mean():.1f} levels of 255{spread}")
    terminal.say(f"wrote {out} and {out.with_suffix('.npz' if out.suffix.lower() == '.png' else '.png')}")


def export(
    run: RunPath,
    out: Annotated[Path, Option(help="A new folder to share, FILE.pt2 for torch.export, or FILE.onnx.")],
    texts: Annotated[list[str] | None, Option("--text", help="A caption for a folder's samples. Repeatable.")] = None,
    inputs: Annotated[Path | None, Option("--input", help="Input images for a folder's samples.")] = None,
    truncation: Truncation = None,
    reverse: Reverse = False,
    step: Step = None,
    device: Annotated[str, Option(help="The device that the file's weights are for.")] = "cpu",
    plugin: Plugins = None,
) -> None:
    """Write a generator to share, or to run without fastmcl.

    A folder gets its weights, samples and a model card, as the Hugging Face Hub takes them.
    """
    from fastmcl.display import terminal

    with _opened(run, device, step) as opened:
        shapes = opened.export(out, truncation=truncation, reverse=reverse, texts=texts, inputs=inputs)
    if out.is_dir():
        terminal.say(f"wrote {out}. State the data's licence in its README.md, and then: hf upload USER/NAME {out}")
        return
    *given, output = (f"[{', '.join(map(str, ['N', *shape]))}]" for shape in shapes)
    terminal.say(f"wrote {out}: it maps {' and '.join(given)} to {output}")
    if opened.classes:
        terminal.say('the file\'s "classes" names the class of each number that it takes')
