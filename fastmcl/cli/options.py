"""Options that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastmcl.errors import UserError
from fastmcl.files import write_atomically

Run = Annotated[Path, Argument(metavar="RUN", help="A run folder, or a checkpoint file.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="Seed of the noise.")]
Reverse = Annotated[bool, Option("--reverse", help="For translation: from the target back to the data.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]
JsonFile = Annotated[Path | None, Option("--json", dir_okay=False, help="Also write the results to this file.")]


def require_suffix(path: Path, suffix: str) -> None:
    if path.suffix.lower() != suffix:
        raise UserError(f"--out must end in {suffix}; got {path}")


def write_json(path: Path | None, results: Any) -> None:
    if path is not None:
        write_atomically(path, (json.dumps(results, indent=1) + "\n").encode())
