import gzip
import json
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from fastmcl.config.data import DataSettings
from fastmcl.data import builtin, pack
from fastmcl.data.load import load_dataset
from fastmcl.errors import UserError
from helpers.commands import blobs, last_checkpoint

IMAGES, LABELS = blobs(12, 32, 3)
GREY = IMAGES[..., :1]


def load(path, channels=3, size=32):
    return load_dataset(DataSettings(size=size, channels=channels, cache="cache"), path)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_mnist(folder, pack=gzip.compress, suffix=".gz"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, array in (
        ("train-images-idx3", GREY[..., 0]),
        ("train-labels-idx1", LABELS),
        ("t10k-images-idx3", GREY[:2, ..., 0]),
    ):
        Path(folder, f"{name}-ubyte{suffix}").write_bytes(pack(idx(array)))


def write_images(names, folder="set"):
    for name, image in zip(names, IMAGES, strict=False):
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, name), "PNG")


@pytest.mark.parametrize(("pack", "suffix"), [(gzip.compress, ".gz"), (bytes, "")])
def test_idx_files(pack, suffix):
    write_mnist("mnist/raw", pack, suffix)
    for path in ("mnist", f"mnist/raw/train-images-idx3-ubyte{suffix}"):
        samples = load(path, 1)
        assert np.array_equal(samples.array, GREY) and np.array_equal(samples.labels, LABELS)


def test_cifar_batches_and_svhn():
    Path("cifar").mkdir()
    records = np.column_stack([LABELS, IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)]).astype(np.uint8)
    for name, part in (("data_batch_1", records[:5]), ("data_batch_2", records[5:]), ("test_batch", records[:1])):
        part.tofile(f"cifar/{name}.bin")
    savemat("train_32x32.mat", {"X": np.moveaxis(IMAGES, 0, 3), "y": np.where(LABELS == 0, 10, LABELS)[:, None]})
    for samples in (load("cifar"), load("train_32x32.mat")):
        assert np.array_equal(samples.array, IMAGES) and np.array_equal(samples.labels, LABELS)


