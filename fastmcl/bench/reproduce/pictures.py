"""The pictures that an experiment can ask for, each drawn from one run as PNG."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from fastmcl.bench.reproduce.scoring import LOGGED_NAMES, adversarial_losses, history
from fastmcl.errors import UserError
from fastmcl.evaluation.by_head import specialisation_grid
from fastmcl.evaluation.charts import stacked_shares
from fastmcl.evaluation.names import NAMES
from fastmcl.evaluation.report import SHARE
from fastmcl.files import explaining
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import grid, png, sample_grid
from fastmcl.run import Run
from fastmcl.runs.folder import RunFolder

TRUNCATION = 0.8
"""That of the MCL-GAN paper's Figure 7."""
GRIDS_OVER_TIME = 5


def _read(path: Path) -> bytes:
    with explaining("read", path):
        return path.read_bytes()


def _chart(steps: list[int], lines: dict[str, list[float]]) -> bytes:
    figure, content = Figure(figsize=(5.6, 2.6), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    for label, values in lines.items():
        axes.plot(steps, values, label=label, linewidth=1.2, marker="o" if len(steps) < 20 else "", markersize=3)
    axes.set(xlabel="step", ylim=(0, None))
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(content, format="png", dpi=130)
    return content.getvalue()


def _progress(run: Run, folder: RunFolder) -> bytes:
    """Sample grids from the first to the last, left to right."""
    paths = sorted(folder.samples.glob("step-*.png"))
    chosen = np.linspace(0, len(paths) - 1, min(GRIDS_OVER_TIME, len(paths))).round().astype(int)
    grids = np.stack([np.asarray(Image.open(io.BytesIO(_read(paths[index]))).convert("RGB")) for index in chosen])
    return png(grid(np.pad(grids, ((0, 0), (0, 0), (4, 4), (0, 0)), constant_values=255), len(grids)))


def _heads(run: Run, folder: RunFolder) -> bytes:
    trained = TrainedRun(run.checkpoint, run.device)
    if trained.heads is None:
        raise UserError("the picture heads needs a run with heads")
    return specialisation_grid(trained)


def _shares(run: Run, folder: RunFolder) -> bytes:
    records = [record for record in folder.metrics() if SHARE in record]
    if not records:
        raise UserError("the picture shares needs a run with heads")
    return stacked_shares([record["step"] for record in records], [record[SHARE] for record in records])


def _losses(run: Run, folder: RunFolder) -> bytes:
    records = [record for record in folder.metrics() if "discriminator.fake" in record]
    losses = [adversarial_losses(record) for record in records]
    lines = {LOGGED_NAMES[key]: [each[key] for each in losses] for key in losses[0]}
    return _chart([record["step"] for record in records], lines)


def _components(run: Run, folder: RunFolder) -> bytes:
    if not (scored := history(folder)):
        raise UserError("the picture components needs eval.every")
    lines = {NAMES[key]: [scores[key] for scores in scored] for key in ("components", "real_components")}
    return _chart([scores["step"] for scores in scored], lines)


PICTURES: dict[str, Callable[[Run, RunFolder], bytes]] = {
    "real": lambda run, folder: _read(folder.real_grid),
    "samples": lambda run, folder: _read(folder.sample_file(run.config.train.steps)),
    "truncated": lambda run, folder: sample_grid(run.sample(truncation=TRUNCATION)),
    "progress": _progress,
    "heads": _heads,
    "shares": _shares,
    "losses": _losses,
    "components": _components,
}
