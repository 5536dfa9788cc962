"""Tables that hold images' pixels, or their attributes."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from fastmcl.errors import UserError
from helpers.commands import blobs
from helpers.data_files import classes_of

GREY, LABELS = blobs(6, 16, 1, classes=3)
PIXELS = [f"pixel{index}" for index in range(256)]
SMILES = [1, -1, -1, 1]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (["label", *PIXELS], "lp"),
        ([*PIXELS, "class"], "pl"),
        (["digit", *PIXELS], "lp"),
        (["id", *PIXELS, "label"], "ipl"),
        (range(257), "lp"),
        ([], "lp"),
        ([], "pl"),
        ([], "tp"),
        ([], "p"),
    ],
    ids=["Kaggle", "OpenML", "another name", "ids", "pandas", "bare", "label last", "text label", "no label"],
)
def test_rows_of_pixels_are_images(load, header, columns):
    parts = {"p": GREY.reshape(6, -1), "l": LABELS + 100, "i": np.arange(6), "t": np.array(list("abc"))[LABELS]}
    rows = np.column_stack([parts[column] for column in columns])
    np.savetxt("a.csv", rows, "%s", ",", header=",".join(map(str, header)), comments="")
    samples = load("a.csv", channels=1)
    assert np.array_equal(samples.array, GREY) and not samples.report.warnings
    assert samples.labels is None if columns == "p" else np.array_equal(samples.labels, LABELS)


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["pixel by pixel", "plane by plane"])
def test_rows_of_colours_are_read_in_either_order_and_resized(load, axes):
    images = (GREY * [1, 0.5, 0.1]).astype(np.uint8)
    np.savetxt("a.csv", np.c_[LABELS, images.transpose(axes).reshape(6, -1) / 255], delimiter=",")
    np.save("a.npy", images)
    samples = load("a.csv", size=20)
    assert np.array_equal(samples.array, load("a.npy", size=20).array) and np.array_equal(samples.labels, LABELS)


def test_rows_that_are_no_images_are_explained(load):
    np.savetxt("a.csv", GREY.reshape(3, -1), "%d", ",")
    with pytest.raises(UserError, match=r'"mlp": its 512 values a row'):
        load("a.csv")
    assert np.array_equal(load("a.csv", size=[32, 16], channels=1).array, GREY.reshape(3, 32, 16, 1))


ORIGINAL = "4\r\nBald Smiling \r\n" + "".join(f"00{row}.jpg -1 {SMILES[row]:2}\r\n" for row in (3, 0, 1, 2))
KAGGLE = "image_id,Bald,Smiling\n" + "".join(f"00{row}.jpg,-1,{SMILES[row]}\n" for row in range(4))


@pytest.mark.parametrize(
    ("table", "text"),
    [("list_attr_celeba.txt", ORIGINAL), ("Anno/list_attr_celeba.txt", ORIGINAL), ("list_attr_celeba.csv", KAGGLE)],
    ids=["torchvision", "original", "Kaggle"],
)
def test_a_celeba_attribute_is_the_class(load, write, table, text):
    write({f"Img/faces/00{row}.png": GREY[row, ..., 0] for row in range(4)})
    write({table: text, "list_eval_partition.csv": "image_id,partition\n000.jpg,0\n"})
    for path in ("set", "set/Img/faces", *(shutil.make_archive("a", kind, "set") for kind in ("zip", "tar"))):
        assert classes_of(load(path, label_key="smiling")).tolist() == SMILES
    with pytest.raises(UserError, match=r"list_attr_celeba.* has .*Bald, Smiling"):
        load("set", {"model.conditional": True}, label_key="Smile")


def test_a_short_row_of_attributes_is_named(load, write):
    write({"000.png": GREY[0, ..., 0], "list_attr_celeba.txt": "1\nBald Smiling\n000.jpg 1\n"})
    with pytest.raises(UserError, match="line 3 has 2 fields"):
        load("set", {"model.conditional": True}, label_key="Bald")
    Path("set/train.csv").write_text("id,breed\n000,pug\n")
    assert load("set", label_key="breed").class_names() == ("pug",)


def test_pixel_columns_count_by_their_numbers(load):
    order = np.argsort(PIXELS)
    np.savetxt("a.csv", GREY.reshape(6, -1)[:, order], "%d", ",", header=",".join(sorted(PIXELS)))
    assert np.array_equal(load("a.csv", channels=1).array, GREY)


@pytest.mark.parametrize(
    ("cells", "classes", "note"),
    [
        (["caf\u00e9", "cafe\u0301", "NA"], ["café", "café", "NA"], None),
        (["−1", "1.0E+01", "nan"], [-1, 10], "skipped row 2: it has no label"),
        (["007", "7", "1.5"], ["007", "7", "1.5"], None),
        (["cat", "Cat.", "dog"], ["cat", "Cat.", "dog"], "these are taken as different classes: Cat. and cat"),
    ],
)
def test_a_class_is_the_same_however_it_is_spelt(load, write, cells, classes, note):
    write({"a.csv": "x,label\n" + "".join(f"{row},{cell}\n" for row, cell in enumerate(cells))})
    samples = load("set", {"model.kind": "mlp", "train.assign_by_label": True})
    assert classes_of(samples).tolist() == classes and samples.report.warnings == [note] * bool(note)
