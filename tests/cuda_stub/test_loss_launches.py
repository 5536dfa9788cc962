"""What the loss of several feature maps launches on the stub card."""

import json
import sys
from pathlib import Path

import pytest
from cuda_stub.stub_card import environment, needs_cuda_build

from helpers.commands import finish, start

pytestmark = [needs_cuda_build, pytest.mark.slow]


@pytest.mark.parametrize("flags", [[], ["--compile"]], ids=["eager", "compiled"])
def test_eight_small_maps_take_six_launches_forward_and_backward(flags):
    script = Path(__file__).with_name("loss_launches.py")
    found = json.loads(finish(start(sys.executable, script, *flags, env=environment())).out)
    for side in ("discriminator", "generator"):
        assert len(found[side]["launches"]) <= 6 and found[side]["faults"] == [], found[side]
    assert found["writes_seen"]  # Activation checkpointing tells by a buffer's version that q has moved.
