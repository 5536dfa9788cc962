"""`fastmcl report`: one self-contained page about one run or several."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastmcl.config.load import toml_value
from fastmcl.config.local_paths import without_local_paths, without_path
from fastmcl.config.resolve import build_config
from fastmcl.errors import UserError
from fastmcl.evaluation.charts import Line, curves, run_colour, stacked_shares
from fastmcl.evaluation.kept_scores import KeptScores, owning_run, read_kept
from fastmcl.evaluation.names import (
    better_direction,
    class_table,
    describe_method,
    format_score,
    named_scores,
    score_names,
)
from fastmcl.evaluation.page import figure, figures, page
from fastmcl.evaluation.report_heads import each_head
from fastmcl.files import explaining, require_suffix, write_atomically
from fastmcl.inference.arguments import AnyPath, Feedback, optional_path, user_path
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.best import ranking_score
from fastmcl.runs.folder import RunFolder, open_checkpoint
from fastmcl.runs.outputs import check_output, run_inputs
from fastmcl.torch_defaults import torch_defaults

SHARE = "discriminator.share"
GRIDS_OVER_TIME = 5
ARROWS = {"lower": " ↓", "higher": " ↑"}
NOT_PLOTTED = ("modes", "real_components", "class_score_std", "classifier_accuracy")


def _names(folders: list[RunFolder]) -> list[str]:
    """Each folder's own name, numbered where several share it. The rest of a path stays on this machine."""
    names = [folder.path.resolve().name for folder in folders]
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]


class _Run:
    def __init__(self, number: int, folder: RunFolder, name: str) -> None:
        self.number, self.folder, self.name = number, folder, name
        if not folder.config_file.is_file():
            raise UserError(f"{folder.path} is not a run: it has no config.toml")
        self.settings = without_local_paths(build_config(folder.settings()).flat())
        self.records = folder.metrics()
        self.label = f'<span class="key" style="background: {run_colour(number)}"></span>{escape(name)}'


def _table(runs: list[_Run], columns: list[dict[str, str]]) -> str:
    """Each column is of one of `runs`."""
    rows = [f"<tr><th></th>{''.join(f'<th>{run.label}</th>' for run in runs)}</tr>"]
    for name in dict.fromkeys(name for cells in columns for name in cells):
        values = "".join(f"<td>{escape(cells.get(name, '–'))}</td>" for cells in columns)
        rows.append(f"<tr><th>{escape(name)}</th>{values}</tr>")
    return f'<div class="wide"><table>{"".join(rows)}</table></div>'


def _summary(run: _Run) -> dict[str, str]:
    if not run.records:
        return {"steps": "none logged yet"}
    last, scored = run.records[-1], [record for record in run.records if "scores" in record]
    cells = {"steps": f"{last['step']:,}", "minutes": f"{last['seconds'] / 60:,.1f}"}
    cells["images/s, median"] = f"{np.median([record['images_per_second'] for record in run.records]):,.0f}"
    if scored:
        method = scored[-1]["scores"]["method"]
        comparable = [record for record in scored if record["scores"]["method"] == method]
        by = min(ranking_score(record["scores"]) for record in comparable)  # The distance, if any lacks KID.
        best = min(comparable, key=lambda record: record["scores"][by])
        cells["best by"] = score_names(method)[by]
        cells["scored with"] = f"{method['features']}, {method['generated_count']:,} samples"
        cells["scored at step: last (best)"] = f"{scored[-1]['step']:,} ({best['step']:,})"
        at_best = {name: format_score(value) for name, value in named_scores(best["scores"]).items()}
        for name, value in named_scores(scored[-1]["scores"]).items():
            cells[name] = f"{format_score(value)} ({at_best.get(name, '–')})"  # An earlier version logged fewer.
    return cells


def _losses(record: dict[str, Any]) -> dict[str, float]:
    shown = {"loss": "{} loss", "augment": "augmentation probability"}
    parts = ((*key.partition("."), value) for key, value in record.items())
    return {shown[name].format(phase): value for phase, _, name, value in parts if name in shown}


def _scores(record: dict[str, Any]) -> dict[str, float]:
    """Named with their features, so that runs scored differently never share a plot."""
    if "scores" not in record:
        return {}
    scores = {k: v for k, v in record["scores"].items() if k not in NOT_PLOTTED}
    method = ", ".join(scores["method"][key] for key in ("features", "columns") if key in scores["method"])
    return {f"{name} ({method})": value for name, value in named_scores(scores).items()}


def _curves(runs: list[_Run], values_of: Callable[[dict[str, Any]], dict[str, float]]) -> list[str]:
    points: dict[str, dict[int, list[tuple[float, float, float]]]] = {}
    for run in runs:
        for record in run.records:
            for name, value in values_of(record).items():
                points.setdefault(name, {}).setdefault(run.number, []).append(
                    (record["step"], record["seconds"] / 60, value)
                )

    def lines(name: str, axis: int) -> list[Line]:
        return [(run, [p[axis] for p in found], [p[2] for p in found]) for run, found in points[name].items()]

    return [figure(name, curves({"step": lines(name, 0), "minutes": lines(name, 1)})) for name in points]


def _legend(runs: list[_Run]) -> str:
    return f"<p>{' &emsp;'.join(run.label for run in runs)}</p>" if runs[1:] else ""


