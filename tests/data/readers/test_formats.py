import io
import json
import sys
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmcl.config.data import DataSettings
from fastmcl.data import sentences
from fastmcl.data.readers.detect import open_reader
from fastmcl.errors import UserError
from helpers.commands import blobs
from helpers.data_files import classes_of, png, write_parquet, write_tar

IMAGES, LABELS = blobs(6, 32, 3, classes=2)
TEXTS = [f"größe {index}" for index in range(6)]
TEXT_RUN = {"model.kind": "stackgan"}


def write_hdf5(path, **arrays):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.update(arrays)


def hugging_face():
    for name, rows in (
        ("train-00000-of-00002-ab1", [0, 1]),
        ("train-00001-of-00002-cd2", [2, 3, 4, 5]),
        ("test-0", [0]),
    ):
        images = [{"bytes": png(image), "path": None} for image in IMAGES[rows]]
        write_parquet(
            f"set/data/{name}.parquet", ["0", "1"], image=images, label=LABELS[rows], text=np.take(TEXTS, rows)
        )
    Image.new("RGB", (8, 8)).save("set/preview.png")
    return "set"


def plain_parquet():
    write_parquet("a.parquet", hash=[b"ab"] * 6, jpg=list(map(png, IMAGES)), cls=LABELS, caption=[[x] for x in TEXTS])
    return "a.parquet"


def webdataset(suffix=".tar", mode="w"):
    for shard in range(2):
        members = {}
        for key, row in enumerate(range(3 * shard, 3 * shard + 3)):  # The shards repeat their keys.
            members[f"./{key}.input.png"] = png(IMAGES[row])
            members |= {f"./{key}.cls": b"%d" % LABELS[row], f"./{key}.txt": TEXTS[row].encode(), f"./._{key}.png": b""}
        write_tar(f"set/shard-{shard}{suffix}", members, mode)
    return "set"


def compressed_webdataset():
    return webdataset(".tar.gz", "w:gz")


def plain_tar():
    members = {f"top/{LABELS[row]}/{row}.png": png(IMAGES[row]) for row in range(6)}
    table = "file_name,text\n" + "".join(f"{name[4:]},{text}\n" for name, text in zip(members, TEXTS, strict=True))
    write_tar("a.tgz", members | {"top/metadata.csv": table.encode()}, "w:gz")
    return "a.tgz"


def hdf5():
    arrays = {"train/images": IMAGES.transpose(0, 3, 1, 2), "train/labels": LABELS, "train/captions": TEXTS}
    write_hdf5("a.h5", **arrays, **{"test/images": IMAGES[:2], "test/labels": [5, 5]})
    return "a.h5"


def encoded_hdf5():
    h5py = pytest.importorskip("h5py")
    files = np.array([np.frombuffer(png(image), np.uint8) for image in IMAGES], h5py.vlen_dtype(np.uint8))
    write_hdf5("a.hdf5", images=files, y=np.eye(2)[LABELS], text=TEXTS)
    return "a.hdf5"


def npy_images():
    Path("set").mkdir()
    for row, image in enumerate(IMAGES):
        np.save(f"set/{row}.npy", [image, image.transpose(2, 0, 1) / 255, image[None]][row % 3])
        Path(f"set/{row}.json").write_text(json.dumps({"label": int(LABELS[row]), "caption": TEXTS[row]}))
    return "set"


FORMS = [hugging_face, plain_parquet, webdataset, compressed_webdataset, plain_tar, hdf5, encoded_hdf5, npy_images]


@pytest.mark.parametrize("form", FORMS)
def test_images_labels_and_captions(load, hashed_words, form):
    path = form()
    samples = load(path, TEXT_RUN, size=32)
    assert np.array_equal(samples.array, IMAGES) and samples.labels.tolist() == LABELS.tolist()
    assert np.array_equal(samples.conditions, sentences.embed(TEXTS, ""))
    assert open_reader(Path(path), DataSettings()).sample_shape() == (32, 32, 3)


def test_heic_is_read_upright(load):
    quarters = np.array([[[250, 10, 10], [10, 250, 10]], [[10, 10, 250], [240, 240, 10]]])
    assert np.abs(load(Path(__file__).with_name("quarters-rotated.heic")).array[0, 4::8, 4::8] - quarters).max() < 8


