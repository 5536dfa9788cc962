"""Plot the JSON of `fastmcl bench step`.

python bench/plot_step.py bench/results/step-h100.json docs/images/step-h100.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from fastmcl.bench.machine import machine_line


def main(source: Path, out: Path) -> None:
    results = json.loads(source.read_bytes())
    figure = Figure(figsize=(8, 2.2), layout="constrained")
    panels = figure.subplots(1, len(results["columns"]), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (column, cells) in zip(panels, results["columns"].items(), strict=True):
        measured = {row: cell for row, cell in reversed(cells.items()) if "ms" in cell}
        colours = ["tab:blue" if row == "fastmcl" else "0.75" for row in measured]
        axes.barh(list(measured), [cell["ms"] for cell in measured.values()], color=colours)
        for row, cell in measured.items():
            axes.plot(cell["rounds_ms"], [row] * len(cell["rounds_ms"]), "k|")
        axes.set(title=column, xlabel="ms per step")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{machine_line(results['machine'])}. Bars are medians, and ticks are rounds.", fontsize="small")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
