"""`make test-cuda-stub`: the default GPU path is captured with no fault, and its launch counts do not creep up."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from cuda_stub.families import GMAN, IMAGE_MLP, SNGAN
from cuda_stub.stub_card import environment, needs_cuda_build

from helpers.backbones import save_backbone
from helpers.commands import FASTMCL, TORCHRUN, finish, settings, start

COUNT_GRAPHS = Path(__file__).with_name("count_graphs.py")
LOAD_TERM = {"loss.beta_load": 0.5}  # It must add no launch.
pytestmark = needs_cuda_build


def capture(preset, data, overrides=(), cubins=False, arch=90, ranks=1):
    python = [sys.executable] if ranks == 1 else [*TORCHRUN, f"--nproc-per-node={ranks}"]
    flags = [] if cubins else ["--no-cubins"]
    command = [*python, COUNT_GRAPHS, *flags, "train", preset, *data, *settings(dict(overrides)), "--steps", 1]
    result = finish(start(*command, env=environment(arch, ranks)), timeout=3000)
    found = [json.loads(Path(f"graphs-{rank}.json").read_bytes()) for rank in range(ranks)]
    for rank in found:
        assert rank["graphs"] and rank["faults"] == [], result
    return found


def launches(found):
    return [len(graph) for graph in found["graphs"]]


def of_kind(graph, kind):
    return [node for node in graph if node.startswith(kind)]


def test_photos_with_both_lazy_penalties(data_for):
    (found,) = capture("photos", data_for("photos"))
    both, neither, path_length = launches(found)
    assert both <= 1881 and path_length <= 1530 and neither <= 925
    filters = [re.search(r"w=\d+,\d+,(\d+),(\d+)", node) for node in of_kind(found["graphs"][0], "cudnn")]
    assert max(int(side) for sides in filters for side in sides.groups()) == 3
    for graph in found["graphs"]:
        assert of_kind(graph, "triton low_pass_kernel")
        assert [node for node in graph if re.search(r"^cudnn .*w=\d+,1,|depthwise", node, re.IGNORECASE)] == []


def test_table_13_with_real_cubins(data_for):
    (found,) = capture("benchmark", data_for("benchmark"), LOAD_TERM, cubins=True)
    (graph,) = found["graphs"]
    assert len(graph) <= 117 and found["triton_mb"] <= 1460, (len(graph), found["triton_mb"])
    assert len(of_kind(graph, "triton adam_kernel")) == 2 and len(of_kind(graph, "triton norm_")) == 48
    assert not any(",3," in node or "nchw" in node for node in of_kind(graph, "cudnn"))


@pytest.mark.parametrize(
    ("preset", "overrides", "most"),
    [
        ("paper-mnist", IMAGE_MLP, [79]),
        ("cifar10", {"optimizer.orthogonalise": "all"}, [161]),
        ("mnist-conditional", {"penalty.r1": 1.0, "engine.precision": "fp16", "train.batch": 64}, [240, 119]),
        ("paper-cifar10", SNGAN | {"data.placement": "stream"}, [191]),
        ("fashion-mnist", {}, [175]),
        ("stacked-mnist", {"data.stack_channels": False}, [161, 101]),
        ("paper-mnist", GMAN, [208]),
        ("translation", {"data.size": 32, "model.depth": 1}, [1748]),
        ("text-to-image", {"data.size": 32, "model.depth": 1}, [479]),
    ],
)
def test_every_other_family(preset, overrides, most, data_for, fastmcl, hashed_words):
    data = data_for(preset)
    if preset == "text-to-image":  # Leaves the captions' embeddings in the cache, so that no encoder is fetched.
        small = overrides | {"model.width": 2, "train.batch": 2, "engine.device": "cpu"}
        fastmcl("train", preset, *data, *settings(small), "--steps", 1)
    (found,) = capture(preset, data, overrides)
    assert all(count <= limit for count, limit in zip(launches(found), most, strict=True)), launches(found)


@pytest.mark.parametrize(
    ("preset", "damage", "most"),
    [("paired", {}, [773]), ("upscale", {"upscale.blur": 1.0, "upscale.noise": 5.0, "upscale.jpeg": 40}, [730])],
)
def test_paired_images(preset, damage, most, data_for):
    backbone = save_backbone(Path("resnet18").absolute(), "resnet18")
    (found,) = capture(preset, data_for(preset), damage | {"data.size": 32, "critic.backbone": backbone})
    assert launches(found) <= most and len(found["graphs"]) == 1


def test_points_train_in_fp32():
    (found,) = capture("ring", [])
    assert launches(found) <= [103]
    assert not any("GemmEx" in node for node in found["graphs"][0])


def test_two_ranks_with_no_flags_capture_the_same_collectives(data_for):
    first, second = capture("benchmark", data_for("benchmark"), LOAD_TERM, ranks=2)
    (graph,), (other,) = first["graphs"], second["graphs"]
    assert len(graph) <= 163 and of_kind(graph, "nccl") == of_kind(other, "nccl")
    reduced = sum(int(node.split()[2]) for node in of_kind(graph, "nccl all_reduce"))
    assert reduced > 6_400_000 and len(of_kind(graph, "nccl all_gather")) == 2


def test_two_ranks_capture_the_lazy_penalties(data_for):
    small = {"data.size": 32, "model.width": 16, "model.latent": 16}
    first, second = capture("photos", data_for("photos"), small, ranks=2)
    collectives = [[of_kind(graph, "nccl") for graph in rank["graphs"]] for rank in (first, second)]
    both, neither, path_length = map(len, collectives[0])
    assert collectives[0] == collectives[1] and both > path_length > neither > 0


def test_a_gpu_before_ampere_gets_no_triton(data_for):
    (found,) = capture("benchmark", data_for("benchmark"), LOAD_TERM, arch=75)
    (graph,) = found["graphs"]
    assert not of_kind(graph, "triton") and any("fp16" in node for node in graph)

    quick = ["--rounds", 1, "--seconds", 0.001, "--json", "results.json"]
    shapes = ["--shape", "8,8,64,256,fp16", "--shape", "8,8,64,4,bf16"]
    out = finish(start(*FASTMCL, "bench", "loss", *shapes, *quick, env=environment(75))).out
    half, bfloat = (shape["variants"] for shape in json.loads(Path("results.json").read_bytes())["shapes"])
    assert half["fastmcl"]["ms"] > 0 and "sm_80" in half["compiled"]["not_run"] and "bf16" in bfloat["eager"]["not_run"]
    assert "the PyTorch reference" in out and "sm_80" in out

    finish(start(*FASTMCL, "bench", "step", "--size", 16, "--column", "mcl", *quick, env=environment(75)))
    results = json.loads(Path("results.json").read_bytes())
    assert results["baseline_precision"] == "fp16" and np.isfinite(results["columns"]["mcl"]["one graph"]["ms"])
    assert "sm_80" in results["columns"]["mcl"]["reduce-overhead"]["not_run"]
