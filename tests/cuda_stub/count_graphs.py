"""count_graphs.py [--list] [--no-cubins] ARGUMENTS: run fastmcl on the stub GPU, and say what each graph holds.

It writes graphs-RANK.json. A cuDNN call counts as one launch, though a GPU may run several kernels for it.
--no-cubins counts Inductor's kernels without building them, which is much quicker. The faults are:

    ILLEGAL             a call that CUDA forbids during a capture, such as a synchronisation
    HOSTCOPY            a copy to or from the host inside a capture
    ESCAPED             work on another stream, which runs once and is missing from every replay
    CROSSWAIT           a capturing stream waits for an event from outside the capture
    LATELOAD, LATEPLAN  a kernel is loaded, or cuDNN plans, during a capture
"""

import ctypes
import json
import os
import runpy
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

FLAGS = ("--list", "--no-cubins")
stub = ctypes.CDLL("libcuda.so.1")
stub.stub_take.restype = ctypes.c_char_p
triton_bytes = Counter()
torch.backends.cuda.enable_cudnn_sdp(False)  # The stub has no plans for cuDNN's attention.


def skip_cubins():
    def launch(self, *_, stream, **__):
        stub.cuLaunchKernel(self.fn.__name__.encode(), 1, 1, 1, 1, 1, 1, 0, ctypes.c_void_p(stream), None, None)

    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    CachingAutotuner.precompile, CachingAutotuner.run = lambda *_, **__: None, launch


def adam_bytes(arguments):
    """It is given whole flat buffers, so count what it touches: three fp32 values read and written, and the rest."""
    slots = zip(*(arguments[name] for name in ("gradients", "SIZES", "AVERAGED", "COPIED")), strict=True)
    return sum(
        size * (24 + 8 * averaged + 2 * copied) + (0 if gradient is None else gradient.nbytes)
        for gradient, size, averaged, copied in slots
    )


def counting_bytes(run):
    """Each tensor argument counts once, and twice where Inductor marks it as read and written."""

    def counted(self, *positional, **named):
        if torch.cuda.is_current_stream_capturing():
            names = self.arg_names if isinstance(self, JITFunction) else self.fn.arg_names
            arguments = dict(zip(names, positional, strict=False)) | named
            if self.fn.__name__ == "adam_kernel":
                triton_bytes["adam"] += adam_bytes(arguments)
            else:
                for name, value in arguments.items():
                    size = sum(leaf.nbytes for leaf in tree_leaves(value) if torch.is_tensor(leaf))
                    triton_bytes["others"] += size * (2 if name.startswith("in_out") else 1)
        return run(self, *positional, **named)

    return counted


def captured():
    graphs, faults = [], []
    for line in stub.stub_take().decode().splitlines():
        kind, _, rest = line.partition(" ")
        if kind == "GRAPH":
            graphs.append([])
        elif kind == "node":
            graphs[-1].append(rest)
        else:
            faults.append(line)
    return graphs, faults


if __name__ == "__main__":
    flags = [word for word in sys.argv if word in FLAGS]
    sys.argv = ["fastmcl", *(word for word in sys.argv[1:] if word not in FLAGS)]
    if "--no-cubins" in flags:
        skip_cubins()
    CachingAutotuner.run, JITFunction.run = counting_bytes(CachingAutotuner.run), counting_bytes(JITFunction.run)
    with suppress(SystemExit):  # Nothing is computed, so a run may end at its first look at the loss.
        runpy.run_module("fastmcl", run_name="__main__")

    graphs, faults = captured()
    for number, nodes in enumerate(graphs):
        print(f"graph {number}: {len(nodes)} launches, {dict(Counter(node.split()[0] for node in nodes))}")
        if "--list" in flags:
            print("".join(f"  {node}\n" for node in nodes))
    megabytes = triton_bytes.total() / 1e6
    print(f"Triton MB {megabytes:.0f}, of which Adam {triton_bytes['adam'] / 1e6:.0f}; faults {dict(Counter(faults))}")
    results = {"graphs": graphs, "faults": faults, "triton_mb": megabytes}
    Path(f"graphs-{os.environ.get('RANK', '0')}.json").write_text(json.dumps(results))
