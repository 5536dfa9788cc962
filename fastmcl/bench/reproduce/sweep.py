"""A sweep: one experiment, made from a command line, and the best of its rows."""

import hashlib
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastmcl.bench.reproduce.experiments import Experiments
from fastmcl.bench.reproduce.plan import Choices
from fastmcl.bench.reproduce.run import Reproduction
from fastmcl.bench.reproduce.tables import Results
from fastmcl.config.load import parse_assignments
from fastmcl.errors import UserError
from fastmcl.evaluation.names import HIGHER_IS_BETTER, LOWER_IS_BETTER
from fastmcl.tasks.real_data import check_data_path

NAME = "sweep"


def swept_values(varied: Sequence[str]) -> dict[str, list[Any]]:
    """From KEY=A,B,C. The values are TOML, and text needs no quotes."""
    swept: dict[str, list[Any]] = {}
    for entry in varied:
        key, _, text = (part.strip() for part in entry.partition("="))
        if not all(part.strip() for part in text.split(",")) or key in swept:
            raise UserError(f"--vary takes each setting once, with its values, as in model.heads=1,5,10; got {entry!r}")
        values = parse_assignments([f"{key}=[{text}]"])[key]
        each = (parse_assignments([f"{key}={part}"])[key] for part in text.split(","))
        swept[key] = values if isinstance(values, list) else [*each]
    return swept


def plan_sweep(preset: str, varied: Sequence[str], scores: list[str], choices: Choices, out: Path) -> Reproduction:
    if scores[0] not in (ranking := LOWER_IS_BETTER + HIGHER_IS_BETTER):
        raise UserError(f"the first --score ranks the runs, and is one of {', '.join(ranking)}; got {scores[0]!r}")
    swept = swept_values(varied)
    if twice := swept.keys() & choices.settings.keys():
        raise UserError(f"{twice.pop()} is both varied and set; give it once")
    # Runs on other data need other names.
    paths = repr([Path(path).resolve() for key in ("data.path", "data.target") if (path := choices.settings.get(key))])
    data_name = f"data-{hashlib.sha256(paths.encode()).hexdigest()[:6]}"
    experiment = {"sets": [NAME], "scores": scores, "pictures": ["samples"], "variants": {"": {"sweep": swept}}}
    setup = {"preset": preset, "data_name": data_name, choices.scale: {}}
    found = Experiments.model_validate(
        {"name": Path(preset).stem, "sets": {NAME: setup}, "experiments": {NAME: experiment}}
    )
    reproduction = Reproduction(found, NAME, choices, out, folder=out)
    for row in reproduction.rows:
        check_data_path(row.config(row.seeds[0]))
    return reproduction


def best_run(results: Results) -> tuple[str, dict[str, Any]]:
    """The row with the best mean among those that scored on every seed, and its best run."""
    key = results["scores"][0]
    sign = 1 if key in LOWER_IS_BETTER else -1
    rows = [row for row in results["rows"] if all(key in run["scores"] for run in row["runs"])]
    if not rows:
        raise UserError(f"no row has the score {key} on every seed, so none is the best; choose another --score")
    best = min(rows, key=lambda row: sign * statistics.mean(run["scores"][key] for run in row["runs"]))
    return best["variant"], min(best["runs"], key=lambda run: sign * run["scores"][key])
