"""A GPU in a container with no C compiler, with which Triton builds its launchers."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from cuda_stub.stub_card import environment, needs_cuda_build

from helpers.commands import TINY, finish, settings, start

pytestmark = needs_cuda_build
DROP_IN = """
import torch, fastmcl
# Autograd's GPU thread can abort a process that exits right after a backward pass.
torch.autograd.set_multithreading_enabled(False)
x = torch.randn(4, 8, device="cuda")
head = fastmcl.MCLHead(8, 3).cuda()
torch.compile(lambda: head.discriminator_loss(x, x).loss, backend="aot_eager", fullgraph=True)().backward()
head.generator_loss(x).loss.backward()
print("auto ran")
fastmcl.MCLHead(8, 3, backend="triton").cuda().generator_loss(x)
"""


def with_programs(*names):
    Path("bin").mkdir()
    for name in names:
        Path("bin", name).symlink_to(shutil.which(name))
    kept = {name: value for name, value in environment().items() if name not in ("CC", "CXX")}
    return kept | {"PATH": str(Path("bin").absolute())}


def test_auto_trains_and_says_what_to_install_and_asking_is_an_error(data_for):
    train = ["train", "celeba", *data_for("celeba"), *settings(TINY), "--steps", 2]
    asking = ["loss.backend=triton", "engine.compile=true", "engine.triton_adam=true", "engine.triton_norm=true"]
    words = [word for setting in asking for word in ("+", *train, "--set", setting)]
    result = finish(start(sys.executable, Path(__file__).with_name("compute.py"), *train, *words, env=with_programs()))
    found = json.loads(Path("computed-0.json").read_bytes())
    assert found["statuses"] == [0, 2, 2, 2, 2] and found["faults"] == []
    assert found["done"].keys() == {"aten", "replays"}
    assert "PyTorch reference loss, bf16, torch.compile off, CUDA graph on" in result.out
    told = " ".join(result.err.split())
    assert told.count("apt install build-essential") == 5 and "torch.compile are off" in told
    assert "Traceback" not in told
    assert all(f"{setting.partition('=')[0]}: Triton needs a C compiler" in told for setting in asking)


def test_a_c_compiler_is_enough_without_one_for_c_plus_plus(data_for):
    train = ["train", "celeba", *data_for("celeba"), *settings(TINY), "--steps", 1]
    programs = with_programs("gcc", "as", "ld") | {"TRITON_CACHE_DIR": str(Path("triton").absolute())}
    result = finish(start(sys.executable, Path(__file__).with_name("count_graphs.py"), *train, env=programs))
    found = json.loads(Path("graphs-0.json").read_bytes())
    assert "torch.compile on" in result.out and len(found["graphs"]) == 1 and found["faults"] == [], result


@pytest.mark.parametrize(("programs", "advice"), [((), "needs a C compiler"), (("false",), "a working C compiler")])
def test_the_op_warns_once_and_asking_is_an_error(programs, advice):
    compiler = {"CC": programs[0]} if programs else {}
    result = finish(start(sys.executable, "-c", DROP_IN, env=with_programs(*programs) | compiler), status=1)
    assert "auto ran" in result.out and result.err.count("UserWarning: fastmcl's loss runs as its slower") == 1
    assert advice in result.err.splitlines()[-1]
