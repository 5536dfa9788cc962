"""A user's own networks on the stub GPU."""

import json
import sys
from pathlib import Path

import numpy as np
from api.networks import SMALL
from cuda_stub.stub_card import environment, needs_cuda_build

from helpers.commands import FASTMCL, blobs, finish, settings, start

COUNT_GRAPHS = Path(__file__).with_name("count_graphs.py")
PLUGIN = Path(__file__).parents[1] / "api" / "networks.py"
pytestmark = needs_cuda_build


def train(program, overrides, status=0):
    np.save("images.npy", blobs(16, 8)[0])
    chosen = settings(SMALL | {"engine.device": "cuda", "train.steps": 1} | overrides)
    command = [*program, "train", "mnist", "--data", "images.npy", "--out", "run", "--plugin", PLUGIN, *chosen]
    return finish(start(*command, env=environment()), status)


def test_a_plugins_networks_are_compiled_and_captured_with_no_fault():
    result = train([sys.executable, COUNT_GRAPHS, "--no-cubins"], {})
    found = json.loads(Path("graphs-0.json").read_bytes())
    assert "torch.compile on" in result.out and len(found["graphs"]) == 1 and found["faults"] == [], result
    assert sum(node.startswith("triton adam_kernel") for node in found["graphs"][0]) == 2


def test_one_that_reads_a_value_is_told_the_switch():
    result = train(FASTMCL, {"model.kind": "reads-a-value", "engine.compile": False}, status=2)
    assert "set engine.cuda_graph = false" in result.err and "Traceback" not in result.err
    assert not Path("run").exists()
