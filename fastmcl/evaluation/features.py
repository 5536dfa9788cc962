"""The networks whose features the scores compare. Each takes uint8 NHWC images, real and generated alike."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fastmcl.errors import UserError
from fastmcl.evaluation.pixels import colour_images, pixel_rows
from fastmcl.pretrained import loading, name_and_side, weights_digest

STANDARD_WEIGHTS_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)
STANDARD_WEIGHTS_SHA256 = "6726825d"
"""The start of the digest, which the file's published name carries."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NETWORK_BATCH = 64

Network = Callable[[Tensor], tuple[Tensor, Tensor | None]]
"""uint8 NCHW colour images to features, and to class logits if it has a classifier."""


@dataclass(frozen=True)
class Features:
    name: str
    identity: str = ""
    """A digest of the weights, for the cache of real statistics."""
    standard: bool = False
    network: Network | None = None
    device: torch.device | None = None

    def __call__(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if self.network is None:
            return pixel_rows(samples), None
        images = colour_images(samples, self.device)
        # TF32 would move a score in its third digit from one GPU to the next.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            rows, logits = zip(*map(self.network, images.split(NETWORK_BATCH)), strict=True)
        return torch.cat(rows).cpu().numpy(), None if logits[0] is None else torch.cat(logits).cpu().numpy()


def _normalised(images: Tensor, side: int, mean: tuple[float, ...], std: tuple[float, ...]) -> Tensor:
    resized = interpolate(images / 255, (side, side), mode="bicubic", antialias=True).clamp(0, 1)
    return (resized - resized.new_tensor(mean)[:, None, None]) / resized.new_tensor(std)[:, None, None]


def _inception(weights: Path | None) -> tuple[Any, Network]:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    if weights is not None:
        torch.load(weights, weights_only=True)  # torch-fidelity would run whatever code the file holds.
    path = None if weights is None else str(weights)
    model = FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], feature_extractor_weights_path=path)
    return model, model


def _timm(name: str, side: int | None) -> tuple[Any, Network]:
    import timm

    model: Any = timm.create_model(name, pretrained=True)
    trained_on = timm.data.resolve_model_data_config(model)

    def network(images: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = _normalised(images, side or trained_on["input_size"][-1], trained_on["mean"], trained_on["std"])
        maps = model.forward_features(inputs)
        return model.forward_head(maps, pre_logits=True), model.forward_head(maps) if model.num_classes else None

    return model, network


def _dinov2(name: str, side: int | None) -> tuple[Any, Network]:
    from transformers import AutoModel

    model = AutoModel.from_pretrained(name, use_safetensors=True)
    return model, lambda images: (
        model(_normalised(images, side or 224, IMAGENET_MEAN, IMAGENET_STD)).pooler_output,
        None,
    )


def _open(source: str, side: int | None) -> tuple[Any, Network, bool]:
    """The model, its function, and whether it is the standard FID network."""
    path = Path(source).expanduser()
    if source == "inception":
        return *_inception(None), True
    if not path.exists():
        if path.suffix in (".pth", ".pt", ".safetensors") or source.startswith((".", "/", "~")):
            raise UserError(f"the features file {source} does not exist")
        hub_name = f"hf-hub:{source}" if "/" in source else source
        return *(_dinov2(source, side) if source.startswith("facebook/dinov2") else _timm(hub_name, side)), False
    folder = path if path.is_dir() else path.parent
    if path.is_dir() or path.suffix == ".safetensors":
        is_timm = "architecture" in json.loads((folder / "config.json").read_bytes())
        return *(_timm(f"local-dir:{folder}", side) if is_timm else _dinov2(str(folder), side)), False
    with path.open("rb") as file:
        standard = hashlib.file_digest(file, "sha256").hexdigest().startswith(STANDARD_WEIGHTS_SHA256)
    return *_inception(path), standard


def load_features(name: str, device: torch.device) -> Features:
    """`name` may end in @SIDE, to run a timm or DINOv2 model at another size than it was trained on."""
    if name == "pixels":
        return Features(name)
    source, side = name_and_side(name)
    if side is not None and (source in ("inception", "pixels") or source.endswith(".pth")):
        raise UserError(f"in {name}, @SIDE goes with a timm or DINOv2 model only")
    remedy = "For an offline node, run `hf download NAME --local-dir FOLDER` elsewhere and give FOLDER"
    if source == "inception":
        remedy = f"On a machine with a network, download {STANDARD_WEIGHTS_URL} and give its path"
    with loading(f"the features {name}", f"{remedy} as --features or eval.features"):
        with torch.random.fork_rng(devices=[]):
            model, network, standard = _open(source, side)
        digest = weights_digest(model.to(device).eval(), str(side))
        if source != "inception" and Path(source).expanduser().exists():  # Scores are passed on, and paths must not be.
            name = "inception" if standard else f"local weights {digest[:12]}"
        features = Features(name, digest, standard, network, device)
        features(np.zeros((1, 32, 32, 3), np.uint8))  # A model that cannot take this size fails now, not hours later.
        return features
