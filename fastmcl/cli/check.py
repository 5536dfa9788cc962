"""`fastmcl check`."""

from typing import Annotated, Any

from typer import Argument, Option

from fastmcl.cli.bench import last_results
from fastmcl.cli.options import Assignments, JsonFile, Plugins, TrainingDevice
from fastmcl.errors import FastmclError


def _row(check: dict[str, Any]) -> list[str]:
    error = check["error"] if isinstance(check["error"], str) else f"{check['error']:.2g}"
    return [check["name"], "MISMATCH" if check["failed"] else "ok", error, f"{check['allowed']:.2g}"]


def _advice(check: dict[str, Any]) -> str:
    remedy = check["remedy"]
    flags = remedy if remedy.startswith("--") else " ".join(f"--set {setting}" for setting in remedy.split())
    return f"\n  {check['name']} ({check['remark']}): train with {flags}"


def check(
    source: Annotated[str, Argument(metavar="[PRESET|FILE.toml]", help="What you are about to train.")] = "benchmark",
    nproc: Annotated[int, Option(min=1, help="Also check that this many ranks agree.")] = 1,
    assignments: Assignments = None,
    device: TrainingDevice = None,
    json_file: JsonFile = None,
    plugin: Plugins = None,
) -> None:
    """Check, before a long job, that this machine trains correctly."""
    from fastmcl.bench.check.run import run_checks
    from fastmcl.config.load import parse_assignments, read_settings
    from fastmcl.config.resolve import build_config
    from fastmcl.display import terminal

    overrides = parse_assignments(assignments or []) | ({} if device is None else {"engine.device": device})
    config = build_config(read_settings(source) | overrides, nproc)
    checks = last_results(run_checks(config, nproc, terminal.say), json_file)["checks"]
    rows = (_row(check) for check in checks if check["error"] is not None)
    terminal.print_table("Relative errors (lower is better)", ["check", "result", "error", "allowed"], rows)
    for check in checks:
        if check["error"] is None:
            terminal.say(f"{check['name']}: n/a, {check['remark']}")
    if advice := "".join(_advice(check) for check in checks if check["failed"]):
        raise FastmclError(f"this machine does not train these settings correctly:{advice}")
    terminal.say("all checks passed")
