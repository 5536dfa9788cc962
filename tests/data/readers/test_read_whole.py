"""Every page, member and shard is read, or the user is told; and the cache follows the files."""

import errno
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from fastmcl.config.data import DataSettings
from fastmcl.data.load import load_dataset
from fastmcl.data.readers.detect import are_shards, note_missing_shards
from fastmcl.data.report import LoadReport
from fastmcl.errors import UserError
from helpers.data_files import classes_of, png, write_parquet, write_tar

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 16, 16, 3), np.uint8)


def save_frames(path, images, **options):
    first, *rest = map(Image.fromarray, images)
    first.save(path, save_all=True, append_images=rest, **options)


STACKS = {
    "Pillow": save_frames,
    "LZW": lambda path, images: save_frames(path, images, compression="tiff_lzw"),
    "BigTIFF": lambda path, images: tifffile.imwrite(path, images, bigtiff=True, compression="zlib"),
    "ImageJ": lambda path, images: tifffile.imwrite(path, images, imagej=True, byteorder=">"),
    "16 bits": lambda path, images: tifffile.imwrite(path, images.astype(np.uint16) * 257),
    "floats": lambda path, images: tifffile.imwrite(path, images / 255, photometric="rgb"),
}


@pytest.mark.parametrize("form", STACKS)
def test_every_page_of_a_tiff_is_an_image_of_its_files_class(load, write, form):
    write({"a/0.png": IMAGES[0], "b/notes.md": ""})
    STACKS[form]("set/b/stack.tif", IMAGES[1:])
    for path in ("set", shutil.make_archive("a", "zip", "set"), shutil.make_archive("a", "gztar", "set")):
        samples = load(path)
        assert np.array_equal(samples.array, IMAGES) and not samples.report.warnings
        assert classes_of(samples).tolist() == list("abbbbb") and samples.names[2] == "b/stack-page2.tif"
    assert np.array_equal(load("set", legacy=True).array, IMAGES[:2])


def test_a_thumbnail_is_no_page_and_lost_pages_are_named(load):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(IMAGES[0, ::2, ::2], subfiletype=1)
        file.write(IMAGES[0])
    assert np.array_equal(load("a.tif").array, IMAGES[:1]) and not load("a.tif").report.warnings
    save_frames("b.tif", IMAGES)
    with tifffile.TiffFile("b.tif") as file:
        cut = file.pages[4].offset
    os.truncate("b.tif", cut)
    samples = load("b.tif")
    assert np.array_equal(samples.array, IMAGES[:4])
    assert samples.report.warnings == ["skipped b.tif page 5: this page and any after it cannot be reached"]


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_gives_its_first_frame_and_a_warning(load, name):
    save_frames(name, IMAGES)
    assert load(name).report.warnings == [f"left out all but the first frame of 1 file: {name}"]


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
@pytest.mark.parametrize("second_starts_at", [0, 2], ids=["the same names", "other names"])
def test_joined_tars_give_every_member(load, compression, second_starts_at):
    for name, rows, start in (("a", range(2), 0), ("b", range(2, 6), second_starts_at)):
        members = {f"{number}.png": png(IMAGES[row]) for number, row in enumerate(rows, start)}
        members |= {f"{number}.cls": b"%d" % row for number, row in enumerate(rows, start)}
        write_tar(name, members, f"w:{compression}")
    path = Path(f"all.tar.{compression}".rstrip("."))
    path.write_bytes(Path("a").read_bytes() + Path("b").read_bytes())
    samples = load(path)
    assert np.array_equal(samples.array, IMAGES) and classes_of(samples).tolist() == [*range(6)]
    assert np.array_equal(load(path, legacy=True).array, IMAGES[:2])
    path.write_bytes(Path("a").read_bytes() + Path("b").read_bytes()[:300])
    with pytest.raises(UserError, match="not a whole tar"):
        load(path)


