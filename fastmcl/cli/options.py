"""Options that several commands share.

The commands import torch only once they run, so that `--help` answers at once.
"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastmcl.errors import UserError
from fastmcl.files import explaining, write_atomically
from fastmcl.plugins import load_plugin

LARGEST_RESULTS = 2**26
DEVICES = "auto, cpu, cuda, cuda:N or mps."


def _holds_json(path: Path) -> bool:
    with explaining("read", path), path.open("rb") as file:
        content = file.read(LARGEST_RESULTS)
    try:
        return not content or isinstance(json.loads(content), dict | list)
    except ValueError:
        return False


def _checked_json_file(path: Path | None) -> Path | None:
    """Runs as the option is parsed, so every command with `--json` refuses before it does any work."""
    from fastmcl.inference.arguments import optional_path
    from fastmcl.runs.outputs import check_output

    path = optional_path(path)
    check_output(path)
    if path is not None and path.is_file() and not _holds_json(path):
        raise UserError(f"--json replaces only earlier results, and {path} is not JSON; write somewhere else")
    return path


def _checked_minutes(minutes: float | None) -> float | None:
    if minutes == 0:  # As a setting, 0 means no limit.
        raise UserError("--minutes must be above 0")
    return minutes


def _loaded_plugins(names: list[str] | None) -> list[str] | None:
    for name in names or []:
        load_plugin(name)
    return names


Plugins = Annotated[
    list[str] | None,
    Option("--plugin", metavar="FILE_OR_MODULE", callback=_loaded_plugins, help="Import your own models. Repeatable."),
]
Reading = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="How to read the dataset, such as data.split=all.")
]
RunPath = Annotated[
    Path, Argument(metavar="RUN", help="A run, a checkpoint, an exported folder, hf://USER/NAME or an NVIDIA .pkl.")
]
Data = Annotated[str | None, Option(metavar="PATH", help="A folder, an archive or a file of arrays.")]
Target = Annotated[str | None, Option(metavar="PATH", help="For paired or translation: the images to make.")]
Minutes = Annotated[float | None, Option(callback=_checked_minutes, help="Take as many steps as fit in this time.")]
Device = Annotated[str, Option(help=DEVICES)]
TrainingDevice = Annotated[str | None, Option(help=DEVICES)]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Seed of the noise.")]
Step = Annotated[int | None, Option(min=1, help="An earlier step that the run has kept; by default its last.")]
Reverse = Annotated[bool, Option("--reverse", help="For translation: from the target back to the data.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
JsonFile = Annotated[
    Path | None,
    Option("--json", dir_okay=False, callback=_checked_json_file, help="Also write the results to this file."),
]


def write_json(path: Path | None, results: Any) -> None:
    if path is not None:
        write_atomically(path, (json.dumps(results, indent=1) + "\n").encode())
