import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from fastmcl import MCLLoss
from helpers.commands import TORCHRUN, blobs, finish, start

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_script(path, monkeypatch, steps=3):
    np.save("images.npy", blobs(16, 32, 3)[0])
    monkeypatch.setattr(sys, "argv", [str(path), "images.npy", str(steps)])
    return runpy.run_path(str(path))


@pytest.mark.parametrize("name", ["drop_in.py", "patch_discriminator.py"])
def test_five_lines_convert_a_plain_loop(name, tmp_path, monkeypatch):
    lines = (EXAMPLES / name).read_text().splitlines()
    added, removed = [line for line in lines if line.endswith("# +")], [line for line in lines if "# - " in line]
    assert len(removed) <= len(added) <= 5
    (tmp_path / "plain.py").write_text("\n".join(line.replace("# - ", "") for line in lines if line not in added))

    plain, converted = run_script(tmp_path / "plain.py", monkeypatch), run_script(EXAMPLES / name, monkeypatch)
    assert not any(isinstance(value, MCLLoss) for value in plain.values())
    (loss,) = (value for value in converted.values() if isinstance(value, MCLLoss))
    assert loss.log_share.std() > 0 and loss.log_share.exp().sum().item() == pytest.approx(1)
    for names in (plain, converted):
        assert math.isfinite(names["d_loss"].item() + names["g_loss"].item())
        assert names["generator"][0].weight.grad.abs().sum() > 0


def test_two_ranks_of_a_users_own_loop_stay_equal():
    out = finish(start(*TORCHRUN, "--nproc-per-node=2", EXAMPLES / "own_ddp_loop.py", 30)).out
    reports = dict(re.findall(r"rank (\d): (.*)", out))
    assert reports["0"] == reports["1"] and "nan" not in reports["0"]
