import base64
import io
import json
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch_fidelity import feature_extractor_inceptionv3 as fidelity
from transformers import Dinov2Config, Dinov2Model

from fastmcl.config.data import DataSettings
from fastmcl.data.dataset import Dataset
from fastmcl.evaluation import features as features_module
from fastmcl.evaluation import scorer as scorer_module
from fastmcl.evaluation.features import Features, load_features
from fastmcl.evaluation.scorer import Scorer
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from helpers.commands import blobs, last_checkpoint, settings
from helpers.engines import assert_same_tensors

SCORED = settings({"eval.every": 3, "eval.count": 40, "eval.features": "pixels"})


def scores():
    return json.loads(Path("scores.json").read_bytes())


def test_samples_need_no_run_and_a_worse_set_scores_worse(fastmcl):
    images = blobs(240, seed=0)[0]
    np.save("real.npy", blobs(240, seed=1)[0])
    np.save("one-mode.npy", images[::4])
    Path("good").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(f"good/{index}.png")
    found = []
    for samples in ("good", "one-mode.npy"):
        out = fastmcl(
            "eval", "--samples", samples, "--data", "real.npy", "--features", "pixels", "--json", "scores.json"
        ).out
        found.append(scores())
    good, bad = found
    assert "Fréchet distance" in out and "FID" not in out and "fid" not in bad
    assert (
        bad["distance"] > 10 * good["distance"]
        and bad["recall"] < 0.4 < 0.85 < good["recall"]
        and bad["jsd"] > good["jsd"]
    )
    assert bad["method"].items() >= {"features": "pixels", "generated_count": 60, "real_count": 240, "seed": 0}.items()


def test_scoring_in_training_keeps_the_best_and_leaves_the_run_alone(fastmcl, tiny):
    fastmcl("train", *tiny, "--out", "plain", "--steps", 9)
    fastmcl("train", *tiny, "--out", "run", "--steps", 6, *SCORED, "--set", "train.tensorboard=true")
    fastmcl("train", "--resume", "run", "--steps", 9)
    assert_same_tensors(*(Checkpoint.load(last_checkpoint(Path(name))).tensors for name in ("plain", "run")))
    distances = {record["step"]: record["scores"]["kernel_distance"] for record in RunFolder(Path("run")).metrics()}
    assert list(distances) == [3, 6, 9]
    fastmcl("eval", "run/best.safetensors", "--json", "scores.json")
    assert (
        scores()["kernel_distance"] == pytest.approx(min(distances.values()))
        and {"purity", "heads_in_use"} < scores().keys()
    )
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("scores/kernel_distance")
    assert {event.step: event.value for event in logged} == pytest.approx(distances)


