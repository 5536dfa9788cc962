"""What each kind of device is given. No Apple GPU is needed, and none has been tried."""

import pytest
import torch

from fastmcl.config.resolve import load_config
from fastmcl.device import choose_device, device_name, float64_device, has_triton, seeded
from fastmcl.errors import UserError
from fastmcl.training.assemble import engine_config_for

CPU = torch.device("cpu")


@pytest.fixture
def mps(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    return choose_device("mps")


def test_mps_gets_no_triton_and_no_float64_and_is_said_to_be_untried(mps):
    assert mps.type == "mps" and not has_triton(mps)
    assert float64_device(mps) == CPU
    assert "untried" in device_name(mps)


@pytest.mark.parametrize("preset", ["celeba", "photos"])
def test_mps_takes_the_plain_path(mps, preset):
    chosen = vars(engine_config_for(load_config(preset), mps))
    assert chosen["precision"] == "fp32"
    assert {name for name, value in chosen.items() if value is True} <= {"fused_adam", "weight_copies"}


def test_mps_is_refused_to_several_ranks(mps):
    with pytest.raises(UserError, match="one process"):
        choose_device("mps", local_rank=0)


def test_mps_is_refused_where_there_is_none(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 0)
    with pytest.raises(UserError, match="mps:0 does not exist"):
        choose_device("mps")


def test_a_seeded_block_repeats_and_leaves_the_callers_random_numbers():
    before, drawn = torch.get_rng_state(), []
    for seed in (1, 1, 2):
        with seeded(CPU, seed):
            drawn.append(torch.rand(3).tolist())
    assert drawn[0] == drawn[1] != drawn[2]
    assert torch.equal(torch.get_rng_state(), before)
