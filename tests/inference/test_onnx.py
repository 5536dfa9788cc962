import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fastmcl as package
from fastmcl.inference.generator import TrainedRun
from helpers.untrained import untrained

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "changes", "names"),
    [
        ("mnist-conditional", {}, ["noise", "classes"]),
        pytest.param("photos", {"model.conditional": True, "data.size": [32, 48]}, ["noise", "classes"], marks=SLOW),
        pytest.param("ring", {}, ["noise"], marks=SLOW),
        pytest.param("translation", {}, ["noise", "sources"], marks=SLOW),
        pytest.param("text-to-image", {}, ["noise", "embeddings"], marks=SLOW),
    ],
)
def test_onnxruntime_gives_the_generators_samples_for_any_batch(fastmcl, preset, changes, names):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = untrained(preset, changes)
    trained = TrainedRun.open(run)
    trained.steer(0.6 if preset == "photos" else None, preset == "translation")
    options = {"photos": ["--truncation", 0.6], "translation": ["--reverse"]}.get(preset, [])
    assert fastmcl("export", run, "--out", "out/g.onnx", *options).err == ""
    (content,) = (path.read_bytes() for path in Path("out").iterdir())
    assert not any(str(Path(module.__file__).parent).encode() in content for module in (package, torch))
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map.get("classes", "[]")) == list(trained.shapes.classes)
    assert [(given.name, given.shape[0]) for given in session.get_inputs()] == [(name, "batch") for name in names]
    for count in (1, 5):
        inputs = [
            torch.randn(count, *x.shape[1:]) if x.is_floating_point() else torch.arange(count) % 3
            for x in trained.example_inputs()
        ]
        (samples,) = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
        np.testing.assert_allclose(samples, trained.generator(*inputs), atol=1e-4)


def test_a_missing_extra_and_another_suffix_are_explained(fastmcl, monkeypatch):
    run = untrained("ring")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "extra [onnx]" in fastmcl("export", run, "--out", "g.onnx", status=2).err
    assert "must end in .pt2 or .onnx" in fastmcl("export", run, "--out", "g.pt", status=2).err
