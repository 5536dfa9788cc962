"""`paired` and `upscale` as a user meets them."""

import io
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate

from fastmcl import UserError, train
from fastmcl.config.resolve import load_config
from fastmcl.inference import tiles
from fastmcl.tasks.damage import Damage
from fastmcl.tasks.real_data import load_real_data
from helpers.backbones import tiny_backbone
from helpers.commands import last_checkpoint

pytestmark = pytest.mark.xdist_group("paired")
SMALL = {"data.size": 32, "model.width": 4, "model.depth": 2, "train.batch": 4, "engine.precision": "fp32"}


def photo(number, size=(32, 32)):
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (4, 4, 3), np.uint8)).resize(size)


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def pairs_in(folder, count=10):
    for number in range(count):
        save(photo(number).convert("L"), f"{folder}/grey/Photo{number}.bmp")
        save(photo(number), f"{folder}/colour/photo{number}.PNG")
    return {"data": f"{folder}/grey", "target": f"{folder}/colour"}


def trained(preset, steps=2, changes=(), **options):
    given = SMALL | {"critic.backbone": f"{tiny_backbone()}@32", "train.steps": steps, "engine.device": "cpu"}
    return train(preset, settings=given | dict(changes), display=False, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("paired")
    data, cache = pairs_in(folder), {"data.cache": folder / "cache", "optimizer.lr": 0.01}
    return {
        "paired": trained(
            "paired", 2, cache | {"paired.input_channels": 1, "paired.held_out": 0.2}, out=folder / "a", **data
        ),
        "upscale": trained("upscale", 2, cache | {"upscale.held_out": 0.2}, out=folder / "b", data=data["target"]),
        "translation": train(
            "translation", out=folder / "c", settings=SMALL | cache | {"train.steps": 1}, display=False, **data
        ),
    }


def loaded(preset="paired", **settings):
    changes = {key.replace("_", ".", 1): value for key, value in settings.items()}
    return load_real_data(load_config(preset, {"data.size": 32, f"{preset}.held_out": 0.0} | changes))


def test_files_are_matched_by_name_and_the_rest_are_named():
    pairs_in(".")
    save(photo(20), "grey/alone.png")
    save(photo(3, (64, 32)), "colour/photo3.PNG")
    Path("grey/Photo0.bmp").write_bytes(b"broken")
    pairs = loaded(data_path="grey", data_target="colour", paired_input_channels=1)
    assert sorted(pairs.names) == [f"photo{number}" for number in (1, 2, 4, 5, 6, 7, 8, 9)]
    for source, target in zip(pairs.conditions[:], pairs.array[:], strict=True):
        assert (source[..., 0] == np.asarray(Image.fromarray(target).convert("L"))).all()
    said = "\n".join(pairs.report.warnings)
    assert "alone.png: it has no partner" in said and "photo0.PNG: it has no partner" in said
    assert "photo3: the input and its target have unequal proportions" in said


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_halves_of_a_file_are_a_pair(side):
    halves = [np.asarray(photo(number)) for number in range(2)]
    save(Image.fromarray(np.hstack(halves)), "both/0.png")
    pairs = loaded(data_path="both", paired_input_side=side)
    assert (np.stack([pairs.conditions[0], pairs.array[0]]) == halves[:: 1 if side == "left" else -1]).all()
    assert "give --target" not in str(pairs.report.warnings)
    assert "give --target" in loaded(data_path=pairs_in(".")["target"]).report.warnings[0]


def test_two_columns_are_a_pair():
    images = np.stack([photo(number) for number in range(4)])
    np.savez("table.npz", before=images, after=255 - images)
    pairs = loaded(data_path="table.npz", data_key="before", data_target_key="after")
    assert (pairs.conditions[:] == images).all() and (pairs.array[:] == 255 - images).all()


def test_tiles_keep_the_photos_resolution_and_a_photo_is_held_out_whole():
    for number in range(4):
        save(photo(number, (64, 64)), f"photos/{number}.png")
    pairs = loaded("upscale", data_path="photos", upscale_held_out=0.25)
    assert (len(pairs), len(pairs.held_out)) == (12, 4) and not set(pairs.names) & set(pairs.held_out.names)
    assert (pairs.array[1] == np.asarray(Image.open(f"photos/{pairs.names[1]}"))[:32, 32:]).all()


@pytest.mark.parametrize(("budget", "count"), [(2**27, 36), (2**10, 16)])
def test_a_few_large_photos_are_covered_whole(budget, count, monkeypatch):
    monkeypatch.setattr("fastmcl.data.pairs.TILED_PIXELS", budget)
    save(photo(0, (192, 192)), "photos/0.png")
    assert len(loaded("upscale", data_path="photos")) == count


def test_both_sides_get_the_same_crop_and_flip():
    import fastmcl

    @fastmcl.register_term("alike")
    def alike(batch):
        assert torch.equal(batch.real, batch.condition) and batch.real.shape[2:] == (24, 24)
        seen.append(batch.real)
        return batch.fake.mean()

    seen, data = [], pairs_in(".", 1)["target"]
    trained("paired", 3, {"generator.terms.alike": 1.0}, data=data, target=data)
    assert len(torch.cat(seen).unique(dim=0)) > 8


def test_the_jpeg_damage_is_jpeg_s():
    image, content = photo(0).effect_spread(3), io.BytesIO()
    image.save(content, "JPEG", quality=30, subsampling=0)
    levels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] - 128.0
    ours = Damage((32, 32), 2, 0, 0, 30).compressed(levels, torch.full((1, 1, 1, 1), 30.0))[0].permute(1, 2, 0) + 128
    theirs = np.asarray(Image.open(content), np.float32)
    # JPEG rounds its colours to whole levels first, which tips a few blocks the other way.
    assert np.median(np.abs(ours.clamp(0, 255).numpy() - theirs)) < 1 < 5 < np.median(np.abs(image - theirs))


