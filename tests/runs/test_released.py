"""Checkpoints that released versions wrote. Add to them when the format changes, and never rewrite one.

Each one's `scores` hold quantiles of the values that its generator gave, when it was written, for `probe`'s inputs.
"""

from pathlib import Path

import pytest
import torch

from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from helpers.engines import assert_same_tensors, losses, tiny_engine

RELEASED = Path(__file__).parent / "released"
NAMES = ["ring", "mnist-gman", "cifar10-sngan", "photos", "mnist-conditional", "translation", "text-to-image"]


def probe(trained):
    inputs = (torch.arange(x.numel()).view(x.shape) for x in trained.example_inputs())
    floats = (x.sin() if x.ndim > 1 else x for x in inputs)
    return trained.generator(*floats).quantile(torch.linspace(0, 1, 9)).tolist()


@pytest.mark.parametrize(
    ("version", "name"), [*((1, name) for name in NAMES), (2, "ring"), (2, "mnist-conditional"), (3, "ring")]
)
def test_it_opens_whole_gives_the_same_samples_and_trains_on(version, name):
    checkpoint = Checkpoint.load(RELEASED / f"format-{version}-{name}.safetensors")
    expected = checkpoint.scores["probe"]
    if name == "photos":  # Its generator overshot the promised range, which its samples never showed.
        expected = [min(max(value, -1), 1) for value in expected]
    assert probe(TrainedRun(checkpoint)) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    with tiny_engine(checkpoint.config.flat(), name) as engine:
        engine.restore(checkpoint.tensors, checkpoint.step)
        assert_same_tensors(engine.state.snapshot(), checkpoint.tensors)
        assert losses(engine, 1).isfinite().all()