def test_joined_zips_and_arrays_are_noticed(load, write):
    write({"a.png": IMAGES[0]})
    Path("all.zip").write_bytes(2 * Path(shutil.make_archive("a", "zip", "set")).read_bytes())
    assert "of joined zips only the last" in load("all.zip").report.warnings[0]
    np.save(file := io.BytesIO(), IMAGES)
    Path("all.npy").write_bytes(2 * file.getvalue())
    assert "left out what follows the first array" in load("all.npy").report.warnings[0]


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("d/train-00000-of-00003.parquet", "d/train-00001-of-00003.parquet, d/train-00002-of-00003.parquet"),
        ("t-0-of-2-0a1b2c3d4e5f6a7b.parquet", "t-1-of-2-*.parquet"),
        ("a_1_of_3.h5 a_3_of_3.h5", "a_2_of_3.h5"),
        ("000000.tar 000001.tar 000005.tar", "000002.tar, 000003.tar, 000004.tar"),
        ("x9.tar.bz2 x11.tar.bz2", "x10.tar.bz2"),
        ("v2/part2.hdf5 v2/part3.hdf5", "v2/part1.hdf5"),
        ("part-00000-0a1b2c3d-aa.parquet part-00002-7a1b2c3d-bb.parquet", "part-00001-*.parquet"),
        ("1.npz 2.npz 3.npz", ""),
        ("faces64.tar faces128.tar", ""),
        ("train.h5 test.h5", ""),
        ("cifar10.npz", ""),
    ],
)
def test_a_missing_shard_is_named(names, missing):
    note_missing_shards(names.split(), "set", report := LoadReport())
    assert [line.partition(": ")[2] for line in report.warnings] == [missing] * bool(missing)


def test_only_counted_files_are_shards():
    assert are_shards(["x_0.npy", "x_1.npy"]) and are_shards(["train-0.h5", "train-1.h5", "test-0.h5"])
    assert not any(map(are_shards, (["x_32.npy", "x_64.npy"], ["x_0.npy", "masks_0.npy"], ["x_0.npy", "x.npy"])))


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_shards_are_joined_by_their_classes_names(load, suffix):
    def shard(number, images, names):
        if suffix == "npz":
            np.savez(f"set/{number}.npz", images=images, labels=[0, 1, 1], **({"classes": names} if names else {}))
        else:
            write_parquet(f"set/{number}.parquet", names, image=[png(image) for image in images], label=[0, 1, 1])

    Path("set").mkdir()
    shard(0, IMAGES[:3], ["cat", "dog"])
    shard(2, IMAGES[3:], ["dog", "ant"])
    samples = load("set")
    assert np.array_equal(samples.array, IMAGES) and samples.report.warnings[0].endswith(f"1 of 3 shards: 1.{suffix}")
    assert classes_of(samples).tolist() == ["cat", "dog", "dog", "dog", "ant", "ant"]
    assert load("set", legacy=True).labels.tolist() == [0, 1, 1, 0, 1, 1]
    shard(2, IMAGES[3:], None)
    with pytest.raises(UserError, match=f"only numbers in .*2.{suffix}"):
        load("set", {"model.conditional": True})


def test_a_link_never_renames_a_class_and_a_broken_one_is_named(load, write):
    write({"cats/0.png": IMAGES[0], "dogs/0.png": IMAGES[1], "../store/owls/0.png": IMAGES[2]})
    for name, target in {"aa": "dogs", "ab": "../store/owls", "owls": "../store/owls", "up": ".", "z": "gone"}.items():
        Path("set", name).symlink_to(target)
    samples = load("set")
    assert classes_of(samples).tolist() == ["cats", "dogs", "owls"]
    assert samples.report.warnings == ["skipped z: No such file or directory"]
    assert load("set", legacy=True).class_names() == ("aa", "ab", "cats")


def test_the_cache_follows_a_link_to_a_file_of_the_same_size_and_age(load, write, monkeypatch):
    monkeypatch.setattr("fastmcl.data.readers.containers.change_mark", lambda status: 0)
    write({"../0.bmp": IMAGES[0], "../1.bmp": IMAGES[1]})
    for row in range(2):
        Path("set/a.bmp").unlink(missing_ok=True)
        Path("set/a.bmp").symlink_to(f"../{row}.bmp")
        assert np.array_equal(load("set").array[0], IMAGES[row])


