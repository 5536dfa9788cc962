"""bench/gpu.sh, with a stand-in for Python that records what it is asked to run."""

import json
import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "bench" / "gpu.sh"
STAND_IN = """#!/usr/bin/env bash
echo "$*" >>"$CALLS"
[ "${*: -2:1}" != --json ] || echo '{"so far": 1}' >"${*: -1}"
case "$*" in
  *"$FAILS"*) exit 1 ;;
  *"$HANGS"*) exec sleep 600 ;;
  *"$KILLS"*)
    until [ -e "$OUT/checks.json" ]; do sleep 0.1; done
    kill -KILL "$(cat "$OUT.pid")" ;;
esac
"""


def run(*part, **faults):
    Path("python").write_text(STAND_IN)
    Path("python").chmod(0o755)
    paths = {name.upper(): str(Path(name).absolute()) for name in ("python", "calls", "out")}
    settings = dict.fromkeys(("FAILS", "HANGS", "KILLS"), "nothing") | {"FAMILIES": "", "DATA": "."}
    settings |= {"BACKBONES": "none", "WHEELS": "none"}
    result = subprocess.run(
        ["bash", "-c", 'echo $$ >out.pid; exec "$@"', "", SCRIPT, "out", *part],
        env=os.environ | paths | settings | faults | {"TMPDIR": str(Path.cwd())},
        capture_output=True,
        text=True,
    )
    return result, Path("calls").read_text().splitlines()[1:]


def results():
    return {path.stem: json.loads(path.read_bytes()) for path in Path("out").glob("[!.]*.json")}


def test_the_timings_come_first_and_a_failure_stops_nothing():
    result, calls = run(FAILS="bench step")
    assert result.returncode == 1 and "failed: step-headline\n" in result.stdout
    assert "step --headline" in calls[0] and "bench loss" in calls[1] and "--steps 1" in calls[-1]
    assert results().keys() == {"step-headline", "loss-headline", "checks"}
    assert results()["checks"].keys() >= {"ring", "photos", "clipped-fp16"}


def test_what_hangs_is_cut_short():
    result, _ = run("check", FAMILIES="ring photos", HANGS="check photos", LIMIT="5")
    assert result.returncode == 3 and "check-photos" in result.stdout.splitlines()[-1]
    assert results()["checks"]["photos"] == {"so far": 1}


def test_a_kill_leaves_the_finished_results():
    result, _ = run(KILLS="check photos")
    assert result.returncode == -9 and results().keys() == {"step-headline", "loss-headline", "checks"}
