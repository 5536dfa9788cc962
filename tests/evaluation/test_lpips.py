import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision

from fastmcl.evaluation import perceptual
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.perceptual import ALEXNET_URL, lpips_diversity
from fastmcl.inference.generator import TrainedRun
from fastmcl.tasks.conditions import picker
from helpers.commands import settings, small_settings

CPU = torch.device("cpu")
EVAL = "eval", "run", "--features", "pixels", "--count", 20, "--json", "scores.json"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchvision")


def scores():
    return json.loads(Path("scores.json").read_bytes())


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def download(*arguments, **options):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)


@pytest.fixture
def conditional(fastmcl, tiny):
    fastmcl("train", *tiny, "--set", "model.conditional=true", "--out", "run", "--steps", 1)


@pytest.fixture
def reference():
    """The package's own LPIPS, whose random AlexNet lies where the downloaded one would."""
    from lpips import LPIPS

    reference = LPIPS(net="alex", pnet_rand=True, verbose=False)
    file = Path("torch/hub/checkpoints", ALEXNET_URL.rpartition("/")[2])
    file.parent.mkdir(parents=True)
    torch.save({f"features.{name.partition('.')[2]}": x for name, x in reference.net.state_dict().items()}, file)
    return reference


def test_paired_outputs_and_inputs_are_compared_with_their_own_targets(fastmcl, reference):
    images = np.random.default_rng(0).integers(0, 256, (2, 4, 32, 32, 3), np.uint8)
    np.savez("pairs.npz", before=images[0], after=images[1])
    chosen = small_settings("paired") | {"data.key": "before", "data.target_key": "after", "paired.held_out": 0.0}
    fastmcl("train", "paired", "--data", "pairs.npz", *settings(chosen), "--steps", 1, "--out", "run")
    assert "pairs that training saw" in " ".join(fastmcl(*EVAL, "--lpips", "alex").err.split())
    outputs = np.concatenate([*TrainedRun.open("run").generate(4, 0, picker(images[0]))])
    for name, compared in (("target_lpips", outputs), ("input_target_lpips", images[0])):
        both = (torch.tensor(x).permute(0, 3, 1, 2) / 255 for x in (compared, images[1]))
        assert scores()[name] == pytest.approx(reference(*both, normalize=True).mean().item(), rel=1e-4)


def test_lpips_is_the_packages_own_with_the_weights_put_where_the_message_says(reference):
    assert torchvision.models.AlexNet_Weights.IMAGENET1K_V1.url == ALEXNET_URL
    pictures = np.random.default_rng(0).integers(0, 256, (6, 32, 40, 3), np.uint8)
    images = torch.tensor(pictures).permute(0, 3, 1, 2) / 255
    expected = reference(images[0::2], images[1::2], normalize=True).mean().item()
    found = lpips_diversity("alex", np.split(pictures, 2), 3, CPU, lambda done, total: None)
    assert found == pytest.approx(expected, rel=1e-4) and found > 0
    small_and_grey = pictures[:, :8, :12, :1]
    assert (perceptual.Lpips(reference, CPU)(small_and_grey, small_and_grey[::-1].copy()) > 0).all()


def test_each_pair_shares_its_condition(fastmcl, conditional, monkeypatch):
    def mean_gap(first, second):
        return np.abs(first.astype(float) - second).mean(axis=(1, 2, 3))

    monkeypatch.setattr(perceptual, "load_lpips", lambda network, device: mean_gap)
    assert "LPIPS diversity" in fastmcl(*EVAL, "--lpips", "vgg").out
    classes = np.arange(44) % 4
    drawn = np.concatenate([*TrainedRun.open("run").generate(20, 0, picker(classes, 2, 0))])
    assert scores()["lpips"] == pytest.approx(mean_gap(drawn[0::2], drawn[1::2]).mean())
    assert scores()["method"]["lpips"] == "vgg"


def test_without_its_weights_the_other_scores_are_given_and_the_output_says_what_to_fetch(
    fastmcl, conditional, monkeypatch
):
    plain = fastmcl(*EVAL)
    assert "lpips: not computed" in plain.out and "LPIPS" not in plain.err
    network = Features("own", "x", network=lambda images: (images.flatten(1)[:, :9] / 255, None), device=CPU)
    monkeypatch.setattr("fastmcl.evaluation.evaluate.features_for", lambda config, device: network)
    err = fastmcl(*EVAL).err
    assert "LPIPS was not computed" in err and "no route" in err and ALEXNET_URL in err
    assert "lpips" not in scores() and "diversity" in scores() and "not computed" in scores()["method"]["lpips"]
    assert "must be one of" in fastmcl(*EVAL, "--lpips", "squeeze", status=2).err
    assert (
        "needs a conditional run"
        in fastmcl("eval", "--samples", "blobs.npz", "--data", "blobs.npz", "--lpips", "vgg", status=2).err
    )
