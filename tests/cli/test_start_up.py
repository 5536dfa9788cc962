"""Each of these imports would add from a third to all of torch's own time to a command's start."""

import sys

from helpers.commands import finish, start

SCRIPT = """
import sys
from fastmcl.cli.app import app

def heavy_after(*arguments):
    app(list(arguments), standalone_mode=False)
    print("loaded:", *sorted({"torch", "torch._dynamo", "scipy", "matplotlib", "sklearn"} & sys.modules.keys()))

heavy_after("presets")
heavy_after("train", *sys.argv[1:], "--steps", "1", "--out", "run")
heavy_after("sample", "run", "--seeds", "1", "--out", "a.png")
heavy_after("interpolate", "run", "--seeds", "1,2", "--frames", "4", "--out", "a.gif")
heavy_after("project", "run", "--input", "a.png", "--steps", "8")
"""


def test_commands_import_only_what_they_use(tiny):
    lines = finish(start(sys.executable, "-c", SCRIPT, *tiny)).out.splitlines()
    assert [line for line in lines if line.startswith("loaded:")] == ["loaded:", *["loaded: torch"] * 4]
