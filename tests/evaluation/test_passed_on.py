"""What people pass on names the classes, and no place on their machine."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fastmcl
from fastmcl.evaluation.features import load_features
from helpers.commands import TINY, blobs
from helpers.untrained import CLASSES, untrained

pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


def assert_no_paths(content):
    for place in (Path.cwd(), Path(fastmcl.__file__).parent, Path(torch.__file__).parent, Path(sys.prefix)):
        assert str(place).encode() not in content
    assert b"alice" not in content


def test_an_exported_program():
    fastmcl.open_run(untrained("mnist-conditional"), "cpu").export("g.pt2")
    with zipfile.ZipFile("g.pt2") as archive:
        assert_no_paths(b"".join(name.encode() + archive.read(name) for name in archive.namelist()))
    extra = {"classes": ""}
    assert torch.export.load("g.pt2", extra_files=extra).module()(torch.randn(3, 8), torch.arange(3)).shape[0] == 3
    assert json.loads(extra["classes"]) == list(CLASSES)


def test_scores_and_a_report_on_runs_that_differ_in_every_way():
    home = Path("alice").absolute()
    home.mkdir()
    images, labels = blobs(24, 16)
    np.savez(home / "blobs.npz", images=images, labels=labels)
    np.savez(home / "saved.npz", mu=np.zeros(256), sigma=np.eye(256))
    settings = TINY | {"train.steps": 1, "data.cache": str(home / "cache"), "eval.features": "pixels", "eval.count": 20}
    first = fastmcl.train(
        "mnist-conditional", data=home / "blobs.npz", out=home / "run", settings=settings, display=False
    )
    scores = [first.evaluate(), first.evaluate(data=home / "saved.npz")]
    second = fastmcl.train("ring", out="run", settings={"train.steps": 1}, display=False)
    # A model that is not registered here, with an option of its own; and a score that an earlier version kept.
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('"mlp"', f'"mine"\noptions.vocabulary = "{home}/words.txt"'))
    kept = next(path for path in (home / "run/evaluations").glob("*.json") if "per_class" in path.read_text())
    assert_no_paths(json.dumps(scores).encode() + b"".join(map(Path.read_bytes, kept.parent.glob("*.json"))))
    kept.write_text(json.dumps(json.loads(kept.read_text()) | {"data": str(home / "blobs.npz")}))

    page = first.report("page.html", beside=[second]).read_bytes()
    assert_no_paths(page)
    assert all(part in page for part in (b"run (1)", b"run (2)", b"model.options.vocabulary", b"Each class of"))


def test_local_features_are_known_by_their_weights(monkeypatch):
    network = torch.nn.Linear(1, 1)
    monkeypatch.setattr("fastmcl.evaluation.features._open", lambda *_: (network, lambda x: (x[:, 0, 0], None), False))
    names = set()
    for folder in ("alice", "bob"):
        Path(folder).mkdir()
        names.add(load_features(str(Path(folder).absolute()), torch.device("cpu")).name)
    (name,) = names
    assert name.startswith("local weights")
