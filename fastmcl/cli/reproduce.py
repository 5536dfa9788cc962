"""`fastmcl reproduce` and `fastmcl sweep`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from fastmcl.cli.options import Assignments, Data, JsonFile, Minutes, Plugins, Target, TrainingDevice, write_json

if TYPE_CHECKING:
    from fastmcl.bench.reproduce.run import Reproduction

SCORES_ACROSS = 2
"""With the paper's figures beside them, more would not fit a terminal."""


def _print_list(source: str) -> None:
    from fastmcl.bench.reproduce.experiments import read_experiments
    from fastmcl.display import terminal

    experiments = read_experiments(source).experiments
    rows = (
        [name, each.title + (f" ({', '.join(each.sets)})" if each.sets else "")] for name, each in experiments.items()
    )
    terminal.print_table(f"fastmcl reproduce {source} NAME", ["name", "what it shows"], rows, text_columns=2)


def _print_results(results: dict[str, Any]) -> None:
    from fastmcl.bench.reproduce.tables import by_set, caveats, method_line, tables
    from fastmcl.display import terminal

    for name, rows in by_set(results).items():
        for table in tables(name, rows, results["scores"], SCORES_ACROSS):
            terminal.print_table(*table)
        if method := method_line(rows):
            terminal.say(method.replace("`", ""))
    for line in caveats(results):
        terminal.say(line)


def _print_plan(reproduction: "Reproduction") -> None:
    from fastmcl.bench.reproduce.plan import check_data
    from fastmcl.display import terminal

    _print_results(reproduction.results)
    steps = {row.run_name(seed): row.config(seed).train.steps for row in reproduction.rows for seed in row.seeds}
    terminal.say(f"runs: {len(steps):,}; steps in all: {sum(steps.values()):,}")
    check_data(reproduction.rows)


def _run(reproduction: "Reproduction") -> dict[str, Any]:
    from fastmcl.bench.reproduce.run import Stopped
    from fastmcl.display import terminal
    from fastmcl.training.callbacks import Callback

    warned: set[str] = set()

    class Listener(Callback):
        def __init__(self, title: str) -> None:
            terminal.say(title, "bold")
            self._steps, self._decoding = counter("step"), counter("decoding")

        def on_step(self, step: int, total: int) -> None:
            self._steps(step, total)

        def on_decoding(self, done: int, total: int) -> None:
            self._decoding(done, total)

        def on_warning(self, text: str) -> None:
            if text not in warned:
                warned.add(text)
                terminal.warn(text)

    try:
        with terminal.counters() as counter:
            return reproduction.run(Listener)
    except Stopped as stop:
        terminal.say(str(stop))
        raise Exit(stop.exit_status) from None


