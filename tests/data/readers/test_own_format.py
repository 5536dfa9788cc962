"""A format that is added from outside the package."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from fastmcl.data.labels import labels_from_array
from fastmcl.data.readers.reader import FORMATS, Item, Reader, register_format
from fastmcl.errors import UserError
from helpers.commands import blobs, last_checkpoint
from helpers.data_files import classes_of

IMAGES, LABELS = blobs(12, 16, 3, classes=2)
RECORD = np.dtype([("label", np.uint8), ("pixels", np.uint8, (16, 16, 3))])


class Records(Reader):
    def records(self):
        return np.concatenate([np.fromfile(path, RECORD) for path in self.files.paths])

    def __len__(self):
        return len(self.records())

    def items(self):
        for row, pixels in enumerate(self.records()["pixels"]):
            yield Item(f"record {row}", partial(np.asarray, pixels))

    def labels(self):
        return labels_from_array(self.records()["label"], "the records")


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(FORMATS, "_entries", copy.copy(FORMATS.entries()))
    register_format("records", ".rec")(Records)


def write_records(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    np.array(list(zip(LABELS[rows], IMAGES[rows], strict=True)), RECORD).tofile(path)


def test_a_run_trains_and_resumes_on_it(fastmcl, tiny):
    write_records("a.rec", slice(None))
    train = ["train", *tiny, "--data", "a.rec", "--set", "model.conditional=true", "--out", "run", "--steps", 1]
    assert "classes 2 from the records: 0 (6), 1 (6)" in fastmcl(*train).out
    first = last_checkpoint(Path("run"))
    fastmcl("train", "--resume", "run", "--steps", 2)
    assert last_checkpoint(Path("run")) != first


def test_it_gets_splits_shards_and_the_cache_as_a_built_in_one_does(load):
    for name, rows in (("train-0", [0, 1]), ("train-2", [2, 3]), ("test-0", [4])):
        write_records(f"set/{name}.rec", rows)
    dataset = load("set")
    assert np.array_equal(dataset.array, IMAGES[:4]) and np.array_equal(classes_of(dataset), LABELS[:4])
    assert dataset.report.warnings[0].endswith("lacks 1 of 3 shards: train-1.rec")
    write_records("set/train-2.rec", [5])
    assert np.array_equal(load("set").array, IMAGES[[0, 1, 5]])


def test_data_format_chooses_it(load, write):
    write({"a.png": IMAGES[0]})
    write_records("set/a.rec", [1, 2])
    with pytest.raises(UserError, match=r'as "pictures" \(a.png\) and as "records" \(a.rec\)'):
        load("set")
    assert np.array_equal(load("set", format="records").array, IMAGES[1:3])
    with pytest.raises(UserError, match=r"no format has that name: there are arrays, csv, .*records"):
        load("set", format="record")


def test_it_can_read_what_fastmcl_refuses(load):
    write_records("a.mdb", [0])
    register_format("own-lmdb", ".mdb")(Records)
    assert np.array_equal(load("a.mdb").array, IMAGES[:1])


def test_a_reader_that_miscounts_is_stopped(load, monkeypatch):
    write_records("a.rec", [0, 1])
    monkeypatch.setattr(Records, "__len__", lambda self: 3)
    with pytest.raises(UserError, match="gave 2 images, where 3 were counted"):
        load("a.rec")
