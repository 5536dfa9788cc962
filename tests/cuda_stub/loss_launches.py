"""loss_launches.py [--compile]: print, as JSON, what each side's loss on eight small maps launches on the stub card."""

import json
import sys

import torch
from count_graphs import captured

from fastmcl import MCLHead
from fastmcl.loss.head_list import MCLHeadList

SHAPES = [(64, 4, 4), (64, 3, 3), (32, 8, 8), (16, 50), (16, 25), (128, 7, 2), (256,), (256, 1, 1)]


def launches(loss, leaves):
    seed = torch.empty((), device="cuda")
    loss = torch.compile(loss, fullgraph=True) if "--compile" in sys.argv else loss
    torch.autograd.grad(loss(), leaves, seed)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.autograd.grad(loss(), leaves, seed)
    graphs, faults = captured()
    return {"launches": graphs[-1], "faults": faults}


if __name__ == "__main__":
    # Autograd's GPU thread can abort a process that exits right after a backward pass.
    torch.autograd.set_multithreading_enabled(False)
    heads = MCLHeadList(MCLHead(shape[0], 16, patches=True) for shape in SHAPES).cuda()
    real, fake = (
        [torch.empty(16, *shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in SHAPES]
        for _ in range(2)
    )
    labels, scale = torch.empty(16, device="cuda", dtype=torch.int64), torch.empty((), device="cuda")
    options, parameters = {"labels": labels, "balance_scale": scale}, list(heads.parameters())
    for_fakes = {"fake_labels": labels, "lcnn_scale": scale}
    before = [head.log_share._version for head in heads]
    found = {
        "discriminator": launches(
            lambda: heads.discriminator_loss(real, fake, **for_fakes, **options).loss, real + fake + parameters
        ),
        "generator": launches(lambda: heads.generator_loss(fake, **options).loss, fake + parameters),
        "writes_seen": all(head.log_share._version > version for head, version in zip(heads, before, strict=True)),
    }
    print(json.dumps(found))