def reproduce(
    source: Annotated[
        str | None, Argument(metavar="[PAPER|FILE.toml]", help="mcl-gan, lcnn-gan, or your own experiments.")
    ] = None,
    name: Annotated[str | None, Argument(help="Such as table-1 or figure-2. Without it, they are listed.")] = None,
    scale: Annotated[str, Option(help="reduced, for a CPU; or full, the paper's.")] = "reduced",
    data: Annotated[list[str] | None, Option(metavar="[NAME=]PATH", help="A set's data. Repeatable.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="[NAME=]PATH", help="For translation: the second domain. Repeatable.")
    ] = None,
    on: Annotated[list[str] | None, Option(metavar="SET", help="Only these sets. Repeatable.")] = None,
    variant: Annotated[list[str] | None, Option(metavar="LABEL", help="Only these variants. Repeatable.")] = None,
    seeds: Annotated[int | None, Option(min=1, max=1000, help="How many; by default the experiment's.")] = None,
    seed: Annotated[int, Option(min=0, help="The first seed.")] = 0,
    assignments: Assignments = None,
    device: TrainingDevice = None,
    out: Annotated[Path, Option(file_okay=False, help="Folder for the runs and the results.")] = Path("runs/reproduce"),
    json_file: JsonFile = None,
    plugin: Plugins = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check it, show the paper's figures, and train nothing.")
    ] = False,
) -> None:
    """List the papers' tables and figures, or run one.

    Stop it at any time; the same command continues.
    """
    from fastmcl.bench.reproduce.experiments import PAPERS, read_experiments

    if source is None or name is None:
        for each in [source] if source else PAPERS:
            _print_list(each)
        return

    from fastmcl.bench.reproduce.plan import Choices
    from fastmcl.bench.reproduce.run import Reproduction
    from fastmcl.config.load import parse_assignments
    from fastmcl.display import terminal
    from fastmcl.runs.outputs import check_output

    settings = parse_assignments(assignments or []) | ({} if device is None else {"engine.device": device})
    choices = Choices(scale, data or (), target or (), on or (), variant or (), seeds, seed, settings)
    reproduction = Reproduction(read_experiments(source), name, choices, out)
    check_output(json_file, source, *dict.fromkeys(reproduction.inputs()))
    if dry_run:
        _print_plan(reproduction)
        return
    results = _run(reproduction)
    write_json(json_file, results)
    _print_results(results)
    terminal.say(f"wrote {reproduction.folder / 'results.md'} and results.json")


def sweep(
    source: Annotated[str, Argument(metavar="PRESET|FILE.toml", help="See `fastmcl presets`.")],
    vary: Annotated[
        list[str] | None, Option(metavar="KEY=A,B", help="A setting's values. Repeat it for every combination.")
    ] = None,
    data: Data = None,
    target: Target = None,
    steps: Annotated[int | None, Option(min=1, help="Of each run.")] = None,
    minutes: Minutes = None,
    seeds: Annotated[int, Option(min=1, max=1000, help="How many for each combination.")] = 1,
    seed: Annotated[int, Option(min=0, help="The first seed.")] = 0,
    score: Annotated[
        list[str] | None, Option(metavar="NAME", help="One of eval's; by default distance. The first ranks the runs.")
    ] = None,
    assignments: Assignments = None,
    device: TrainingDevice = None,
    out: Annotated[Path, Option(file_okay=False, help="Folder for the runs and the results.")] = Path("runs/sweep"),
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Try several settings and seeds, and find the best.

    Stop it at any time; the same command continues.
    """
    from fastmcl.bench.reproduce.plan import Choices
    from fastmcl.bench.reproduce.sweep import best_run, plan_sweep
    from fastmcl.config.load import parse_assignments
    from fastmcl.display import terminal
    from fastmcl.files import unused_name
    from fastmcl.runs.outputs import check_output

    flags: dict[str, Any] = {"data.path": data, "data.target": target, "train.steps": steps, "engine.device": device}
    flags["train.minutes"] = 0.0 if steps and not minutes else minutes
    settings = parse_assignments(assignments or []) | {key: value for key, value in flags.items() if value is not None}
    choices = Choices("full", seeds=seeds, first_seed=seed, settings=settings)
    reproduction = plan_sweep(source, vary or [], score or ["distance"], choices, out)
    check_output(json_file, source, *dict.fromkeys(reproduction.inputs()))
    results = _run(reproduction)
    write_json(json_file, results)
    _print_results(results)
    label, run = best_run(results)
    best, copy = (shlex.quote(str(path)) for path in (reproduction.runs / run["run"], unused_name(out / "best")))
    plugins = "".join(f" --plugin {shlex.quote(name)}" for name in plugin or [])
    terminal.say(f"wrote {out / 'results.md'}, with each row's samples, and results.json")
    terminal.say_command(
        f"the best is {label or source}, at seed {run['seed']}. To train a copy of it as long again:",
        f"cp -r {best} {copy} && fastmcl train --resume {copy} --steps {2 * run['scores']['step']}{plugins}",
    )
