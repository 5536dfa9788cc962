import shutil
from pathlib import Path

import numpy as np
import pytest

from fastmcl.errors import UserError
from helpers.commands import blobs
from helpers.data_files import classes_of

IMAGES = blobs(24, 16, 3)[0]


def pictures(*names):
    return zip(names, IMAGES, strict=False)


@pytest.mark.parametrize(
    "form", ["{split}/{kind}/1.png", "{kind}/{split}/1.png", "seg_{split}/seg/{kind}/1.png", "{split}2017/{kind}/1.png"]
)
def test_splits_are_not_classes(load, write, form):
    write(pictures(*(form.format(split=split, kind=kind) for split in ("train", "val") for kind in ("cat", "dog"))))
    for split, rows in (("train", [0, 1]), ("validation", [2, 3])):
        samples = load("set", split=split)
        assert np.array_equal(samples.array, IMAGES[rows]) and classes_of(samples).tolist() == ["cat", "dog"]
    assert 'left out the images of validation (2), which data.split = "all" takes too' in load("set").report.lines[1]
    assert sorted(classes_of(load("set", split="all"))) == ["cat", "cat", "dog", "dog"]
    with pytest.raises(UserError, match='has the splits train, validation, and no "test"'):
        load("set", split="test")


def test_classes_that_sound_like_splits_stay_classes(load, write):
    write(pictures("bullet_train/1.png", "test_tube/1.png", "train/1.png"))
    assert load("set").class_names() == ("bullet_train", "test_tube", "train")
    write(pictures("test/1.png"))
    with pytest.raises(UserError, match="more images lie outside them"):
        load("set")


def test_splits_in_the_names_of_files_and_of_arrays(load):
    Path("set").mkdir()
    arrays = {"x_train": IMAGES[:4], "y_train": [0, 1, 2, 3], "x_test": IMAGES[4:6], "y_test": [7, 8]}
    np.savez("keras.npz", **arrays)
    for name, array in arrays.items():
        np.save(f"set/{name}.npy", array)
    for path in ("keras.npz", "set"):
        for split, labels in (("train", [0, 1, 2, 3]), ("test", [7, 8]), ("all", [0, 1, 2, 3, 7, 8])):
            samples = load(path, split=split)
            rows = np.searchsorted([0, 1, 2, 3, 7, 8], classes_of(samples))
            assert sorted(classes_of(samples)) == labels and np.array_equal(samples.array, IMAGES[rows])


def test_the_array_without_a_split_in_its_name_is_the_set(load):
    np.savez("a.npz", test_images=IMAGES[:2], test_labels=[5, 6], images=IMAGES[2:4], labels=[1, 0])
    assert np.array_equal(load("a.npz").array, IMAGES[2:4]) and classes_of(load("a.npz")).tolist() == [1, 0]


def test_a_run_and_a_cache_inside_the_data_are_not_data(fastmcl, tiny, load, write):
    write(pictures("cat/1.png", "dog/1.png"))
    fastmcl("train", *tiny, "--data", "set", "--out", "set/runs/a", "--steps", 1, "--set", "data.cache=set/kept")
    out = fastmcl("train", "--resume", "set/runs/a", "--steps", 2).out
    assert "2 images" in out and "fastmcl's own runs and caches: kept, runs/a" in out
    shutil.make_archive("copy", "gztar", "set", "runs")
    shutil.make_archive("copy", "zip", "set", "runs")
    assert load("set").report.warnings == [] and load("set").class_names() == ("cat", "dog")
    for path, message in (("set/runs/a", "is a run's folder"), ("copy.zip", "no images"), ("copy.tar.gz", "no images")):
        with pytest.raises(UserError, match=message):
            load(path)


def test_a_mostly_unreadable_set_is_refused_unless_the_user_allows_it(load, write):
    write({"good.png": IMAGES[0]} | {f"cut{index:02}.jpg": b"\xff\xd8\xff" for index in range(40)})
    with pytest.raises(UserError, match=r"at least 21 of the 41 images cannot be read. data.max_skipped"):
        load("set")
    notes = load("set", max_skipped=1.0).report.warnings
    assert len(notes) == 11 and notes[0].startswith("skipped cut00.jpg") and "30 more, 40 in all" in notes[-1]
    assert "cut39.jpg" in Path(notes[-1].split("; ")[1].removesuffix(" lists them")).read_text()
    with pytest.raises(UserError, match="at least 40 of the 41"):
        load("set")


