"""Tiny networks with random weights, saved as timm's Hub folders are."""

import atexit
import functools
import json
import shutil
import tempfile
from pathlib import Path

import safetensors.torch
import torch


def save_backbone(folder, architecture="test_vit", seed=0, **trained_on):
    import timm

    options = {"depth": 2, "embed_dim": 16} if architecture == "test_vit" else {}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = timm.create_model(architecture, **options)
    described = {key: model.pretrained_cfg[key] for key in ("input_size", "mean", "std", "num_classes", "classifier")}
    folder.mkdir(exist_ok=True)
    config = {"architecture": architecture, "model_args": options, "pretrained_cfg": described | trained_on}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


@functools.cache
def tiny_backbone():
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_backbone(folder)
