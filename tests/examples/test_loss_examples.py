"""The examples of cluster heads and of several feature maps."""

import math
import runpy
import sys
from pathlib import Path

import numpy as np
import torch

from fastmcl.loss.head_list import MCLHeadList

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(path, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
    return runpy.run_path(str(path))


def test_each_cluster_head_gets_its_own_images(monkeypatch):
    colours = (np.arange(16)[:, None] >> np.arange(3) & 1) * 255  # The eight corners of the colour cube, twice.
    np.save("images.npy", np.tile(colours[:, None, None], (1, 32, 32, 1)).astype(np.uint8))
    names = run_script(EXAMPLES / "cluster_heads.py", monkeypatch, "images.npy", 20)
    first, second = names["clusters"].chunk(2)
    assert torch.equal(first, second) and len(first.unique()) == 8
    experts = names["head"].assign(names["body"](names["images"] / 127.5 - 1))[:, 0]
    assert torch.equal(experts, names["clusters"])
    assert names["generator"][0].weight.grad[64:].abs().sum() > 0


def test_five_lines_at_most_convert_a_multi_scale_loop(tmp_path, monkeypatch):
    lines = (EXAMPLES / "multi_scale.py").read_text().splitlines()
    added = [line for line in lines if line.endswith("# +")]
    assert len(added) <= 5
    (tmp_path / "plain.py").write_text("\n".join(line.replace("# - ", "") for line in lines if line not in added))

    plain, converted = (
        run_script(path, monkeypatch, 2) for path in (tmp_path / "plain.py", EXAMPLES / "multi_scale.py")
    )
    assert not isinstance(plain["last"], MCLHeadList) and len(converted["last"]) == 8
    assert all(len(head.log_share.unique()) > 1 and head.gain.grad.abs().sum() > 0 for head in converted["last"])
    for names in (plain, converted):
        assert math.isfinite(names["d_loss"].item() + names["g_loss"].item())
        assert all(parameter.grad.isfinite().all() for parameter in names["generator"].parameters())
