import json

import numpy as np
import pytest

from fastmcl.errors import UserError
from helpers.commands import blobs

IMAGES = blobs(4, 16, 3)[0]
LABELS = np.array([2, 0, 1, 2])
FLAT = {f"0/{index}.png": image for index, image in enumerate(IMAGES)}
CONDITIONAL = {"model.conditional": True}


def stylegan(labels):
    return json.dumps({"labels": list(zip(FLAT, labels, strict=False))})


def table(labels, header="file_name,label"):
    return header + "\n" + "".join(f"{name},{label}\n" for name, label in zip(FLAT, labels, strict=True))


@pytest.mark.parametrize(
    "labels",
    [LABELS.astype(np.float32), LABELS[:, None], np.eye(3)[LABELS], np.eye(3, dtype=bool)[LABELS], LABELS.astype("S")],
    ids=["floats", "a column", "one-hot", "one-hot booleans", "bytes"],
)
def test_arrays_of_labels(load, labels):
    np.savez("named.npz", images=IMAGES, labels=labels)
    np.save("images.npy", IMAGES)
    np.save("labels.npy", labels)
    for path in ("named.npz", "images.npy"):
        samples = load(path, CONDITIONAL)
        assert samples.conditions.tolist() == LABELS.tolist() and samples.class_names() == ("0", "1", "2")


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        ({"metadata.csv": table([10, 2, 9, 10])}, ("2", "9", "10")),
        ({"metadata.csv": table(["10.0", "2.0", "9.0", "10.0"])}, ("2", "9", "10")),
        ({"metadata.csv": table(["NA", "007", "7", "NA "], "\ufeffFile Name,Class")}, ("007", "7", "NA")),
        ({"0/metadata.jsonl": "".join(f'{{"file_name": "{i}.png", "label": {x}}}\n' for i, x in enumerate(LABELS))},
         ("0", "1", "2")),
        ({"dataset.json": "\ufeff" + stylegan(LABELS.tolist()).replace("/", "\\\\")}, ("0", "1", "2")),
        ({"dataset.json": stylegan(np.eye(3)[LABELS].tolist())}, ("0", "1", "2")),
        ({f"0/{index}.cls": f"{label}\n" for index, label in enumerate(LABELS)}, ("0", "1", "2")),
        ({f"0/{index}.json": f'{{"label": "{"abc"[label]}"}}' for index, label in enumerate(LABELS)}, ("a", "b", "c")),
    ],
    ids=["numbers", "floats", "names", "jsonl", "dataset.json from Windows", "one-hot", "cls", "json"],
)  # fmt: skip
def test_labels_beside_images(load, write, files, classes):
    write(FLAT | files)
    samples = load("set", CONDITIONAL)
    assert samples.conditions.tolist() == LABELS.tolist() and samples.class_names() == classes


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (LABELS + 0.5, "2.5 is not a whole number"),
        (np.ones((4, 3)), r"shape \[4, 3\] and are not one-hot"),
        (LABELS[:3], "3 labels in labels in a.npz, for 4 samples"),
        (LABELS.astype(object), "Object arrays cannot be loaded"),
        ({"dataset.json": stylegan([0, 1, 0, 1])[:-2] + ",]}"}, "dataset.json: .* line 1 column"),
        ({"dataset.json": "[]"}, "dataset.json is not of the form"),
        ({"dataset.json": '{"labels": [["other.png", 1]]}'}, "dataset.json gives none of the samples a label"),
        ({"metadata.csv": table(LABELS) + "0/1.png,5"}, "line 6 of .* gives 0/1.png a second label"),
        ({"metadata.csv": table(["a,b"] * 4, "file_name,label,class")}, "choose one with data.label_key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_labels_stop_only_a_run_that_needs_them(load, write, fault, cause):
    path = "set" if isinstance(fault, dict) else "a.npz"
    if path == "set":
        write(FLAT | fault)
    else:
        np.savez(path, images=IMAGES, labels=fault)
    samples = load(path)
    assert np.array_equal(samples.array, IMAGES) and samples.labels is None
    assert [note.partition(":")[0] for note in samples.report.warnings] == ["the labels are not used"]
    with pytest.raises(UserError, match=f"train.assign_by_label needs labels, but .*{cause}"):
        load(path, {"train.assign_by_label": True})


def test_a_stray_image_is_left_out_only_of_a_run_that_needs_labels(load, write):
    write(zip(["a/cat/1.png", "a/cover.png", "a/dog/1.png", "a/dog/2.png"], IMAGES, strict=True))
    samples = load("set", CONDITIONAL)
    assert np.array_equal(samples.array, IMAGES[[0, 2, 3]]) and samples.conditions.tolist() == [0, 1, 1]
    assert samples.report.warnings == ["skipped a/cover.png: it has no label"]
    samples = load("set")
    assert np.array_equal(samples.array, IMAGES) and samples.labels is None
    assert samples.report.lines[-1] == "classes 2 from the sub-folders: cat (1), dog (2); 1 without a label"


def test_a_table_that_disagrees_with_the_folders_needs_a_choice(load, write):
    names = ["a/0.png", "a/1.png", "b/0.png", "b/1.png"]
    write(zip(names, IMAGES, strict=True))
    write({"metadata.csv": "file_name,label,size\n" + "".join(f"{name},{name[2]},{len(name)}\n" for name in names)})
    with pytest.raises(UserError, match=r"metadata.csv and the sub-folders .* give different classes"):
        load("set", CONDITIONAL)
    for key, labels in (("folders", [0, 0, 1, 1]), ("label", [0, 1, 0, 1]), ("Size", [0, 0, 0, 0])):
        assert load("set", CONDITIONAL, label_key=key).conditions.tolist() == labels
