"""The benchmarks' results as tables."""

from collections.abc import Collection
from typing import Any, NamedTuple

from fastmcl.bench.machine import machine_line
from fastmcl.bench.step import steps_to_repay
from fastmcl.display.terminal import print_table, say

UNMEASURED = "n/a"
CLOCKS = ("seconds", "cpu_seconds")
Cells = dict[str, dict[str, Any]]
"""Each variant's figures."""


class Quantity(NamedTuple):
    title: str
    key: str
    spec: str
    scale: float = 1


STEP_TABLES = {
    "time (lower ms is better)": [
        Quantity("ms/step", "ms", ".3f"),
        Quantity("spread", "spread", ".1%"),
        Quantity("× ours", "against_ours", ".2f"),
        Quantity("vs one\nhead", "overhead", "+.1%"),
        Quantity("images/s", "images_per_second", ",.0f"),
    ],
    "start-up and power (lower is better), and use of the matmul rate": [
        Quantity("first\nstart, s", "first_start_seconds", ".1f"),
        Quantity("warm\nstart, s", "warm_start_seconds", ".1f"),
        Quantity("W", "watts", ".0f"),
        Quantity("J/1,000\nimages", "joules_per_1000_images", ".1f"),
        Quantity("matmul\nrate", "matmul_share", ".1%"),
    ],
    "peak memory in MiB (lower is better)": [
        Quantity("allocated", "allocated_mib", ",.0f"),
        Quantity("vs one\nhead", "memory_overhead", "+.1%"),
        Quantity("reserved", "reserved_mib", ",.0f"),
        Quantity("NVML,\nprocess", "nvml_process_mib", ",.0f"),
        Quantity("NVML,\nGPU", "nvml_card_growth_mib", ",.0f"),
    ],
}
LOSS_TABLES = {
    "time (lower is better)": [
        Quantity("calls, µs", "ms", ",.1f", 1000),
        Quantity("spread", "spread", ".0%"),
        Quantity("× ours", "against_ours", ".2f"),
        Quantity("graph, µs", "graph_ms", ",.1f", 1000),
        Quantity("× ours", "graph_against_ours", ".2f"),
    ],
    "resources (higher GB/s is better)": [
        Quantity("launches", "launches", ".0f"),
        Quantity("MiB", "extra_mib", ",.1f"),
        Quantity("GB/s", "bytes_per_second", ",.1f", 1e-9),
        Quantity("of a copy", "copy_share", ".0%"),
        Quantity("first, s", "start_seconds", ".1f"),
    ],
}
SCALING_TABLE = [
    Quantity("ranks", "ranks", "d"),
    Quantity("global\nbatch", "batch", "d"),
    Quantity("ms/step", "ms", ".3f"),
    Quantity("spread", "spread", ".1%"),
    Quantity("images/s", "images_per_second", ",.0f"),
    Quantity("efficiency", "efficiency", ".0%"),
    Quantity("gradient\nbytes/step", "gradient_bytes", ",.0f"),
]


def _table(cells: Collection[dict[str, Any]], quantities: list[Quantity]) -> tuple[list[str], list[list[str]]]:
    """The titles of what any cell has measured, and each cell's figures."""
    measured = [q for q in quantities if any(cell.get(q.key) is not None for cell in cells)]
    figures = [
        [UNMEASURED if cell.get(q.key) is None else format(cell[q.key] * q.scale, q.spec) for q in measured]
        for cell in cells
    ]
    return [quantity.title for quantity in measured], figures


def _against_ours(cell: dict[str, Any], ours: dict[str, Any]) -> dict[str, float]:
    ratios = {"against_ours": "ms", "graph_against_ours": "graph_ms"}
    return {name: cell[key] / ours[key] for name, key in ratios.items() if cell.get(key) and ours.get(key)}


