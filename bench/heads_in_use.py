"""Train short runs over head counts, loss kinds and the LCNN penalty, and print as JSON how many heads stay in use.

    python bench/heads_in_use.py PRESET [--data PATH] [--set KEY=VALUE ...]

Heads are counted by the shares in the run's last log, which spans its last 100 steps.
"""

import argparse
import itertools
import json
import tempfile
from typing import Any

import numpy as np

import fastmcl
from fastmcl.bench.machine import describe_machine
from fastmcl.config.load import parse_assignments
from fastmcl.device import choose_device
from fastmcl.metrics.heads import dead_heads


def heads_in_use(preset: str, data: str | None, settings: dict[str, Any]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        run = fastmcl.train(preset, data=data, out=folder, settings=settings, display=False)
        shares = np.array(run.metrics[-1]["discriminator.share"])
    return len(shares) - len(dead_heads(shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("preset")
    parser.add_argument("--data")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--heads", nargs="+", type=int, default=[3, 10, 40, 64])
    parser.add_argument("--kinds", nargs="+", default=["bce", "lsgan", "hinge"])
    parser.add_argument("--lcnn", nargs="+", type=float, default=[0.0, 0.05])
    options = parser.parse_args()
    shared = parse_assignments(options.set)
    print(
        json.dumps({"preset": options.preset, "settings": shared, "machine": describe_machine(choose_device("auto"))})
    )
    for heads, kind, lcnn in itertools.product(options.heads, options.kinds, options.lcnn):
        case = {"model.heads": heads, "loss.kind": kind, "loss.lcnn_real": lcnn, "loss.lcnn_fake": lcnn}
        print(json.dumps(case | {"in_use": heads_in_use(options.preset, options.data, shared | case)}), flush=True)


if __name__ == "__main__":
    main()
