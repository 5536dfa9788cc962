"""Writing a generator as a folder for the Hugging Face Hub. It holds no training image, caption or local path."""

import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from fastmcl import __version__
from fastmcl.config.local_paths import without_local_paths
from fastmcl.config.schema import nested
from fastmcl.evaluation.kept_scores import owning_run, read_kept
from fastmcl.evaluation.model_card import model_card
from fastmcl.files import write_atomically
from fastmcl.inference.sample import SampleRequest
from fastmcl.inference.write import preview_count, require_new_folder, sample_grid
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.shared import WEIGHTS
from fastmcl.tasks.conditions import Pick

GRID = "samples.png"


def _scores(checkpoint: Checkpoint, opened_from: Path, request: SampleRequest) -> list[tuple[str, dict[str, Any]]]:
    """Of this step: those that `eval` left, or else training's."""
    logged = checkpoint.scores
    if (run := owning_run(opened_from)) is not None:
        kept = [x for x in read_kept(run, request.trained.feedback.warn).values() if x.step == checkpoint.step]
        if kept:
            return [(x.data + ", in reverse" * x.reverse, x.scores | {"method": x.method}) for x in kept]
        logged = next((x["scores"] for x in run.metrics() if x["step"] == checkpoint.step and "scores" in x), logged)
    return [("the run's own data", logged)] if logged else []


def _grid(request: SampleRequest) -> bytes | None:
    trained, given = request.trained, request.conditions()
    count = preview_count(trained.shapes.sample)
    pick: Pick | None
    if given is not None:
        each = min(trained.condition.default_count, math.ceil(count / len(given.values)))
        count, pick = min(count, each * len(given.values)), trained.condition.picker(given.values, each, 0)
    elif trained.condition.factor:
        trained.feedback.warn(f"there is no {GRID}, since it would show the training images; give others as --input")
        return None
    else:
        pick = trained.condition.draw(trained, 0)
    return sample_grid(np.concatenate([*trained.generate(count, 0, pick)]))


def write_model_folder(checkpoint: Checkpoint, opened_from: Path, request: SampleRequest, out: Path) -> None:
    """`request` gives the sample grid its captions or inputs."""
    require_new_folder(out)
    scores, grid = _scores(checkpoint, opened_from, request), _grid(request)
    if not scores:
        request.trained.feedback.warn("the model card has no scores; `fastmcl eval` before the export gives it some")
    described = {
        "library_name": "fastmcl",
        "version": __version__,
        "step": checkpoint.step,
        "shapes": asdict(checkpoint.shapes),
        "settings": nested(without_local_paths(checkpoint.config.flat())),
    }
    card = model_card(request.trained, scores, GRID if grid else None)
    write_atomically(out / "README.md", card.encode(errors="backslashreplace"))
    write_atomically(out / "config.json", (json.dumps(described, indent=1) + "\n").encode())
    if grid:
        write_atomically(out / GRID, grid)
    replace(checkpoint.generator_only(), scores={}, changes=[]).save(out / WEIGHTS)  # Last, as it marks a whole folder.