def _classes(run: _Run, kept: KeptScores) -> str:
    rows = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in class_table(kept.per_class, kept.method))
    table = f'<div class="wide"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'
    return f"<details><summary>Each class of {run.label} at step {kept.step:,}</summary>{table}</details>"


def _comparison(found: list[tuple[_Run, Path, KeptScores]]) -> str:
    """Results by one method against one dataset, and the closest pairs at each run's last step among them."""
    columns, grids = [], {}
    for run, path, kept in found:
        names = {key: name + ARROWS.get(better_direction(key), "") for key, name in score_names(kept.method).items()}
        scores = {name: format_score(kept.scores[key]) for key, name in names.items() if key in kept.scores}
        columns.append({"step": f"{kept.step:,}"} | scores)
        if (pairs := path.with_suffix(".png")).exists():
            grids[run.name] = kept.step, pairs
    closest = []
    for name, (step, pairs) in grids.items():
        caption = f"Closest pairs of {name} at step {step:,}: each sample, then its nearest real image"
        with explaining("read", pairs):
            closest.append(figure(caption, pairs.read_bytes(), "pixels"))
    method = {key: without_path(value) for key, value in kept.method.items()}  # Earlier versions kept paths here.
    title = f"Against {without_path(kept.data)}{', in reverse' if kept.reverse else ''}"
    table = _table([run for run, _, _ in found], columns)
    classes = "".join(_classes(run, kept) for run, _, kept in found if kept.per_class)
    heading = f"<h3>{escape(title)}</h3><p>{escape(describe_method(method))}</p>"
    return f"{heading}{figures([table, *closest])}{classes}"


def _all_scores(runs: list[_Run], warn: Callable[[str], None]) -> str:
    """Those that `eval` left, then those of training."""
    comparable: dict[str, list[tuple[_Run, Path, KeptScores]]] = {}
    for run in runs:
        for path, kept in read_kept(run.folder, warn).items():
            comparable.setdefault(kept.comparison(), []).append((run, path, kept))
    content = "".join(map(_comparison, comparable.values()))
    content += "<p>An arrow points the better way.</p>" if content else ""
    if logged := _curves(runs, _scores):
        content += f"<h3>During training</h3>{_legend(runs)}{figures(logged)}"
    return content or "<p>None yet. Run <code>fastmcl eval</code>, or train with <code>eval.every</code> set.</p>"


def _heads(run: _Run, device: torch.device, warn: Callable[[str], None]) -> str:
    logged = [record for record in run.records if SHARE in record]
    if run.settings["model.heads"] == 1 or not (logged or run.settings["train.recipe"] == "clusters"):
        return "<p>This run has no heads to compare.</p>"
    content = ""
    if logged:
        shares = stacked_shares([record["step"] for record in logged], [record[SHARE] for record in logged])
        content = figures([figure("Each head's share of the real samples", shares)])
    try:
        checkpoint = open_checkpoint(run.folder.path, warn)
        return content + each_head(checkpoint, TrainedRun(checkpoint, device, Feedback(warn)))
    except UserError as error:
        warn(f"no specialisation grid: {error}")
        return f"{content}<p>No specialisation grid could be drawn.</p>"


def _samples(run: _Run) -> str:
    grids = sorted(run.folder.samples.glob(f"step-{'[0-9]' * 10}.png"))
    chosen = [grids[i] for i in np.linspace(0, len(grids) - 1, min(GRIDS_OVER_TIME, len(grids))).astype(int)]
    captioned = {f"step {int(path.stem.removeprefix('step-')):,}": path for path in chosen}
    if (real := run.folder.real_grid).exists():
        captioned["real data"] = real
    with explaining("read", run.folder.samples):
        return figures(figure(caption, path.read_bytes(), "grid") for caption, path in captioned.items())


def _settings(runs: list[_Run]) -> str:
    values = [{key: toml_value(value) for key, value in run.settings.items()} for run in runs]
    differing = [{k: v for k, v in own.items() if any(other.get(k) != v for other in values)} for own in values]
    everything = f"<details><summary>Every setting</summary>{_table(runs, values)}</details>"
    return (_table(runs, differing) if any(differing) else "") + everything


def report_page(folders: list[RunFolder], device: torch.device, warn: Callable[[str], None]) -> str:
    runs = [_Run(number, *named) for number, named in enumerate(zip(folders, _names(folders), strict=True))]
    sections = {
        "Summary": _table(runs, [_summary(run) for run in runs]),
        "Heads": "".join(f"<h3>{run.label}</h3>{_heads(run, device, warn)}" for run in runs),
        "Samples over time": "".join(f"<h3>{run.label}</h3>{_samples(run)}" for run in runs),
        "Scores": _all_scores(runs, warn),
        "Losses": _legend(runs) + figures(_curves(runs, _losses)),
        "Settings": _settings(runs),
    }
    return page(f"fastmcl: {', '.join(run.name for run in runs)}", sections)


@torch_defaults()
def write_report(
    runs: Sequence[AnyPath], out: AnyPath | None, device: torch.device, warn: Callable[[str], None]
) -> Path:
    """A checkpoint that a run keeps stands for that run."""
    folders = [owning_run(path) or RunFolder(path) for path in map(user_path, runs)]
    path = optional_path(out) or folders[0].path / "report.html"
    require_suffix(path, ".html")
    check_output(path, *(given for folder in folders for given in run_inputs(folder.path)))
    write_atomically(path, report_page(folders, device, warn).encode(errors="backslashreplace"))
    return path