def test_the_cache_follows_the_files_that_parquet_rows_name(load, write):
    write_parquet("set/data/a.parquet", image=[{"bytes": png(IMAGES[0]), "path": None}, {"path": "b.png"}])
    assert "b.png" in load("set/data/a.parquet").report.warnings[0]
    for row in (1, 2):
        write({"b.png": IMAGES[row]})
        assert np.array_equal(load("set/data/a.parquet").array, IMAGES[[0, row]])


@pytest.mark.parametrize("kind", ["link", "linked group", "virtual"])
def test_the_cache_follows_the_files_behind_an_hdf5_file(load, kind):
    h5py = pytest.importorskip("h5py")
    Path("set").mkdir()
    with h5py.File("set/a.h5", "w") as file:
        if kind == "virtual":
            layout = h5py.VirtualLayout(IMAGES.shape, np.uint8)
            layout[:] = h5py.VirtualSource("part.h5", "group/images", IMAGES.shape)
            file.create_virtual_dataset("images", layout)
        else:
            file["images"] = h5py.ExternalLink("part.h5", "group/images" if kind == "link" else "group")
    with pytest.raises(UserError, match=r"part\.h5, which is missing"):
        load("set/a.h5")
    for images in (IMAGES, IMAGES[::-1]):
        with h5py.File("set/new.h5", "w") as file:
            file["group/images"] = images
        Path("set/new.h5").replace("set/part.h5")
        assert np.array_equal(load("set/a.h5").array, images)


def test_a_file_that_a_table_lists_is_missed(load, write):
    write({"a.png": IMAGES[0], "metadata.csv": "# file_name,label\na.png,1\nb.png,2\n"})
    assert load("set").report.warnings[0].endswith("lacks 1 file of metadata.csv: b.png")


@pytest.mark.parametrize("name", ["1.png", "1.tif"])
@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_read_error_is_not_remembered(load, write, monkeypatch, name, number):
    write({"0.png": IMAGES[0]})
    count = 3 if name == "1.tif" else 2
    save_frames(f"set/{name}", IMAGES[1:count])
    usual = Path.open

    def failing(path, *arguments, **options):
        if path.name == name:
            raise OSError(number, os.strerror(number))
        return usual(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", failing)
        if number == errno.EIO:
            with pytest.raises(UserError, match=f"cannot read {name}: .* Try again"):
                load("set")
        else:
            assert load("set").report.warnings == [f"skipped {name}: Permission denied"]
    samples = load("set")
    assert np.array_equal(samples.array, IMAGES[:count]) and not samples.report.warnings


def test_copies_go_only_to_the_chosen_cache(fastmcl, load):
    write_tar("a.tar", {"0.png": png(IMAGES[0]), "0.txt": b"a caption"})
    save_frames("a.tif", IMAGES)
    np.savetxt("a.csv", IMAGES.reshape(6, -1), "%d", ",")
    for path in ("a.tar", "a.tif", "a.csv"):
        load(path, cache="own")
        load_dataset(DataSettings(cache="own").for_other_files(), path)
        fastmcl("pack", path, "--size", 8, "--out", "out.npy", "--set", "data.cache=own")
    assert bytes(Path.cwd()) not in Path("out.npy").read_bytes()
    assert any(Path("own").iterdir()) and not any(Path(os.environ["FASTMCL_CACHE"]).iterdir())


def test_an_imagej_stack_with_one_directory_is_not_taken_for_one_image(load):
    tifffile.imwrite("a.tif", IMAGES, imagej=True, truncate=True)
    assert "page 2: this page and any after it cannot be reached" in load("a.tif").report.warnings[0]


def test_numbered_zips_are_one_dataset(load, write):
    for number, rows in ((1, (0, 1)), (3, (2, 3))):
        write({"cat/0.png": IMAGES[rows[0]], "dog/0.png": IMAGES[rows[1]]}, "part")
        shutil.make_archive(f"set/part-00{number}", "zip", "part")
    samples = load("set")
    assert np.array_equal(samples.array, IMAGES[:4]) and classes_of(samples).tolist() == ["cat", "dog"] * 2
    assert samples.report.warnings[0].endswith("lacks 1 of 3 shards: part-002.zip")
