"""compute.py [--same-noise] [--plant FAULT] COMMAND [+ COMMAND...]: run fastmcl commands on a stub GPU that computes.

It writes computed-RANK.json: each command's exit status, how many jobs of each kind ran, and the stub's faults.
--same-noise makes compiled code draw the random numbers that eager code does. planted.py has the faults to plant.
"""

import argparse
import itertools
import json
import os
import sys
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCH_DISABLE_NATIVE_JIT"] = "1"  # torch's own Python override of bmm would call ours without end.
os.environ["TORCHINDUCTOR_CACHE_DIR"] += "-interpreted"
sys.path[0] = str(Path(__file__).parents[1])

import torch._inductor.config
from cuda_stub import computing
from cuda_stub.count_graphs import captured
from cuda_stub.planted import FAULTS

from fastmcl.cli.app import main
from fastmcl.engine import engine
from fastmcl.models import backbone

# The CPU has no twin of the fused attention kernels, so attention stays plain. `fastmcl check` covers them on a card.
backbone.is_cuda = lambda device: False


def status_of(command):
    sys.argv = ["fastmcl", *command]
    try:
        main()
    except SystemExit as ended:
        return ended.code or 0
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--same-noise", action="store_true")
    parser.add_argument("--plant", choices=FAULTS)
    parser.add_argument("words", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    computing.install()
    engine.GRAPH_WARM_UPS = 1  # Interpreted steps are slow. count_graphs.py takes them all.
    torch._inductor.config.fallback_random = options.same_noise
    if options.plant:
        FAULTS[options.plant]()
    commands = [list(words) for plus, words in itertools.groupby(options.words, "+".__eq__) if not plus]
    results = {"statuses": [status_of(command) for command in commands], "done": computing.tape.done}
    results["faults"] = sorted(set(captured()[1]))
    print(results)
    Path(f"computed-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(results))
