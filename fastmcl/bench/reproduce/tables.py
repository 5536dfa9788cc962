"""An experiment's results as tables, with each of our figures beside the paper's, and as a Markdown page."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastmcl.bench.machine import machine_line
from fastmcl.bench.reproduce.scoring import names_of_scores
from fastmcl.config.load import toml_value
from fastmcl.data.report import counted
from fastmcl.markdown import plain, table

Results = dict[str, Any]
ABSENT = "–"


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def cell(values: list[float]) -> str:
    """The mean ± the standard deviation over the seeds, or each seed's count."""
    if not values:
        return ABSENT
    if all(isinstance(value, int) for value in values):
        return ", ".join(map(str, values))
    mean = statistics.mean(values)
    digits = 4 if 0 < abs(mean) < 0.05 else 3 if abs(mean) <= 1 else 2 if abs(mean) < 10 else 1
    return f"{mean:.{digits}f}" + (f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else "")


def _method(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((run["scores"]["method"] for row in rows for run in row["runs"] if "method" in run["scores"]), None)


def by_set(results: Results) -> dict[str, list[dict[str, Any]]]:
    sets: dict[str, list[dict[str, Any]]] = {}
    for row in results["rows"]:
        sets.setdefault(row["set"], []).append(row)
    return sets


def _label(row: dict[str, Any]) -> str:
    diverged = sum("diverged" in run for run in row["runs"])
    return row["variant"] + f" ({diverged} diverged)" * (diverged > 0)


def tables(name: str, rows: list[dict[str, Any]], scores: list[str], most_scores: int = 100) -> Iterator[Table]:
    """One set's table, in parts of at most `most_scores` scores."""
    names = names_of_scores(_method(rows))
    for start in range(0, len(scores), most_scores):
        columns, cells = ["variant"], [[_label(row)] for row in rows]
        for key in scores[start : start + most_scores]:
            is_in_paper = any(row["paper"].get(key) for row in rows)
            columns += [names[key], "paper"] if is_in_paper else [names[key]]
            for row, line in zip(rows, cells, strict=True):
                line.append(cell([run["scores"][key] for run in row["runs"] if key in run["scores"]]))
                if is_in_paper:
                    line.append(row["paper"].get(key) or ABSENT)
        yield Table(name, columns, cells)


def method_line(rows: list[dict[str, Any]]) -> str:
    """The seeds, and the settings that all of a set's runs have over their presets'."""
    run_rows = [row for row in rows if row["runs"]]
    if not run_rows:
        return ""
    seeds = sorted({run["seed"] for row in run_rows for run in row["runs"]})
    first = run_rows[0]["settings"]
    shared = [key for key in first if all(row["settings"].get(key) == first[key] for row in run_rows)]
    parts = [*dict.fromkeys(row["preset"] for row in run_rows), *(f"{key}={toml_value(first[key])}" for key in shared)]
    quoted = ("`" + " ".join(part.replace("`", "'").split()) + "`" for part in parts)
    up_to = "Up to " * any(len(row["runs"]) < len(seeds) for row in run_rows)
    return f"{up_to}{counted(len(seeds), 'seed')} from {seeds[0]}, {', '.join(quoted)}."


def caveats(results: Results) -> list[str]:
    lines = [results["note"]] if results["note"] else []
    if any(row["paper"] for row in results["rows"]):
        method = _method(results["rows"])
        if results["scale"] == "reduced":
            lines.append("These runs are reduced, so their values do not compare with the paper's.")
        elif method is not None and not method["standard_inception"]:
            lines.append("These scores are not from the standard Inception network, which the paper's are.")
    return lines


def markdown(results: Results) -> str:
    title = f"{results['source']} {results['name']}" + (f": {results['title']}" if results["title"] else "")
    blocks = [f"# {plain(title)}", *map(plain, caveats(results))]
    for name, rows in by_set(results).items():
        blocks.append(f"## {plain(name)}")
        blocks += [table(each.columns, each.rows) for each in tables(name, rows, results["scores"])]
        blocks.append(method_line(rows))
        for row in rows:
            blocks += [f"{plain(row['variant'])}: {kind}\n\n![]({file})" for kind, file in row["pictures"].items()]
    progress = "" if results["finished"] else " Some runs are still to come."
    blocks.append(
        f"Scale {results['scale']}, {results['checkpoint']} checkpoints. {machine_line(results['machine'])}.{progress}"
    )
    return "\n\n".join(filter(None, blocks)) + "\n"
