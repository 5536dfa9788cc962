"""`fastmcl check`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fastmcl.cli.options import Assignments, JsonFile, Plugins, write_json
from fastmcl.errors import FastmclError

if TYPE_CHECKING:
    from fastmcl.bench.check.finding import Finding


def _as_json(finding: "Finding") -> dict[str, Any]:
    entry = dataclasses.asdict(finding) | {"failed": finding.failed, "remedy": finding.remedy if finding.failed else ""}
    return entry | ({"error": "not finite"} if finding.error == math.inf else {})


def _print_findings(findings: list["Finding"]) -> None:
    from fastmcl.cli import terminal

    rows = (
        [finding.name, "MISMATCH" if finding.failed else "ok", f"{finding.error:.2g}", f"{finding.allowed:.2g}"]
        for finding in findings
        if finding.error is not None
    )
    terminal.print_table("Relative errors (lower is better)", ["check", "result", "error", "allowed"], rows)
    for finding in findings:
        if finding.error is None:
            terminal.say(f"{finding.name}: n/a, {finding.remark}")


def _advice(finding: "Finding") -> str:
    flags = (
        finding.remedy if finding.remedy.startswith("--") else " ".join(f"--set {s}" for s in finding.remedy.split())
    )
    return f"\n  {finding.name} ({finding.remark}): train with {flags}"


def check(
    source: Annotated[str, Argument(metavar="[PRESET|FILE.toml]", help="What you are about to train.")] = "benchmark",
    nproc: Annotated[int, Option(min=1, help="Also check that this many ranks agree.")] = 1,
    assignments: Assignments = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Check, before a long job, that this machine trains correctly."""
    from fastmcl.bench.check.run import run_checks
    from fastmcl.bench.machine import describe_machine
    from fastmcl.cli import terminal
    from fastmcl.config_files import build_config, parse_assignments, read_settings
    from fastmcl.device import choose_device
    from fastmcl.training.tuning import decide_tuning

    overrides = parse_assignments(assignments or []) | ({} if device is None else {"engine.device": device})
    config = build_config(read_settings(source) | overrides, nproc)
    chosen = choose_device(config.engine.device)
    machine, tuning = describe_machine(chosen), decide_tuning(config, chosen)
    terminal.say(", ".join(f"{name} {value}" for name, value in machine.items() if value is not None))
    for line in (f"engine: {tuning.describe()}", *tuning.notes):
        terminal.say(line)

    findings: list[Finding] = []
    results = {"machine": machine, "engine": tuning.describe(), "ranks": nproc}
    for finding in run_checks(config, chosen, nproc, terminal.say):
        findings.append(finding)
        write_json(json_file, results | {"passed": None, "checks": [*map(_as_json, findings)]})  # None: cut short.
    failed = [finding for finding in findings if finding.failed]
    write_json(json_file, results | {"passed": not failed, "checks": [*map(_as_json, findings)]})
    _print_findings(findings)
    if failed:
        raise FastmclError(f"this machine does not train these settings correctly:{''.join(map(_advice, failed))}")
    terminal.say("all checks passed")
