"""A seed or a saved latent names one image."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fastmcl import UserError, open_run
from fastmcl.data.normalise import to_stored
from helpers.commands import blobs
from helpers.untrained import CLASSES, untrained


@pytest.mark.parametrize("preset", ["mnist", "mnist-conditional", "photos", "ring"])
def test_a_seed_gives_nvidias_latent_whatever_else_is_asked_for(fastmcl, preset):
    run = open_run(untrained(preset), "cpu")
    fastmcl("sample", run.path, "--seeds", "3-5, 9", "--out", "a.npy", "--device", "cpu")
    images = np.load("a.npy")
    assert len(np.unique(images, axis=0)) == 4
    assert np.array_equal(run.sample(seeds=[9, 70, 4, 4])[[0, 2, 3]], images[[3, 1, 1]])
    assert np.array_equal(run.sample(seeds=np.int64(5))[0], images[2])
    noise = torch.tensor(np.random.RandomState(5).randn(1, run.generator.latent)).float()
    classes = [torch.tensor([5 % len(CLASSES)])] if run.classes else []
    assert np.array_equal(to_stored(run.generator(noise, *classes))[0], images[2])


def test_grids_and_folders_show_the_seeds():
    run = open_run(untrained("mnist-conditional"), "cpu")
    images = run.sample(seeds="7,12")[..., 0]
    run.save_samples("folder", seeds="7,12")
    assert np.array_equal(Image.open("folder/seed0012.png"), images[1])
    run.save_samples("rows", seeds="7", classes=CLASSES[:2])
    assert sorted(path.name for path in Path("rows").iterdir()) == [
        "000000-east-seed0007.png",
        "000001-north_up-seed0007.png",
    ]
    assert np.array_equal(Image.open("rows/000001-north_up-seed0007.png"), images[0])
    run.save_samples("one.png", seeds=7)
    assert np.array_equal(Image.open("one.png"), images[0])

    run.save_samples("grid.png", seeds="7,8", classes=CLASSES[:2])
    grid = np.asarray(Image.open("grid.png"))
    assert grid.shape == (2 * 28 + 1, 2 * 16 + 1) and np.array_equal(grid[29:45, :16], images[0])
    seven, eight, seven_again = grid[16:28, :16], grid[16:28, 17:], grid[45:, :16]
    assert seven.min() < 128 and np.array_equal(seven, seven_again) and not np.array_equal(seven, eight)


@pytest.mark.parametrize(
    ("preset", "options", "file"),
    [
        ("mnist-conditional", {"seeds": "1-4"}, "a.npz"),
        ("mnist-conditional", {"count": 3, "seed": 2, "classes": ["west", "east"]}, "a.npz"),
        ("photos", {"count": 3}, "a.npy"),
    ],
)
def test_saved_latents_draw_the_same_images(fastmcl, preset, options, file):
    run = open_run(untrained(preset), "cpu")
    images = run.sample(save_latents=file, **options)
    for _ in range(2):
        fastmcl("sample", run.path, "--latents", file, "--save-latents", "b.npz", "--out", "x.npy", "--device", "cpu")
        assert np.array_equal(np.load("x.npy"), images)
    assert np.array_equal(run.sample(latents=np.load("b.npz")), images)


@pytest.mark.parametrize("head", [None, 1])
def test_saving_the_latents_of_random_samples_does_not_change_them(head):
    run = open_run(untrained("mnist-conditional", {"model.heads": 2}), "cpu")
    plain, saved = (run.sample(260, seed=4, head=head, save_latents=file).astype(int) for file in (None, "a.npz"))
    assert np.abs(plain - saved).max() <= 1 < np.abs(plain - saved[::-1]).max()


def test_styles_are_drawn_as_they_are():
    run = open_run(untrained("photos"), "cpu")
    styles = run.generator.styles(torch.tensor(np.random.RandomState(3).randn(1, 8)).float())
    np.savez("projected_w.npz", w=styles.numpy())
    assert np.array_equal(run.sample(latents="projected_w.npz"), run.sample(seeds=3))
    with pytest.warns(UserWarning, match="leaves latents in W as they are"):
        assert np.array_equal(run.sample(latents=styles, truncation=0.5), run.sample(seeds=3))
    assert not np.array_equal(run.sample(seeds=3, truncation=0.5), run.sample(seeds=3))


def test_a_translation_takes_seeds_with_its_input():
    run = open_run(untrained("translation"), "cpu")
    np.save("inputs.npy", blobs(2, 32, 3)[0])
    images = run.sample(seeds="1,2", inputs="inputs.npy")
    run.save_samples("a.png", seeds="2", inputs="inputs.npy", save_latents="a.npz")
    grid = np.asarray(Image.open("a.png"))
    assert np.array_equal(grid[45:77], np.insert(np.hstack([np.load("inputs.npy")[1], images[3]]), 32, 128, 1))
    with pytest.raises(UserError, match="these latents need --input"):
        run.sample(latents="a.npz")


def test_mistakes_are_refused_and_change_nothing(fastmcl):
    run, z = untrained("mnist-conditional"), np.zeros((2, 8))
    files = {
        "fine": {"z": z, "classes": ["east", "west"]},
        "bare": {"z": z},
        "wide": {"z": np.zeros((2, 9))},
        "styles": {"w": np.zeros((1, 8, 8))},
        "huge": {"z": z + 1e300},
        "pickled": {"z": np.array([None])},
        "short": {"z": z, "classes": ["east"]},
        "unknown": {"z": z, "classes": ["east", "wset"]},
        "data": {"images": z},
    }
    for name, arrays in files.items():
        np.savez(name, **arrays)
    Path("text.npz").write_text("no archive")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for *options, cause in [
        ("--seeds", "0-4000000000", "from 1 to 100,000 images"),
        ("--seeds", "4294967296", "from 0 to 4294967295"),
        ("--seeds", "9" * 5000, "as in 3-5,9"),
        ("--seeds", "1,,2", "as in 3-5,9"),
        ("--seeds", "", "as in 3-5,9"),
        ("--seeds", "5-3", "must rise"),
        ("--seeds", "1", "--count", 3, "leave out --count"),
        ("--seeds", "1", "--seed", 0, "leave out --count"),
        ("--count", 100_001, "--save-latents", "a.npz", "at most 100,000"),
        ("--save-latents", "a.npy", "cannot keep the latents' classes"),
        ("--save-latents", "out.npy", "are both"),
        ("--save-latents", "a.txt", "must end in .npz or .npy"),
        ("--save-latents", "data.npz", "does not hold latents"),
        ("--latents", "fine.npz", "--save-latents", "fine.npz", "would overwrite"),
        ("--latents", "absent.npz", "cannot read absent.npz"),
        ("--latents", "text.npz", "cannot read text.npz"),
        ("--latents", "pickled.npz", "cannot read pickled.npz"),
        ("--latents", "data.npz", "an array z or an array w"),
        ("--latents", "bare.npz", "need --class"),
        ("--latents", "wide.npz", "are [2, 9], and this run takes [N, 8]"),
        ("--latents", "styles.npz", "need a StyleGAN2 run"),
        ("--latents", "huge.npz", "finite"),
        ("--latents", "short.npz", "its classes are [1]"),
        ("--latents", "unknown.npz", "is 'west'"),
    ]:
        assert cause in fastmcl("sample", run, "--out", "out.npy", *options, status=2).err, options
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
