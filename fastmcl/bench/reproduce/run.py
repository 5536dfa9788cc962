"""Running an experiment: train what is left of each run, score it, and write the results so far."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fastmcl.bench.machine import describe_machine
from fastmcl.bench.reproduce.experiments import Experiment, Experiments
from fastmcl.bench.reproduce.pictures import PICTURES
from fastmcl.bench.reproduce.plan import PLACES, Choices, Row, check_data, plan_rows, with_dataset_counted
from fastmcl.bench.reproduce.scoring import check_scores, history, open_scored, score_run
from fastmcl.bench.reproduce.tables import Results, markdown
from fastmcl.config.local_paths import without_local_paths, without_path
from fastmcl.device import choose_device
from fastmcl.distributed.ranks import launched_by_torchrun
from fastmcl.distributed.stopping import StopSignals
from fastmcl.engine.engine import Diverged
from fastmcl.errors import STOPPED_STATUS, FastmclError, UserError
from fastmcl.files import locked, write_atomically
from fastmcl.runs.folder import RunFolder
from fastmcl.runs.outputs import check_output
from fastmcl.training.callbacks import Callback
from fastmcl.training.plan import Request
from fastmcl.training.session import run_training


class Stopped(FastmclError):
    exit_status = STOPPED_STATUS


def _train(row: Row, seed: int, folder: Path, listener: Callback) -> None:
    """A finished run passes through here too, so that other data under the same name is refused."""
    torch.compiler.reset()  # Each run would otherwise count as a recompile of the last.
    with closing(StopSignals()) as signals:
        request = Request(row.preset, row.settings | {"train.seed": seed}, resume=folder)
        outcome = run_training(request, [listener], signals)
        if not outcome.finished or signals.received:
            signals.hold_until_exit()
            raise Stopped(f"stopped at step {outcome.step} of {folder}; the same command continues")


def _entry(row: Row) -> dict[str, Any]:
    settings = without_local_paths({key: value for key, value in row.settings.items() if key not in PLACES})
    own = {"set": row.set, "variant": row.variant, "paper": row.paper, "preset": without_path(row.preset)}
    return own | {"settings": settings, "runs": [], "pictures": {}}


class Reproduction:
    """One experiment at one scale. Making it checks the definition and the choices, and writes nothing."""

    def __init__(self, found: Experiments, name: str, choices: Choices, out: Path, folder: Path | None = None) -> None:
        """`folder` takes the results, and is by default one in `out`."""
        self.experiment: Experiment = found.get(name)
        check_scores(self.experiment)
        if unknown := [kind for kind in self.experiment.pictures if kind not in PICTURES]:
            raise UserError(f"a picture is one of {', '.join(PICTURES)}; got {unknown[0]!r}")
        self.rows = plan_rows(found, name, choices)
        self.folder, self.runs = folder or out / f"{found.name}-{name}-{choices.scale}", out / "runs"
        self.results: Results = {
            "source": found.name,
            "name": name,
            "scale": choices.scale,
            **self.experiment.model_dump(include={"title", "note", "scores", "checkpoint"}),
            "finished": False,
            "rows": [_entry(row) for row in self.rows],
        }

    def jobs(self) -> list[tuple[int, int]]:
        """Seeds with their rows' numbers. Every row has its first seed before any has its second."""
        return sorted((seed, number) for number, row in enumerate(self.rows) for seed in row.seeds)

    def inputs(self) -> list[str]:
        return [row.settings.get(key, "") for row in self.rows for key in ("data.path", "data.target")]

    def run(self, listener_for: Callable[[str], Callback] = lambda title: Callback()) -> Results:
        """`listener_for` is given each run's title, and hears its training and its warnings."""
        if launched_by_torchrun():
            raise UserError("reproduce trains on one device; share its seeds among GPUs with --seed and --device")
        check_data(self.rows)
        for folder in (self.folder, self.runs):
            check_output(folder, *dict.fromkeys(self.inputs()))
        self.rows = [with_dataset_counted(row) for row in self.rows]
        self.results["rows"] = [_entry(row) for row in self.rows]
        jobs = self.jobs()
        seed, number = jobs[0]
        self.results["machine"] = describe_machine(choose_device(self.rows[number].config(seed).engine.device))
        for done, (seed, number) in enumerate(jobs, start=1):
            row = self.rows[number]
            self._run_one(number, seed, listener_for(f"run {done} of {len(jobs)}: {row.title}, seed {seed}"))
            self.results["finished"] = done == len(jobs)
            with locked(self.folder / ".results.lock"):  # Commands with other seeds may run beside this one.
                write_atomically(self.folder / "results.json", (json.dumps(self.results) + "\n").encode())
                write_atomically(self.folder / "results.md", markdown(self.results).encode())
        return self.results

    def _run_one(self, number: int, seed: int, listener: Callback) -> None:
        row, entry = self.rows[number], self.results["rows"][number]
        config, folder = row.config(seed), RunFolder(self.runs / row.run_name(seed))
        try:
            _train(row, seed, folder.path, listener)
        except Diverged as error:  # That is this run's result, and the others still have theirs to give.
            listener.on_warning(f"{folder.path.name} diverged: {error}")
            entry["runs"].append({"seed": seed, "run": folder.path.name, "scores": {}, "diverged": True})
            return
        run = open_scored(folder.path, config, self.experiment, listener.on_warning)
        scores = score_run(run, folder, self.experiment, row.setup)
        entry["runs"].append({"seed": seed, "run": folder.path.name, "scores": scores, "history": history(folder)})
        for kind in self.experiment.pictures if seed == row.seeds[0] else ():
            file = entry["pictures"][kind] = f"{folder.path.name}-{kind}.png"
            write_atomically(self.folder / file, PICTURES[kind](run, folder))
