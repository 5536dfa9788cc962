"""The scores of `quick`, `paired` and `upscale` in docs/results.md, by two networks that took no part in training.

    python bench/judge.py RUN...

Each compares 1,000 samples with the run's first 2,000 images, at 112 px in bf16. For paired images, it compares the
held-out outputs, and their inputs, with their targets.

    distance  the Fréchet distance
    coverage  the share of real images that have a sample nearer than their 20th real neighbour
    apart     a sample's distance to its nearest fellow, over that among as many real images. Repeats lower it
"""

import sys
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn.functional import interpolate

import fastmcl
from fastmcl.evaluation.pair_scores import pair_scores
from fastmcl.inference.generator import TrainedRun
from fastmcl.inference.write import comparable
from fastmcl.tasks.conditions import picker

JUDGES = ("resnet50.a1_in1k", "inception_v3.tv_in1k")


@torch.no_grad()
def features(network: Any, images: np.ndarray) -> Tensor:
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    parts = (interpolate(x.permute(0, 3, 1, 2) / 255, 112, mode="bicubic") for x in torch.tensor(images).split(50))
    return torch.cat([network(((x - mean) / std).bfloat16()) for x in parts]).double()


def nearest_fellow(rows: Tensor, count: int) -> Tensor:
    taken = rows[torch.linspace(0, len(rows) - 1, count).long()]
    return torch.cdist(taken, taken).kthvalue(2, 1).values.median()


def scores(real: Tensor, generated: Tensor) -> str:
    x, y = ((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5 for rows in (real, generated))
    spreads = x.square().sum() + y.square().sum() - 2 * torch.linalg.svdvals(x @ y.T).sum()
    distance = (real.mean(0) - generated.mean(0)).square().sum() + spreads
    covered = torch.cdist(real, generated).amin(1) < torch.cdist(real, real).kthvalue(21, 1).values
    count = min(len(real), len(generated))
    apart = nearest_fellow(generated, count) / nearest_fellow(real, count)
    return f"distance {distance:.1f}, coverage {covered.float().mean():.2f}, apart {apart:.2f}"


def main(path: str) -> None:
    trained = TrainedRun.open(path)
    dataset = trained.load_dataset().scored
    real = dataset.array[:2000]
    if trained.condition.has_pairs:
        inputs = dataset.columns["sources"][:]
        outputs = np.concatenate([*trained.generate(len(inputs), 0, picker(inputs))])
        judged = {"outputs": outputs, "inputs": comparable(inputs, real.shape[1:])}
        print(f"{path}: {', '.join(f'{name} {value:.2f}' for name, value in pair_scores(trained, dataset, 0).items())}")
    else:
        judged = {"samples": fastmcl.open_run(path).sample(1000)}
    for name in JUDGES:
        judge = timm.create_model(name, pretrained=True, num_classes=0).eval().bfloat16()
        expected = features(judge, real)
        for what, images in judged.items():
            print(f"{path}, {what}, {name}: {scores(expected, features(judge, images))}")


if __name__ == "__main__":
    for path in sys.argv[1:]:
        main(path)
