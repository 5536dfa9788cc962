"""Each kind of experiment runs for two steps, with its scores, its judge and its pictures."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import fastmcl as package
from fastmcl.bench.reproduce import judges
from fastmcl.config.resolve import load_config
from fastmcl.data.dataset import Dataset
from fastmcl.tasks.conditions import as_condition
from helpers.commands import SMALL_MODELS, TINY, blobs, settings

BRIEF = {"train.steps": 2, "train.sample_every": 1, "eval.count": 20, "eval.features": "pixels", "data.channels": 1}


@pytest.fixture
def reproduce(fastmcl):
    def run(source, name, overrides, *arguments):
        options = [*settings(BRIEF | overrides), "--seeds", 1, "--device", "cpu", "--json", "results.json"]
        fastmcl("reproduce", source, name, *options, *arguments)
        rows = json.loads(Path("results.json").read_bytes())["rows"]
        for row in rows:
            for file in row["pictures"].values():
                with Image.open(f"runs/reproduce/{Path(source).stem}-{name}-reduced/{file}") as picture:
                    assert np.asarray(picture).std() > 0
        return rows

    return run


def scores(row):
    return row["runs"][0]["scores"]


def test_the_ring_with_its_heads_and_shares(reproduce):
    rows = reproduce("mcl-gan", "figure-4", {"model.width": 4}, "--variant", "no L1")
    assert [(list(row["pictures"]), scores(row)["modes"]) for row in rows] == [(["heads", "shares"], 8)] * 2


def test_the_lcnn_papers_curves_and_sheets(reproduce, data_for):
    options = [TINY | {"data.size": 8, "eval.every": 1}, "--variant", "C = 0.01", *data_for("mnist")]
    rows = [reproduce("lcnn-gan", f"figure-{number}", *options)[0] for number in (1, 3, 6)]
    assert [list(row["pictures"]) for row in rows] == [["losses"], ["progress"], ["components"]]
    assert scores(rows[0])["generator_loss"] == pytest.approx(np.log(2), abs=0.3)
    assert [each["step"] for each in rows[2]["runs"][0]["history"]] == [1, 2]
    assert len(list(Path("runs/reproduce/runs").iterdir())) == 1


@pytest.mark.slow
def test_stylegan2_at_its_best_checkpoint_against_both_splits(reproduce, data_for):
    _, images = data_for("photos")
    shutil.copytree(images, "faces/train")
    Path("faces/validation").mkdir()
    for index, image in enumerate(255 - blobs(20)[0]):
        Image.fromarray(image[..., 0]).save(f"faces/validation/{index}.png")
    options = [SMALL_MODELS["stylegan2"], "--variant", "MCL-GAN", "--data", "faces", "--on", "celeba30k"]
    train, validation = reproduce("mcl-gan", "table-3", *options, "--on", "celeba30k-validation")
    assert train["runs"][0]["run"] == validation["runs"][0]["run"]
    assert scores(train)["distance"] != scores(validation)["distance"]
    assert list(reproduce("mcl-gan", "figure-7", *options)[0]["pictures"]) == ["truncated"]


@pytest.mark.slow
def test_translation_in_both_directions_and_text(reproduce, data_for, hashed_words):
    options = ["--variant", "+MCL", *data_for("translation"), "--on", "cat-to-dog", "--on", "dog-to-cat"]
    there, back = reproduce("mcl-gan", "table-6", SMALL_MODELS["drit"], *options)
    assert there["runs"][0]["run"] == back["runs"][0]["run"]
    real = package.open_run(Path("runs/reproduce/runs", back["runs"][0]["run"]), "cpu")
    with pytest.warns(UserWarning, match="too few"):
        assert scores(back)["distance"] == real.evaluate(reverse=True)["distance"] != scores(there)["distance"]
    (row,) = reproduce("mcl-gan", "figure-14", SMALL_MODELS["stackgan"], *data_for("text-to-image"))
    assert list(row["pictures"]) == ["samples"]


def drawing(condition, draw):
    """A run whose samples are `draw(conditions)`."""

    def generate(count, seed, pick):
        yield draw(np.arange(count) if pick is None else pick(np.arange(count)))

    config = load_config("translation", {"eval.features": "pixels"})
    return SimpleNamespace(
        condition=as_condition(condition), config=config, device="cpu", generate=generate, steer=lambda reverse: None
    )


def test_the_digits_judge_tells_a_collapsed_class_and_a_wrong_one_from_a_sound_one():
    (images, labels), fresh = blobs(160), blobs(160, seed=1)[0]
    real = Dataset({"images": images}, conditions=labels).with_classes(labels)
    sound, collapsed, wrong = (
        judges.digits(drawing("class", draw), real)
        for draw in (lambda c: fresh[np.arange(len(c)) // 4 * 4 + c], lambda c: fresh[c], lambda c: fresh[c + 1])
    )
    assert (sound["digit"], collapsed["digit"], wrong["digit"]) == (1, 1, 0)
    assert sound["pixel_variety"] == pytest.approx(1, abs=0.05) and sound["variety"] == pytest.approx(1, abs=0.3)
    assert max(collapsed["variety"], collapsed["pixel_variety"]) < 1e-3


def test_the_domains_judge_tells_a_translator_from_a_copier():
    sources, rng = blobs(48)[0], np.random.default_rng(0)
    real = Dataset({"images": 255 - blobs(48, seed=1)[0]}, conditions=sources)
    inverting = judges.domains(drawing("image", lambda images: 255 - images), real)
    copying = judges.domains(drawing("image", lambda images: images), real)
    ignoring = judges.domains(drawing("image", lambda images: rng.choice(real.array, len(images))), real)
    assert inverting["in_target"] == inverting["in_source"] == 1 and copying["in_target"] == copying["in_source"] == 0
    assert inverting["layout"] == pytest.approx(1) and inverting["variety"] < 1e-3
    assert ignoring["variety"] == pytest.approx(1, abs=0.15) and ignoring["layout"] < 0.5


def test_the_nearest_judge_counts_the_images_that_are_drawn(reproduce):
    images = blobs(30)[0]
    seven = drawing(None, lambda numbers: images[numbers % 7])
    assert judges.nearest(seven, Dataset({"images": images})) == {"covered": 7}
    np.save("few.npy", images)
    Path("mine.toml").write_text('[few]\njudge = "nearest"\nreduced = {}\nvariants.one.preset = "paper-mnist"\n')
    assert 1 <= scores(reproduce("mine.toml", "few", TINY, "--data", "few.npy")[0])["covered"] <= 30
