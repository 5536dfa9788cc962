"""`fastmcl pack`."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastmcl.cli.options import Plugins, Reading
from fastmcl.errors import UserError

LONGEST_SIDE = 4096


def _sides(text: str) -> int | list[int]:
    """From 64, 40x56 or [40, 56]."""
    found = re.fullmatch(r"\[?(\d{1,9})(?: *[x×,] *(\d{1,9}))?\]?", text.strip())
    if found is None:
        raise UserError(f"--size must be a side such as 64, or a height and a width such as 40x56; got {text!r}")
    return int(found[1]) if found[2] is None else [int(found[1]), int(found[2])]


def _settings(assignments: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """Each option is short for a setting, which `--set` may give instead."""
    from fastmcl.config.load import only_reading, parse_assignments

    stated = parse_assignments(assignments) | {key: value for key, value in options.items() if value is not None}
    only_reading({key: value for key, value in stated.items() if key not in options})
    if "data.size" not in stated:
        raise UserError("give --size, as in --size 64, or --size 40x56 for a height and a width")
    return stated


def pack(
    path: Annotated[Path, Argument(help="Anything that `train --data` takes.")],
    out: Annotated[Path, Option(help="FILE.npy")],
    size: Annotated[str | None, Option(metavar="SIDE|HEIGHTxWIDTH", help="Of the images, in pixels.")] = None,
    channels: Annotated[int | None, Option(help="1 for grey, 3 for colour (the default), 4 for transparency.")] = None,
    fit: Annotated[str | None, Option(help="crop (the default), pad or stretch.")] = None,
    resample: Annotated[str | None, Option(help="lanczos (the default), or nearest for pixel art.")] = None,
    assignments: Reading = None,
    plugin: Plugins = None,
) -> None:
    """Write the images as training sees them: uint8 NHWC."""
    from fastmcl.config.resolve import build_config
    from fastmcl.data.load import pack_images
    from fastmcl.display import terminal
    from fastmcl.files import require_suffix
    from fastmcl.runs.outputs import check_output

    require_suffix(out, ".npy")
    check_output(out, path)
    sides = None if size is None else _sides(size)
    options = {"data.size": sides, "data.channels": channels, "data.fit": fit, "data.resample": resample}
    settings = build_config(_settings(assignments or [], options)).data
    if (longest := max(settings.image_shape[1:])) > LONGEST_SIDE:
        raise UserError(f"--size must be at most {LONGEST_SIDE} a side; got {longest}")
    with terminal.counters() as counting:
        dataset = pack_images(settings, path, out, counting("decoding"))
    for note in dataset.report.warnings:
        terminal.warn(note)
    for line in dataset.report.lines:
        terminal.say(line)
    count, *shape = dataset.array.shape
    terminal.say(f"wrote {count:,} images of {'×'.join(map(str, shape))} to {out}")