@pytest.mark.parametrize("images", ["images", "CUB_200_2011/images"])
def test_cubs_captions_are_in_a_folder_of_their_own(load, write, hashed_words, images):
    for row, name in enumerate(["001.Wren/a", "002.Gull/a"]):
        write({f"{images}/{name}.png": IMAGES[row], f"text/{name}.txt": f"{TEXTS[row]}\n{name}\n"})
    samples = load("set", TEXT_RUN, size=32)
    assert np.array_equal(samples.conditions, sentences.embed([TEXTS[0], "001.Wren/a", TEXTS[1], "002.Gull/a"], ""))


def test_parquet_names_its_classes_and_its_gaps(load):
    images = [{"bytes": png(image), "path": "a.png"} for image in IMAGES[:4]] + [{"bytes": None, "path": None}]
    write_parquet("a.parquet", ["dog", "cat"], image=images, label=[0, -1, 1, 1, 0])
    samples = load("a.parquet", {"model.conditional": True}, size=32)
    assert np.array_equal(samples.array, IMAGES[[0, 2, 3]]) and classes_of(samples).tolist() == ["dog", "cat", "cat"]
    assert samples.report.warnings == [
        "skipped row 1: it has no label",
        "skipped a.parquet row 4: the row does not hold the image's bytes",
    ]


def test_two_images_a_sample_need_a_choice(load):
    photos, masks = list(map(png, IMAGES[:3])), list(map(png, IMAGES[3:]))
    write_tar("a.tar", {f"{i}.png": photos[i] for i in range(3)} | {f"{i}.mask.png": masks[i] for i in range(3)})
    write_parquet("a.parquet", photo=photos, mask=masks)
    write_hdf5("a.h5", photo=IMAGES[:3], mask=IMAGES[3:])
    for path, key in (("a.tar", "mask.png"), ("a.parquet", "mask"), ("a.h5", "mask")):
        with pytest.raises(UserError, match=r"choose one with data\.key"):
            load(path)
        assert np.array_equal(load(path, size=32, key=key).array, IMAGES[3:])
        with pytest.raises(UserError, match=r"data\.key is 'typo', but .* has only .*mask"):
            load(path, key="typo")


@pytest.mark.parametrize(("form", "module"), [(hugging_face, "pyarrow.parquet"), (hdf5, "h5py")])
def test_a_missing_extra_is_named_with_its_command(load, monkeypatch, form, module):
    path = form()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=f"`pip install {module.partition('.')[0]}`"):
        load(path)


@pytest.mark.parametrize("form", [hugging_face, webdataset, compressed_webdataset, hdf5])
@pytest.mark.parametrize("length", [0, 700, -2])
def test_a_download_that_was_cut_short_is_refused(load, form, length):
    path = Path(form())
    last = max((file for file in path.rglob("*-*") if file.is_file()), default=path)
    content = last.read_bytes()
    if last.suffix == ".tar" and length < 0:
        with tarfile.open(last) as archive:
            length = archive.getmembers()[4].offset  # Between two samples, where tarfile sees nothing wrong.
    last.write_bytes(content[:length])
    with pytest.raises(UserError, match=last.name):
        load(path)


def test_a_cached_tar_is_not_opened_again(load, monkeypatch):
    first = load(compressed_webdataset())
    monkeypatch.setattr(tarfile, "open", None)
    again = load("set")
    assert np.array_equal(again.array, first.array) and again.labels.tolist() == LABELS.tolist()


@pytest.mark.parametrize("name", ["a.tar.gz", "a.parquet", "a.h5"])
def test_a_set_is_never_held_in_memory(load, monkeypatch, name):
    monkeypatch.setattr("fastmcl.data.pack.usable_cores", lambda: 1)
    images = np.zeros((400, 256, 256, 3), np.uint8) + np.uint8(9)
    Image.fromarray(images[0]).save(file := io.BytesIO(), "BMP")
    if name == "a.h5":
        write_hdf5(name, images=images)
    elif name == "a.parquet":
        write_parquet(name, image=[{"bytes": file.getvalue()}] * len(images))
    else:
        write_tar(name, {f"{index}.bmp": file.getvalue() for index in range(len(images))}, "w:gz")
    tracemalloc.start()
    try:
        assert len(load(name).array) == len(images)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 2
    finally:
        tracemalloc.stop()
