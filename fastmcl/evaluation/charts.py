"""The report's plots, as PNG."""

import io
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Line = tuple[int, list[float], list[float]]
"""The run's number, and its x and y."""
COLOURS = colormaps["tab10"]


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=130)
    return content.getvalue()


def _tidy(axes: Axes, label: str) -> None:
    axes.set_xlabel(label)
    axes.spines[["top", "right"]].set_visible(False)


def run_colour(number: int) -> str:
    red, green, blue, _ = COLOURS(number % COLOURS.N, bytes=True)
    return f"rgb({red},{green},{blue})"


def curves(by_axis: dict[str, list[Line]]) -> bytes:
    """One panel for each x axis. Names stay out of the image, where a font could lack their letters."""
    figure = Figure(figsize=(5.6, 2.3), layout="constrained")
    panels: Any = figure.subplots(1, len(by_axis), sharey=True)
    for axes, (label, lines) in zip(panels, by_axis.items(), strict=True):
        for run, x, y in lines:
            axes.plot(
                x, y, color=COLOURS(run % COLOURS.N), linewidth=1.2, marker="o" if len(x) < 20 else "", markersize=3
            )
        axes.grid(color="0.92")
        _tidy(axes, label)
    return _png(figure)


def stacked_shares(steps: list[int], shares: list[list[float]]) -> bytes:
    """Each logged share holds from the log before it."""
    figure = Figure(figsize=(5.6, 2.6), layout="constrained")
    axes, heads = figure.subplots(), len(shares[0])
    palette = colormaps["tab10" if heads <= 10 else "tab20"]
    colours = [palette(head % palette.N) for head in range(heads)]
    axes.stackplot(
        [0, *steps], np.transpose([shares[0], *shares]), step="pre", colors=colours, labels=map(str, range(heads))
    )
    axes.set(xlim=(0, steps[-1]), ylim=(0, 1))
    if heads <= 20:
        figure.legend(loc="outside right center", ncols=1 + heads // 11, frameon=False, fontsize="small", reverse=True)
    _tidy(axes, "step")
    return _png(figure)
