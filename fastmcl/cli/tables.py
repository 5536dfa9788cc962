"""Scores and profiles as text."""

from typing import Any

from fastmcl.cli.terminal import print_table, say
from fastmcl.evaluation.names import format_score, named_scores
from fastmcl.training.profiling import Profile

KERNELS_SHOWN = 15


def score_line(scores: dict[str, Any]) -> str:
    return ", ".join(f"{name} {format_score(value)}" for name, value in named_scores(scores).items())


def print_scores(scores: dict[str, Any]) -> None:
    print_table("Scores", ["score", "value"], ([name, format_score(v)] for name, v in named_scores(scores).items()))
    say(", ".join(f"{key.replace('_', ' ')}: {value}" for key, value in scores["method"].items()))


def print_profile(profile: Profile) -> None:
    total = sum(profile.parts.values())
    parts = [*profile.parts.items(), ("communication, within the above", profile.communication)]
    print_table("Time by phase", ["part", "ms", "share"], ([n, f"{ms:.3f}", f"{ms / total:.1%}"] for n, ms in parts))
    total = sum(ms for _, _, ms in profile.kernels)
    rows = ([name[:70], f"{calls:.4g}", f"{ms:.3f}", f"{ms / total:.1%}"] for name, calls, ms in profile.kernels)
    print_table("Time by kernel", ["kernel", "calls", "ms", "share"], list(rows)[:KERNELS_SHOWN])
