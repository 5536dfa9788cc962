"""Classes go by name and by the data's frequencies, and each is scored."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmcl import UserError, load_generator, open_run
from fastmcl.runs.checkpoint import Checkpoint
from helpers.commands import blobs
from helpers.untrained import CLASSES, untrained

pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


def run_with(counts):
    path = Path(untrained("mnist-conditional"))
    replace(Checkpoint.load(path), class_counts=counts).save(path)
    return open_run(path, "cpu")


def classes_drawn(run, count, seed=0):
    run.sample(count, seed=seed, save_latents="z.npz")
    return np.load("z.npz")["classes"].tolist()


def test_samples_follow_the_datas_frequencies():
    run = run_with([701, 200, 99])
    drawn = classes_drawn(run, 100)
    assert [drawn.count(name) for name in CLASSES] == pytest.approx([70, 20, 10], abs=1)
    assert classes_drawn(run, 7) == drawn[:7]
    assert {classes_drawn(run, 1, seed)[0] for seed in range(30)} == set(CLASSES)


def test_even_classes_take_turns_in_the_order_that_the_seed_gives():
    order = np.random.default_rng(5).permutation(3)
    assert classes_drawn(run_with([40, 40, 40]), 6, seed=5) == [CLASSES[number] for number in [*order, *order]]


def test_saved_statistics_meet_samples_in_the_datas_proportions():
    run = run_with([18, 1, 1])
    rows = run.sample(40).reshape(40, -1) / 255
    np.savez("statistics.npz", mu=rows.mean(0), sigma=np.cov(rows.T))
    assert run.evaluate(data="statistics.npz", features="pixels", count=40)["distance"] < 1e-4


def test_a_folder_and_a_loaded_generator_name_the_classes():
    run = run_with([1, 1, 1])
    run.save_samples("out", 2, classes=["west", "east"])
    assert sorted(path.stem for path in Path("out").iterdir()) == [
        f"{number:06d}-{name}" for number, name in enumerate(["west", "west", "east", "east"])
    ]
    assert np.array_equal(Image.open("out/000002-east.png"), run.sample(2, classes=["west", "east"])[2, ..., 0])
    assert load_generator(run.path).classes == CLASSES


def test_a_real_set_may_hold_some_of_the_classes():
    run = run_with([1, 1, 1])
    images = np.concatenate([run.sample(60, classes="west", seed=9), 255 - run.sample(5, classes="north/up")])
    np.savez("real.npz", images=images, labels=["west"] * 60 + ["north/up"] * 5)
    scores = run.evaluate(data="real.npz", features="pixels", count=60)["per_class"]
    assert scores.keys() == {"west", "north/up"}
    assert scores["west"]["knn_precision"] > 0.5 and scores["north/up"]["real_count"] == 5
    assert scores["north/up"]["generated_count"] == 50 and scores["north/up"]["distance"] > scores["west"]["distance"]
    np.savez("other.npz", images=images, labels=["west"] * 60 + ["south"] * 5)
    with pytest.raises(UserError, match="'south'"):
        run.evaluate(data="other.npz", features="pixels", count=60)


def test_a_class_that_is_drawn_as_another_stands_out(fastmcl):
    (real, labels), images = blobs(120, 8), blobs(120, 8, seed=1)[0]
    images[2::4] = images[3::4]
    names = np.array(["a", "b", "[c]", "d"])[labels]
    np.savez("real.npz", images=real, labels=names)
    np.savez("samples.npz", images=images[labels > 0], labels=names[labels > 0])
    out = fastmcl(
        "eval", "--samples", "samples.npz", "--data", "real.npz", "--features", "pixels", "--json", "s.json"
    ).out
    scores = json.loads(Path("s.json").read_bytes())["per_class"]
    assert scores.keys() == {"b", "[c]", "d"} and scores["[c]"]["knn_precision"] == 0 and "[c]" in out
    ours, theirs = (x[1::4].reshape(30, -1) / 255 for x in (images, real))
    cross = np.linalg.svd((ours - ours.mean(0)) @ (theirs - theirs.mean(0)).T / 29, compute_uv=False).sum()
    spread = sum(x.var(0, ddof=1).sum() for x in (ours, theirs))
    expected = np.square(ours.mean(0) - theirs.mean(0)).sum() + spread - 2 * cross
    assert scores["b"]["distance"] == pytest.approx(expected, rel=1e-4)
