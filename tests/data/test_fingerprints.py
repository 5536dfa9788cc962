import numpy as np
import pytest

from fastmcl.config.resolve import build_config
from fastmcl.data import cache
from fastmcl.data.old_runs import is_same_data
from fastmcl.tasks.real_data import fingerprint, load_real_data

COUNT = 2100
UNSAMPLED = 1
"""A row that is not among the 1,024 that format 1 hashed."""
RUNS = {
    "plain": {},
    "conditional": {"model.conditional": True},
    "by label": {"train.assign_by_label": True},
    "translation": {"model.kind": "drit", "data.target": "target.npy"},
    "points": {"model.kind": "mlp", "data.path": "points.npy"},
}


@pytest.fixture
def arrays():
    images = (np.arange(COUNT * 32 * 32) % 251).astype(np.uint8).reshape(COUNT, 32, 32, 1)
    points = np.arange(2 * COUNT, dtype=np.float32).reshape(COUNT, 2)
    arrays = {"images": images, "labels": np.arange(COUNT) % 3, "target": 255 - images, "points": points}
    for name, array in arrays.items():
        np.save(name, array)
    return arrays


def loaded(settings):
    config = build_config({"data.path": "images.npy", "data.channels": 1, "train.latent_batch": 64} | settings)
    samples = load_real_data(config)
    return fingerprint(config, samples), samples


@pytest.mark.parametrize(
    ("run", "changed", "matters"),
    [("plain", "images", True), ("plain", "labels", False), ("conditional", "labels", True),
     ("by label", "labels", True), ("translation", "target", True), ("points", "points", True)],
)  # fmt: skip
def test_one_value_of_whatever_the_run_uses_makes_other_data(arrays, run, changed, matters):
    saved, _ = loaded(RUNS[run])
    arrays[changed][UNSAMPLED : UNSAMPLED + 1].flat[0] += 1
    np.save(changed, arrays[changed])
    assert is_same_data(saved, *loaded(RUNS[run])) != matters


def test_one_caption_makes_other_data(write, hashed_words):
    write({"a.png": np.zeros((32, 32), np.uint8), "a.txt": "one"})
    saved, _ = loaded({"model.kind": "stackgan", "data.path": "set"})
    write({"a.txt": "another"})
    assert not is_same_data(saved, *loaded({"model.kind": "stackgan", "data.path": "set"}))


def test_a_set_is_the_same_in_any_form_and_is_hashed_once(arrays, monkeypatch):
    monkeypatch.setattr(cache, "REHASHED_BYTES", 0)
    np.savez("set.npz", images=arrays["images"])
    saved, _ = loaded({})
    assert loaded({"data.path": "set.npz"})[0] == saved
    monkeypatch.setattr(cache, "slices", None)
    assert loaded({})[0] == loaded({"data.path": "set.npz"})[0] == saved


@pytest.mark.parametrize(
    ("run", "saved"),
    [
        ("plain", "2100 samples, c232b16a47babca9"),
        ("conditional", "2100 samples, fe7aaea0965fc088"),
        ("by label", "2100 samples, c232b16a47babca9"),
        ("translation", "2100 samples, 763eb799e0ca4452"),
        ("points", "2100 samples, 3c58618cf42b8974"),
    ],
)
def test_a_format_1_checkpoint_knows_its_data(arrays, run, saved):
    """The fingerprints are those that version 0.1.0 computed."""
    assert is_same_data(saved, *loaded(RUNS[run]))
    np.save("images", arrays["images"][::-1])
    np.save("points", arrays["points"][::-1])
    assert not is_same_data(saved, *loaded(RUNS[run]))