def _print_variants(heading: str, cells: Cells, tables: dict[str, list[Quantity]]) -> None:
    """What no variant could measure is left out, and a variant that could not run is given with its reason."""
    ours = cells.get("fastmcl", {})
    ran = {name: cell | _against_ours(cell, ours) for name, cell in cells.items() if "not_run" not in cell}
    say(heading, "bold")
    for title, quantities in tables.items():
        titles, figures = _table(ran.values(), quantities)
        if rows := [[name, *own] for name, own in zip(ran, figures, strict=True) if set(own) - {UNMEASURED}]:
            print_table(title, ["", *titles], rows)
    for name, cell in cells.items():
        if "not_run" in cell:
            say(f"{name}: {UNMEASURED}, since {cell['not_run']}")


def _footer(results: dict[str, Any]) -> None:
    say(f"{machine_line(results['machine'])}.")
    say("Times are medians; spread is their range over the rounds.")


def print_step(results: dict[str, Any]) -> None:
    settings, heads = results["settings"], results["settings"]["model.heads"]
    titles = {"one-head": "One head", "mcl": f"MCL-GAN, M = {heads}", "gman": f"GMAN, {heads} discriminators"}
    for column, cells in results["columns"].items():
        named = {row.replace("bf16", results["baseline_precision"]): cell for row, cell in cells.items()}
        flops = results["flops"][column]
        _print_variants(titles[column] + (f": {flops / 1e9:,.1f} GFLOP a step" if flops else ""), named, STEP_TABLES)
        eager = sorted(
            (row for row in named if row.startswith("eager") and "ms" in named[row]), key=lambda r: named[r]["ms"]
        )
        if results["compiled"] and eager and "ms" in named.get("fastmcl", {}):
            steps = steps_to_repay(named["fastmcl"], named[eager[0]])
            repaid = "never repaid" if steps is None else f"repaid after {steps:,} steps"
            say(f"Against {eager[0]}, the compile time is {repaid}.")
        say("")
    size = "×".join(map(str, sides)) if isinstance(sides := settings["data.size"], list | tuple) else sides
    say(
        f"{settings['model.kind']} of width {settings['model.width']} at {size} px, "
        f"{settings['train.batch']} real + {settings['train.latent_batch']} generated. fastmcl: {results['engine']}."
    )
    say(f"The matmul rate is {results['matmul_flops_per_second'] / 1e12:.3g} TFLOP/s.")
    _footer(results)


def _times_ours(row: dict[str, Any], ours: dict[str, Any] | None, clock: str) -> str:
    if ours is None or ours["reached"] < len(ours["runs"]):
        return UNMEASURED
    return f"{'' if row['reached'] == len(row['runs']) else '> '}{row[clock] / ours[clock]:.1f}"


def print_quality(results: dict[str, Any]) -> None:
    settings, rows = results["settings"], results["rows"]
    titles = {
        "plain": "the same recipe in plain PyTorch",
        "tuned": "one head, the same settings",
        "textbook": "one head, textbook settings",
    }
    lines = (
        [
            titles.get(name, name),
            f"{row['reached']} of {len(row['runs'])}",
            f"{row['steps']:,.0f}",
            *(
                text
                for clock in CLOCKS
                for text in (f"{row[clock]:,.1f}", _times_ours(row, rows.get("fastmcl"), clock))
            ),
        ]
        for name, row in rows.items()
    )
    columns = ["", "seeds that\nreached it", "steps", "seconds", "× ours", "CPU\nseconds", "× ours"]
    print_table(f"Time to a distance of {results['distance']:g} (lower is better)", columns, lines)
    say(f"Means over the seeds, with start-up and without scoring. fastmcl: {results['engine']}.")
    say(f"{settings['eval.count']:,} samples in {settings['eval.features']}. {machine_line(results['machine'])}.")


def print_loss(results: dict[str, Any]) -> None:
    for shape in results["shapes"]:
        heading = "{real} + {fake} rows, F = {features}, M = {heads}, {dtype}".format(**shape)
        _print_variants(heading, shape["variants"], LOSS_TABLES)
    if not results["kernels"]:
        say("On this device the fastmcl row is the PyTorch reference, not the kernels.")
    _footer(results)


def print_scaling(results: dict[str, Any]) -> None:
    for mode, rows in results["modes"].items():
        print_table(f"{mode.capitalize()} (higher efficiency is better)", *_table(rows, SCALING_TABLE), text_columns=0)
    _footer(results)
