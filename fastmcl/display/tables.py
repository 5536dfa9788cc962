"""Scores and profiles as text."""

from typing import Any

from fastmcl.display.terminal import print_table, say
from fastmcl.engine.profiling import Profile
from fastmcl.evaluation.names import (
    better_direction,
    class_table,
    describe_method,
    format_score,
    named_scores,
    score_names,
)

KERNELS_SHOWN, CLASSES_SHOWN = 15, 30


def score_line(scores: dict[str, Any]) -> str:
    return ", ".join(f"{name} {format_score(value)}" for name, value in named_scores(scores).items())


def print_scores(scores: dict[str, Any]) -> None:
    names = {key: name for key, name in score_names(scores["method"]).items() if key in scores}
    rows = ([name, format_score(scores[key]), better_direction(key)] for key, name in names.items())
    print_table("Scores", ["score", "value", "better"], rows)
    if "per_class" in scores:
        heading, *classes = class_table(scores["per_class"], scores["method"])
        print_table("Each class, the worst first", heading, classes[:CLASSES_SHOWN])
        if len(classes) > CLASSES_SHOWN:
            say(f"--json and the report have all {len(classes):,} classes")
    say(describe_method(scores["method"]))


def print_profile(profile: Profile) -> None:
    total = sum(profile.parts.values())
    parts = [*profile.parts.items(), ("communication, within the above", profile.communication)]
    print_table("Time by phase", ["part", "ms", "of all"], ([n, f"{ms:.3f}", f"{ms / total:.1%}"] for n, ms in parts))
    total = sum(ms for _, _, ms in profile.kernels)
    rows = ([name[:70], f"{calls:.4g}", f"{ms:.3f}", f"{ms / total:.1%}"] for name, calls, ms in profile.kernels)
    print_table("Time by kernel", ["kernel", "calls", "ms", "of all"], list(rows)[:KERNELS_SHOWN])
