import numpy as np
import pytest

from fastmcl.config.resolve import load_config
from fastmcl.errors import UserError
from fastmcl.tasks.real_data import fingerprint, load_real_data
from helpers.data_files import classes_of

STACKED = {"data.stack_channels": True, "data.size": 16, "data.channels": 3}


def stacked_config(folder, settings=(), **arrays):
    np.savez(folder / "set.npz", **arrays)
    paths = {"data.path": str(folder / "set.npz"), "data.cache": str(folder / "cache")}
    return load_config("mnist", STACKED | paths | dict(settings))


def numbered(count):
    """Each image's left half holds its own number."""
    images = np.zeros((count, 16, 16, 1), np.uint8)
    images[:, :, :8] = np.arange(count)[:, None, None, None]
    return images


def test_a_samples_class_spells_its_channels_classes(tmp_path):
    config = stacked_config(tmp_path, images=numbered(200), labels=np.arange(200) % 3 + 5)
    samples = load_real_data(config)
    images = samples.array[:, -1, 0].astype(int)
    assert samples.array.shape == (400, 16, 16, 3) and not samples.array[:, :, 8:].any()
    assert np.array_equal(classes_of(samples), images % 3 @ [9, 3, 1])
    assert len(set(classes_of(samples))) == 27
    assert set(np.bincount(images.ravel())) == {6}


def test_the_set_is_the_same_in_another_cache(tmp_path):
    found = set()
    for name in "ab":
        (tmp_path / name).mkdir()
        config = stacked_config(tmp_path / name, images=numbered(30), labels=np.arange(30) % 2)
        found.add(fingerprint(config, load_real_data(config)))
    assert len(found) == 1


def test_it_needs_labels_and_three_channels(tmp_path):
    with pytest.raises(UserError, match=r"data\.stack_channels needs labels"):
        load_real_data(stacked_config(tmp_path, images=numbered(30)))
    with pytest.raises(UserError, match=r"data\.channels = 3"):
        load_real_data(stacked_config(tmp_path, {"data.channels": 1}, images=numbered(30), labels=np.arange(30) % 2))