def test_upscaling_starts_at_the_bicubic_enlargement():
    run = trained("upscale", 1, {"optimizer.lr": 1e-12}, data=pairs_in(".")["target"])
    small = torch.rand(1, 3, 5, 7) * 2 - 1
    expected = interpolate(small, (20, 28), mode="bicubic").clamp(-1, 1)
    torch.testing.assert_close(run.generator(torch.randn(1, 8), small), expected)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("paired", {"train.accumulate": 2}),
        ("paired", {"paired.adversarial": 0.0, "generator.terms.feature_matching": 0.0}),
        ("upscale", {"upscale.blur": 2.0, "upscale.noise": 5.0, "upscale.jpeg": 40, "upscale.factor": 2}),
    ],
    ids=str,
)
def test_a_resume_is_exact(preset, changes):
    data, changes = pairs_in("."), changes | {"schedule.steps": 2}
    data = data if preset == "paired" else {"data": data["target"]}
    trained(preset, 2, changes, out="whole", **data)
    trained(preset, 1, changes, out="halves", **data)
    train(resume="halves", settings={"train.steps": 2}, display=False)
    assert last_checkpoint(Path("whole")).read_bytes() == last_checkpoint(Path("halves")).read_bytes()


@pytest.mark.parametrize(("preset", "factor"), [("paired", 1), ("upscale", 4), ("translation", 1)])
def test_a_folder_in_gives_a_folder_out_at_the_inputs_own_sizes(runs, preset, factor):
    sizes = {"wide.jpg": (45, 19), "sub/tall.png": (21, 50)}
    for name, size in sizes.items():
        save(photo(0, size), f"in/{name}")
    runs[preset].save_samples("out", 1, inputs="in")
    found = {str(path.relative_to("out")): Image.open(path).size for path in Path("out").rglob("*.png")}
    assert found == {name[:-4] + ".png": (factor * size[0], factor * size[1]) for name, size in sizes.items()}
    runs[preset].save_samples("one.png", 1, inputs="in/wide.jpg")
    assert Image.open("one.png").size == found["wide.png"]
    with pytest.raises(UserError, match="differ in size"):
        runs[preset].sample(inputs="in")


@pytest.mark.parametrize(("black", "white", "kind"), [(-1, 1, np.float32), (0, 4095, np.uint16)])
def test_inputs_of_another_range_give_the_same_as_bytes(runs, black, white, kind):
    levels = np.stack([photo(0, (21, 13)), np.zeros((13, 21, 3)), np.full((13, 21, 3), 255)])
    np.save("bytes.npy", levels.astype(np.uint8))
    np.save("other.npy", (black + (white - black) * levels / 255).astype(kind))
    expected = runs["upscale"].sample(inputs="bytes.npy")
    with warnings.catch_warnings(action="ignore"):
        for _ in ("decoded", "cached"):
            assert np.array_equal(runs["upscale"].sample(inputs="other.npy"), expected)


@pytest.mark.parametrize(("preset", "larger"), [("paired", 1024), ("upscale", 1024), ("translation", 320)])
def test_tiles_leave_no_seam(runs, preset, larger, monkeypatch):
    """In tiles, DRIT's normalisation goes by a sample of the image. So its tiles are compared with others."""
    monkeypatch.setattr(tiles, "TILE", larger)
    save(photo(0, (430, 333)), "large.png")
    whole = runs[preset].sample(1, inputs="large.png").astype(int)
    monkeypatch.setattr(tiles, "TILE", 224)
    assert np.abs(runs[preset].sample(1, inputs="large.png") - whole).max() <= 1


@pytest.mark.parametrize("preset", ["paired", "upscale", "translation"])
def test_exports_take_any_size(runs, preset):
    run = runs[preset]
    run.export("generator.pt2")
    run.export("generator.onnx")
    exported, session = torch.export.load("generator.pt2").module(), onnxruntime.InferenceSession("generator.onnx")
    assert session.get_inputs()[1].shape[2:] == ["sources_2", "sources_3"]
    for size in ((32, 32), (37, 54), (9, 5)):
        noise, images = torch.randn(3, 8), torch.rand(3, 1 if preset == "paired" else 3, *size)
        expected = run.generator(noise, images)
        torch.testing.assert_close(exported(noise, images), expected)
        (found,) = session.run(None, {"noise": noise.numpy(), "sources": images.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("preset", ["paired", "upscale"])
def test_scores_are_of_pairs_that_training_never_saw(runs, preset):
    run = runs[preset]
    with pytest.warns(UserWarning, match="2 pairs are too few"):
        scores = run.evaluate(features="pixels")
    held_out = load_real_data(run.config).held_out
    errors = []
    for source, target in zip(held_out.conditions[:], held_out.array[:], strict=True):
        given = interpolate(torch.tensor(source).permute(2, 0, 1)[None].float(), (32, 32), mode="bicubic")
        errors.append((given[0].permute(1, 2, 0).round().clamp(0, 255) - torch.tensor(target)).square().mean())
    assert scores["input_psnr"] == pytest.approx((10 * (255**2 / torch.stack(errors)).log10()).mean().item(), abs=0.02)
    assert scores.keys() >= {"psnr", "ssim", "input_ssim"}
    assert "PSNR" in run.report("report.html").read_text()
