import json
import re
import sys
from pathlib import Path

from helpers.commands import finish, last_checkpoint, start, wait_until

SCRIPT = Path(__file__).parents[2] / "bench" / "compare.py"
COMPARISON = """
[quick]
scores = ["distance", "modes_covered"]
variants = { one = { preset = "ring", model.heads = 1 }, eight = { preset = "ring" } }
full = { seeds = 2, train.steps = 100, train.log_every = 1, eval.every = 50, eval.count = 100, engine.device = "cpu" }
"""


def test_a_comparison_stops_continues_and_rewrites_only_its_table():
    Path("mine.toml").write_text(COMPARISON)
    Path("page.md").write_text("before\n<!-- quick-full -->\nold\n<!-- end -->\nafter\n")
    command = [sys.executable, SCRIPT, "quick", "--comparisons", "mine.toml", "--results", ".", "--page", "page.md"]
    process, log = start(*command), Path("runs/compare/quick-full/eight-seed-0/metrics.jsonl")
    wait_until(lambda: log.exists() and log.stat().st_size > 0, process)
    process.terminate()
    assert "the same command continues" in finish(process, 75).out
    finished = last_checkpoint(Path("runs/compare/quick-full/one-seed-0"))
    written = finished.stat().st_mtime_ns

    finish(start(*command))
    assert finished.stat().st_mtime_ns == written
    runs = json.loads(Path("quick-full.json").read_bytes())["variants"]["eight"]["runs"]
    assert [[scores["step"] for scores in run] for run in runs] == [[50, 100]] * 2
    page = Path("page.md").read_text()
    assert page.startswith("before\n") and page.endswith("after\n") and "old" not in page
    for which, choose in (("final", lambda distances: distances[-1]), ("best", min)):
        mean = sum(choose([scores["distance"] for scores in run]) for run in runs) / 2
        assert abs(float(re.search(rf"\| eight \|.*?{which}[a-z, ]* \| ([\d.]+)", page, re.DOTALL)[1]) - mean) < 0.01