def test_an_offline_node_fails_before_step_one_and_says_how_to_fetch(fastmcl, tiny, monkeypatch):
    def offline(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setattr(fidelity, "load_state_dict_from_url", offline)
    err = fastmcl("train", *tiny, "--out", "run", "--set", "eval.every=1000", status=2).err
    assert "no route" in err and fidelity.URL_INCEPTION_V3 in err and not Path("run").exists()


def test_only_the_standard_weights_give_an_fid(fastmcl, monkeypatch):
    standard = Features(
        "inception", "x", True, lambda images: (images.flatten(1)[:, :9] / 255,) * 2, torch.device("cpu")
    )
    monkeypatch.setattr("fastmcl.evaluation.evaluate.load_features", lambda name, device: standard)
    np.save("a.npy", blobs(30)[0])
    out = fastmcl("eval", "--samples", "a.npy", "--data", "a.npy", "--json", "scores.json").out
    assert "FID" in out and "Inception Score" in out and scores()["fid"] == pytest.approx(0, abs=1e-6)

    with monkeypatch.context() as untrained:
        untrained.setattr(fidelity, "load_state_dict_from_url", lambda *arguments, **options: {})
        untrained.setattr(fidelity.FeatureExtractorInceptionV3, "load_state_dict", lambda *arguments: None)
        torch.save(features_module._inception(None)[0].state_dict(), "other.pth")
    other = load_features("other.pth", torch.device("cpu"))
    assert not other.standard and [x.shape for x in other(blobs(1)[0])] == [(1, 2048), (1, 1008)]


def test_a_weights_file_that_holds_code_is_refused(fastmcl):
    torch.save({"weight": Path("not a tensor")}, "object.pth")
    np.save("a.npy", blobs(30)[0])
    assert (
        "Weights only load failed"
        in fastmcl("eval", "--samples", "a.npy", "--data", "a.npy", "--features", "object.pth", status=2).err
    )


def test_timm_and_dinov2_models_load_from_a_folder():
    model = timm.create_model("test_resnet").eval()
    Path("timm").mkdir()
    save_file(model.state_dict(), "timm/model.safetensors")
    Path("timm/config.json").write_text(
        json.dumps({"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg})
    )
    images, config = blobs(3, 32, 3)[0], model.pretrained_cfg
    inputs = (torch.tensor(images) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    logits = load_features("timm/model.safetensors@32", torch.device("cpu"))(images)[1]
    torch.testing.assert_close(torch.tensor(logits), model(inputs.permute(0, 3, 1, 2)))

    Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)).save_pretrained("dino")
    rows, logits = load_features("dino@28", torch.device("cpu"))(images)
    assert rows.shape == (3, 8) and logits is None


def test_real_statistics_are_cached_and_memory_does_not_grow(monkeypatch):
    monkeypatch.setattr(scorer_module, "MOST_CLUSTERED", 200)
    images, seen = blobs(256, 8)[0], []

    def scorer(array):
        return Scorer(
            Dataset({"images": array}), Features("pixels"), 256, 0, DataSettings(), lambda done, _: seen.append(done)
        )

    scorer(images), scorer(images), scorer(255 - images)
    assert seen == [256, 256]
    peaks = []
    for batches in (4, 4, 200):
        ready = scorer(images)
        tracemalloc.start()
        ready.score((images for _ in range(batches)), 256 * batches)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.text += data


def test_the_report_compares_runs_and_keeps_names_as_text(fastmcl, tiny):
    name, key = "<script>alert(1)<x> & $a^$ 猫", '"><iframe>'
    fastmcl("train", *tiny, "--out", name, "--steps", 6, *SCORED, "--set", f"data.caption_key={key}")
    fastmcl("train", *tiny, "--out", "one", "--steps", 2, "--set", "model.heads=1")
    fastmcl("train", "ring", "--out", "ring", "--steps", 3, "--device", "cpu", *SCORED)
    fastmcl("report", name, "one", "ring", "--out", "page.html")
    page = Page("page.html")
    assert name in page.text and "<iframe>" in page.text and not page.tags & {"script", "iframe", "x", "link"}
    assert all(source.startswith("data:image/png;base64,") for source in page.images.values())
    expected = (
        "generator loss",
        "Fréchet distance (pixels)",
        "modes covered",
        "Each head's share",
        "step 6",
        "real, head 0",
        "generated, head 0",
    )
    assert all(any(part in caption for caption in page.images) for part in expected)
    assert "is not a run" in fastmcl("report", "absent", status=2).err


def test_a_failure_in_scoring_loses_no_training(fastmcl, tiny, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Scorer, "score_run", full)
    assert "no room" in fastmcl("train", *tiny, "--out", "run", *SCORED, status=2).err
    assert Checkpoint.load(last_checkpoint(Path("run"))).step == 3


def test_saved_statistics_give_the_distance_that_their_set_gives(fastmcl, tiny):
    real = np.load("blobs.npz")["images"]
    rows = real.reshape(len(real), -1) / 255
    np.savez("statistics.npz", mu=rows.mean(0), sigma=np.cov(rows, rowvar=False))
    np.save("samples.npy", blobs(30, seed=1)[0])
    fastmcl("train", *tiny, "--out", "run", "--steps", 1)
    for scored in (["run"], ["--samples", "samples.npy"]):
        found = []
        for data in ("blobs.npz", "statistics.npz"):
            fastmcl("eval", *scored, "--data", data, "--features", "pixels", "--count", 50, "--json", "scores.json")
            found.append(scores())
        assert found[1]["distance"] == pytest.approx(found[0]["distance"], rel=1e-4)
        assert "recall" not in found[1] and found[1]["method"]["real_statistics"] == "statistics.npz"


@pytest.mark.parametrize(
    ("mu", "sigma", "cause"),
    [
        (np.zeros(9), np.eye(9), "are of 9 features, and pixels gives 256"),
        (np.zeros(256), np.eye(9), "sigma of [F, F]"),
        (np.full(256, np.nan), np.eye(256), "hold a NaN"),
        (np.zeros(256), np.tri(256), "not a covariance"),
        (np.array(["a"]), np.eye(1), "cannot read the statistics"),
    ],
)
def test_statistics_that_cannot_serve_are_refused(fastmcl, mu, sigma, cause):
    np.savez("statistics.npz", mu=mu, sigma=sigma)
    np.save("a.npy", blobs(30)[0])
    err = fastmcl("eval", "--samples", "a.npy", "--data", "statistics.npz", "--features", "pixels", status=2).err
    assert cause in err


def test_a_distance_from_no_more_samples_than_features_comes_with_a_warning(fastmcl, tiny):
    for name, count in (("few.npy", 64), ("enough.npy", 65)):
        np.save(name, blobs(count, 8)[0])
    for samples, data in (("few.npy", "enough.npy"), ("enough.npy", "few.npy"), ("enough.npy", "enough.npy")):
        err = fastmcl("eval", "--samples", samples, "--data", data, "--features", "pixels").err
        assert ("64 samples are too few for 64 features" in err) == (samples != data)
    assert "40 samples are too few for 256" in fastmcl("train", *tiny, "--out", "run", "--steps", 1, *SCORED).err
    assert "40 samples are too few for 256" in fastmcl("eval", "run").err


def test_the_report_shows_each_heads_own_real_and_generated_images(fastmcl, tiny):
    def first_image(description):
        content = base64.b64decode(page.images[description].partition(",")[2])
        return np.asarray(Image.open(io.BytesIO(content)))[:16, :16, None]

    fastmcl("train", *tiny, "--out", "run", "--steps", 2, "--set", "model.heads=3")
    fastmcl("report", "run")
    page, real = Page("run/report.html"), np.load("blobs.npz")["images"]
    trained = TrainedRun.open("run")
    experts = trained.real_experts(Dataset({"images": real}), np.arange(len(real)))
    assert len(set(experts)) > 1
    for head in set(experts):
        assert np.array_equal(first_image(f"real, head {head}"), real[experts == head][0])
        assert f"head {head}: {np.mean(experts == head):.1%} of the data" in page.text
    drawn = np.concatenate([*trained.generate(1, 0)])
    assert np.array_equal(first_image(f"generated, head {trained.experts(drawn)[0]}"), drawn[0])

    Path("blobs.npz").unlink()
    assert "real images are left out" in fastmcl("report", "run").err
    assert {name.partition(",")[0] for name in Page("run/report.html").images if ", head" in name} == {"generated"}
