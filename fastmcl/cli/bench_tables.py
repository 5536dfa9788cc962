"""The benchmarks' results as tables."""

from typing import Any

from fastmcl.bench.machine import machine_line
from fastmcl.bench.step import steps_to_repay
from fastmcl.cli.terminal import print_table, say

UNMEASURED = "n/a"
STEP_QUANTITIES = {
    "ms per step": ("ms", ".3f"),
    "spread": ("spread", ".1%"),
    "time against one head": ("overhead", "+.1%"),
    "images/s": ("images_per_second", ",.0f"),
    "share of the matmul rate": ("matmul_share", ".1%"),
    "first start, s": ("first_start_seconds", ".1f"),
    "start with a warm cache, s": ("warm_start_seconds", ".1f"),
    "peak allocated, MiB": ("allocated_mib", ",.0f"),
    "peak reserved, MiB": ("reserved_mib", ",.0f"),
    "NVML process memory, MiB": ("nvml_process_mib", ",.0f"),
    "NVML growth of the card's, MiB": ("nvml_card_growth_mib", ",.0f"),
    "power, W": ("watts", ".0f"),
    "J per 1,000 images": ("joules_per_1000_images", ".1f"),
}


def _shown(cell: dict[str, Any] | None, key: str, spec: str, scale: float = 1) -> str:
    return UNMEASURED if cell is None or cell.get(key) is None else format(cell[key] * scale, spec)


def _footer(results: dict[str, Any], rate: str = "") -> None:
    say(f"{machine_line(results['machine'])}{rate}. Medians; spread is the range over the rounds.")
    say(f"{UNMEASURED}: not measurable with this device or these options.")


def print_step(results: dict[str, Any]) -> None:
    settings, columns = results["settings"], results["columns"]
    heads = settings["model.heads"]
    titles = {"one-head": "one head", "mcl": f"MCL-GAN, M = {heads}", "gman": f"GMAN, {heads} discriminators"}
    rows = list(next(iter(columns.values())))
    for column, cells in columns.items():
        lines = [[name, *(_shown(cells[row], *how) for row in rows)] for name, how in STEP_QUANTITIES.items()]
        print_table(f"{titles[column]}: {results['flops'][column] / 1e9:,.1f} GFLOP a step", ["", *rows], lines)
    summary = ([row, *(_shown(cells[row], "ms", ".3f") for cells in columns.values())] for row in rows)
    print_table("ms per step", ["", *(titles[column] for column in columns)], summary)
    say(
        f"{settings['model.kind']} of width {settings['model.width']} at {settings['data.size']} px, "
        f"{settings['train.batch']} real + {settings['train.latent_batch']} generated. fastmcl: {results['engine']}."
    )
    for column, cells in columns.items():
        eager = [row for row in ("eager bf16", "eager fp32") if cells.get(row)]
        if results["compiled"] and eager and cells.get("fastmcl"):
            steps = steps_to_repay(cells["fastmcl"], cells[eager[0]])
            repaid = "never repaid" if steps is None else f"repaid after {steps:,} steps"
            say(f"{titles[column]}: against {eager[0]}, the compile time is {repaid}.")
    _footer(results, f"; matmul rate {results['matmul_flops_per_second'] / 1e12:.3g} TFLOP/s")


def print_loss(results: dict[str, Any]) -> None:
    columns = [
        "",
        "calls, µs",
        "spread",
        "× ours",
        "graph, µs",
        "× ours",
        "launches",
        "MiB",
        "GB/s",
        "of copy",
        "first, s",
    ]
    for shape in results["shapes"]:
        ours, lines = shape["variants"]["fastmcl"], []
        for variant, cell in shape["variants"].items():
            lines.append([
                variant,
                _shown(cell, "ms", ",.1f", 1000), _shown(cell, "spread", ".0%"),
                _shown(cell, "ms", ".2f", 1 / ours["ms"]),
                _shown(cell, "graph_ms", ",.1f", 1000), _shown(cell, "graph_ms", ".2f", 1 / (ours["graph_ms"] or 1)),
                _shown(cell, "launches", ".0f"), _shown(cell, "extra_mib", ",.1f"),
                _shown(cell, "bytes_per_second", ",.1f", 1e-9), _shown(cell, "copy_share", ".0%"),
                _shown(cell, "start_seconds", ".1f"),
            ])  # fmt: skip
        print_table("{real} + {fake} rows, F = {features}, M = {heads}, {dtype}".format(**shape), columns, lines)
    if results["machine"]["gpu"] is None:
        say("With no GPU, the fastmcl row is the PyTorch reference, not the kernels.")
    _footer(results, f"; copy rate {results['copy_bytes_per_second'] / 1e9:,.0f} GB/s")


def print_scaling(results: dict[str, Any]) -> None:
    quantities = {
        "ranks": ("ranks", "d"),
        "global batch": ("batch", "d"),
        "ms per step": ("ms", ".3f"),
        "spread": ("spread", ".1%"),
        "images/s": ("images_per_second", ",.0f"),
        "efficiency": ("efficiency", ".0%"),
        "gradient bytes a step": ("gradient_bytes", ",.0f"),
    }
    for mode, rows in results["modes"].items():
        lines = ([_shown(row, *how) for how in quantities.values()] for row in rows)
        print_table(mode.capitalize(), list(quantities), lines, text_columns=0)
    _footer(results)
