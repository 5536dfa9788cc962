"""A finished run's scores: those of `fastmcl eval`, a judge's, and those that its log holds."""

import hashlib
import json
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastmcl import __version__
from fastmcl.bench.reproduce.experiments import Experiment, Setup
from fastmcl.bench.reproduce.judges import JUDGES, VERDICT_NAMES
from fastmcl.bench.reproduce.plan import PLACES
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.errors import UserError, nearest
from fastmcl.evaluation.names import NAMES, score_names
from fastmcl.files import write_atomically
from fastmcl.inference.generator import TrainedRun
from fastmcl.run import Run
from fastmcl.runs.folder import RunFolder
from fastmcl.tasks.real_data import load_real_data

Scores = dict[str, Any]
LOGGED_NAMES = {
    "seconds_per_step": "seconds a step",
    "memory": "GPU memory (MB)",
    "generator_loss": "generator's loss",
    "discriminator_loss": "discriminator's loss",
}


def names_of_scores(method: dict[str, Any] | None = None) -> dict[str, str]:
    return (NAMES if method is None else score_names(method)) | VERDICT_NAMES | LOGGED_NAMES


def check_scores(experiment: Experiment) -> None:
    if experiment.judge and experiment.judge not in JUDGES:
        raise UserError(f"a judge is one of {', '.join(JUDGES)}; got {experiment.judge!r}")
    known = names_of_scores()
    for key in experiment.scores:
        if key not in known:
            raise UserError(f"there is no score {key!r}; the nearest is {nearest(key, known)!r}")
        if key in VERDICT_NAMES and not experiment.judge:
            raise UserError(f"the score {key} needs a judge: one of {', '.join(JUDGES)}")


def adversarial_losses(record: dict[str, Any]) -> dict[str, float]:
    """Without the penalties, so that runs with different weights compare."""
    return {
        "generator_loss": record["generator.expert"],
        "discriminator_loss": record["discriminator.expert"] + record["discriminator.fake"],
    }


def history(folder: RunFolder) -> list[Scores]:
    """The scores that were logged in training."""
    return [{"step": record["step"], **record["scores"]} for record in folder.metrics() if "scores" in record]


def _last_losses(records: list[dict[str, Any]], log_every: int) -> dict[str, float]:
    """Over the last period of the log, which a stop splits into several lines."""
    steps = [record["step"] for record in records]
    start = (steps[-1] - 1) // log_every * log_every
    parts = [
        (adversarial_losses(record), record["step"] - before)
        for record, before in zip(records, [0, *steps], strict=False)
        if record["step"] > start and "discriminator.fake" in record
    ]
    if not parts:
        return {}
    losses, lengths = zip(*parts, strict=True)
    return {key: statistics.fmean([each[key] for each in losses], lengths) for key in losses[0]}


def _from_the_log(folder: RunFolder, log_every: int) -> Scores:
    records = folder.metrics()
    scores = {"seconds_per_step": statistics.median(record["ms_per_step"] for record in records) / 1000}
    if mebibytes := [record["nvml_process_mib"] for record in records if record.get("nvml_process_mib")]:
        scores["memory"] = max(mebibytes) * 2**20 / 1e6
    return scores | _last_losses(records, log_every)


def _remembered(folder: RunFolder, question: list[Any], wanted: set[str], answer: Callable[[], Scores]) -> Scores:
    """Scoring can take as long as a short run, so a command that is continued does not repeat it.

    An answer that lacks a wanted score is sought again, since a network that could not be fetched may be there now.
    """
    digest = hashlib.sha256(json.dumps([__version__, *question]).encode()).hexdigest()[:12]
    path = folder.path / f"scores-{digest}.json"
    if not path.exists() or wanted - json.loads(path.read_bytes()).keys():
        write_atomically(path, json.dumps(answer()).encode())
    return json.loads(path.read_bytes())


def open_scored(path: Path, config: Config, experiment: Experiment, warn: Callable[[str], None]) -> Run:
    """At the checkpoint that the experiment reports, with the data's present place and this way of scoring."""
    run = Run(
        RunFolder(path).best_checkpoint if experiment.checkpoint == "best" else path, config.engine.device, warn=warn
    )
    present = {key: value for key, value in config.flat().items() if key.startswith((*PLACES, "eval."))}
    run.checkpoint = replace(run.checkpoint, config=with_settings(run.config, present))
    return run


def score_run(run: Run, folder: RunFolder, experiment: Experiment, setup: Setup) -> Scores:
    def evaluate() -> Scores:
        return run.evaluate(reverse=setup.reverse, settings={"data.split": setup.scored_split or run.config.data.split})

    def judge() -> Scores:
        trained = TrainedRun(run.checkpoint, run.device)
        return JUDGES[experiment.judge](trained, load_real_data(run.config, training=False))

    scores = {"step": run.step} | _from_the_log(folder, run.config.train.log_every)
    if not (setup.reverse or setup.scored_split):
        scores |= next((logged for logged in history(folder) if logged["step"] == run.step), {})
    if (wanted := NAMES.keys() & experiment.scores) - scores.keys():
        method = [run.config.eval.model_dump(), setup.reverse, setup.scored_split]
        scores |= _remembered(folder, [run.step, *method], wanted, evaluate)
    if experiment.judge:
        scores |= _remembered(folder, [run.step, experiment.judge], set(), judge)
    return scores