def test_training_and_pack_print_the_same_account_also_from_the_cache(fastmcl, tiny, write):
    wide, clear = np.tile(IMAGES[0], (2, 3, 1)), np.dstack([IMAGES[1], IMAGES[1, ..., :1]])
    write({"a/1.jpg": wide, "a/2.png": clear, "b/1.png": IMAGES[2, :8, :8, 0], "a/notes.txt": "", "a/clip.mp4": ""})
    account = [
        f"read    2 .png, 1 .jpg in {Path('set').resolve()}",
        "beside  files that are not samples: 1 .mp4, 1 .txt",
        "changed 2 turned grey, 1 cropped to the central square, 1 shrunk, 1 laid on white, 1 enlarged",
        "classes 2 from the sub-folders: a (2), b (1)",
    ]
    packed = fastmcl("pack", Path("set").resolve(), "--size", 16, "--channels", 1, "--out", "a.npy")
    assert set(account) <= set(packed.out.splitlines())
    for run in ("first", "second"):
        result = fastmcl("train", *tiny, "--data", "set", "--out", run, "--steps", 1)
        assert set(account) <= set(result.out.splitlines())
        assert "a dataset of 3 samples is smaller than train.batch, 8, so every batch repeats some" in result.err


def test_a_copy_beside_the_images_is_named_and_a_larger_set_must_be_chosen(load, write):
    write(pictures("0.png", "1.png", "2.png"))
    np.save("set/packed.npy", IMAGES[:3])
    np.save("set/embeddings.npy", np.zeros((3, 500)))
    assert (
        load("set").names == ["0.png", "1.png", "2.png"]
        and "embeddings.npy, packed.npy" in load("set").report.warnings[0]
    )
    Path("set/embeddings.npy").unlink()
    np.save("set/packed.npy", IMAGES)
    with pytest.raises(UserError, match=r'as "pictures" \(0.png.*and as "arrays" \(packed.npy\).*data.format'):
        load("set")
    assert [len(load("set", format=kind).array) for kind in ("pictures", "arrays")] == [3, 24]


def test_images_of_a_sets_statistics_do_not_stand_in_for_it(load):
    Path("set").mkdir()
    for name, array in (("images", IMAGES), ("mean", IMAGES.mean(0)), ("std", IMAGES.std(0))):
        np.save(f"set/{name}.npy", array)
    with pytest.raises(UserError, match=r'as "arrays" \(images.npy\) and as "npy-pictures"'):
        load("set")


def test_several_arrays_are_joined_only_on_request(load):
    Path("set").mkdir()
    np.save("set/a.npy", IMAGES[:5])
    np.save("set/b.npy", IMAGES[5:] / 255)
    with pytest.raises(UserError, match=r"several datasets \(a.npy, b.npy\)"):
        load("set")
    assert np.array_equal(load("set", format="arrays").array, IMAGES)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [("data.mdb", b"", "LMDB"), ("1.dcm", b"", "DICOM"), ("IM0001", bytes(128) + b"DICM", "DICOM")],
)
def test_lmdb_and_dicom_are_refused_by_name(load, write, name, content, kind):
    write({name: content})
    for path, extra in (("set", {}), (f"set/{name}", {}), ("set", {"preview.png": IMAGES[0]})):
        write(extra)
        with pytest.raises(UserError, match=rf"is {kind}, .*fastmcl.train\(..., data=dataset\)"):
            load(path)


def test_saved_statistics_are_called_that(fastmcl):
    np.savez("real.npz", mu=np.zeros(8), sigma=np.eye(8))
    for command in (["train", "ring", "--data"], ["train", "mnist", "--data"], ["pack", "--size", 8, "--out", "a.npy"]):
        assert "saved FID statistics" in fastmcl(*command, "real.npz", status=2).err


def test_pack_never_replaces_what_it_reads(fastmcl):
    Path("set").mkdir()
    for index in range(2):
        np.save(f"set/{index}.npy", IMAGES[index])
    assert "which is an input" in fastmcl("pack", "set", "--size", 8, "--out", "set/1.npy", status=2).err
    assert np.array_equal(np.load("set/1.npy"), IMAGES[1])