@pytest.mark.parametrize(
    "array",
    [IMAGES, IMAGES.transpose(0, 3, 1, 2), np.asfortranarray(IMAGES), IMAGES.astype(">i8"), IMAGES.astype(np.float32),
     IMAGES / 255, IMAGES / 127.5 - 1, GREY[..., 0]],
    ids=["NHWC", "NCHW", "Fortran", "int64", "whole floats", "0 to 1", "-1 to 1", "NHW"],
)  # fmt: skip
def test_arrays_in_any_layout(array):
    np.save("a.npy", array)
    np.savez_compressed("a.npz", array)
    for path in ("a.npy", "a.npz"):
        assert np.array_equal(load(path).array, IMAGES if array.ndim == 4 else GREY.repeat(3, 3))


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (IMAGES[0], "ambiguous: one HWC image, or NHW"),
        (IMAGES[:, :3], "both NHWC and NCHW fit"),
        (IMAGES[..., :2], "neither axis 1 nor axis 3"),
        (IMAGES[:0], "is empty"),
        (IMAGES / 50 - 2, "black and white are ambiguous"),
        (IMAGES // 128, "black and white are ambiguous"),
        (IMAGES * np.nan, "not finite"),
        (np.zeros((9, 2)), 'need model.kind = "mlp"'),
        (np.array([{}, {}]), "cannot read a.npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_array_is_refused_with_the_cause(array, message):
    np.save("a.npy", array)
    with pytest.raises(UserError, match=message):
        load("a.npy")


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.zip", "a.mat", "a.bin", "images-idx3-ubyte.gz"])
@pytest.mark.parametrize("content", [b"", b"not what its name says" * 20], ids=["empty", "noise"])
def test_a_broken_file_is_named(name, content):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        load(name)


def test_a_scraped_folder_and_its_zip(fastmcl):
    write_images(["cats/A.PNG", "cats/deep/größe 猫.png", "dogs/no-extension", "dogs/really-a-png.JPG"])
    write_images([".hidden.png", "__MACOSX/cats/._A.PNG", ".git/a.png"])
    Path("set/notes.txt").write_text("words")
    Path("set/Thumbs.db").write_bytes(b"\0" * 64)
    Image.fromarray(IMAGES[0]).save("whole.jpg")
    Path("set/cats/[red]cut\x1b[2J.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-200])
    shutil.make_archive("set", "zip", "set")
    for path in ("set", "set.zip"):
        err = fastmcl("pack", path, "--size", 32, "--out", "packed.npy").err
        assert err.count("skipped") == 1 and "cats/[red]cut\\x1b[2J.jpg: image file is truncated" in err
        assert np.array_equal(np.load("packed.npy"), IMAGES[:4]) and np.array_equal(load(path).array, IMAGES[:4])
        assert load(path).labels.tolist() == [0, 0, 1, 1]


def test_a_stylegan_zip_brings_its_labels():
    names = [f"00000/img{index:08d}.png" for index in range(12)]
    write_images(names)
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in names:
            archive.write(Path("set", name), name)
        archive.writestr("dataset.json", json.dumps({"labels": list(zip(names, LABELS.tolist(), strict=True))}))
    assert np.array_equal(load("set.zip").labels, LABELS)


def test_a_set_with_nothing_readable_is_an_error():
    Path("set").mkdir()
    with pytest.raises(UserError, match="holds no images"):
        load("set")
    Path("set/a.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"none of the images could be read:\n  a\.png"):
        load("set")


def test_decoding_happens_once_until_a_file_or_a_setting_changes(monkeypatch):
    write_images(["a.png", "b.png"])
    calls, decode_image = [], pack.decode_image
    monkeypatch.setattr(pack, "decode_image", lambda *arguments: calls.append(1) or decode_image(*arguments))
    for size, expected_calls in ((32, 2), (32, 2), (16, 4), (32, 4)):
        assert load("set", size=size).array.shape[1] == size and len(calls) == expected_calls
    Image.fromarray(IMAGES[5]).save("set/a.png")
    assert np.array_equal(load("set").array, IMAGES[[5, 1]])


def test_a_set_smaller_than_a_batch_trains_with_its_cache_where_the_user_says(fastmcl, tiny):
    write_images(["only.png"])
    fastmcl("train", *tiny, "--data", "set", "--out", "run", "--steps", 2, "--set", "data.cache=mine")
    assert last_checkpoint(Path("run")).exists() and len(list(Path("mine").glob("decoded/*.npy"))) == 1


def test_points_from_a_file(fastmcl):
    np.save("points.npy", np.random.default_rng(0).normal(size=(50, 3)))
    fastmcl("train", "ring", "--data", "points.npy", "--out", "run", "--steps", 2, "--device", "cpu")
    fastmcl("sample", "run", "--count", 7, "--out", "made.npy")
    assert np.load("made.npy").shape == (7, 3) and np.load("made.npy").dtype == np.float32


def test_a_preset_downloads_once_and_says_what_to_do_when_it_cannot(fastmcl, tiny, monkeypatch):
    train = ["train", "mnist", *tiny[3:], "--steps", 1]
    with monkeypatch.context() as absent:
        absent.setitem(sys.modules, "torchvision", None)
        assert "pip install torchvision" in fastmcl(*train, status=2).err

    datasets = pytest.importorskip("torchvision.datasets")

    def offline(*arguments, **options):
        raise RuntimeError("Error downloading:\nno route")

    monkeypatch.setattr(datasets, "MNIST", offline)
    err = fastmcl(*train, status=2).err
    assert "no route" in err and builtin.BY_HAND["mnist"] in err and "--data" in err and not Path("runs").exists()
    monkeypatch.setattr(datasets, "MNIST", lambda root, download: write_mnist(f"{root}/MNIST/raw"))
    assert "12 images" in fastmcl(*train).out
    monkeypatch.setattr(datasets, "MNIST", offline)
    assert "12 images" in fastmcl(*train).out
