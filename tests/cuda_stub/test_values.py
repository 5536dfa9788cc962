"""`make test-cuda-stub`: on a stub GPU that computes, the default GPU path ends where the CPU's plain step does."""

import json
import sys
from pathlib import Path

import pytest
import torch
from cuda_stub.families import GMAN, IMAGE_MLP, SNGAN
from cuda_stub.stub_card import environment, needs_cuda_build

from fastmcl.runs.folder import open_checkpoint
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from helpers import terms
from helpers.commands import TINY, TORCHRUN, finish, settings, small_settings, start
from helpers.engines import EVERYTHING, NO_KERNELS, assert_same_tensors

COMPUTE = Path(__file__).with_name("compute.py")
FP32, ON_CPU = {"engine.precision": "fp32"}, NO_KERNELS | {"engine.device": "cpu"}
MOVING = {"schedule.steps": 4, "schedule.lcnn_final": 0.2, "train.ema": 0.9, "loss.beta_g": 1.0, "loss.beta_load": 0.5}
"""Every term, and schedules that differ at every step."""
INTERRUPTED = {"train.sample_every": 1, "train.checkpoint_every": 1, "train.log_every": 1}
INTERRUPTED |= {"eval.every": 1, "eval.count": 20, "eval.features": "pixels"}
TOLERANCE = 1e-3
pytestmark = needs_cuda_build


def train(preset, data, overrides, out, steps=3):
    return ["train", preset, *data, *settings(overrides), "--steps", steps, "--resume", out]


def compute(*commands, flags=("--same-noise",), ranks=1):
    python = [sys.executable] if ranks == 1 else [*TORCHRUN, f"--nproc-per-node={ranks}"]
    words = [word for command in commands for word in ("+", *command)][1:]
    result = finish(start(*python, COMPUTE, *flags, *words, env=environment(count=ranks)), timeout=3000)
    return result, [json.loads(Path(f"computed-{rank}.json").read_bytes()) for rank in range(ranks)]


def compute_on_the_tuned_path(*commands, **options):
    result, ranks = compute(*commands, **options)
    assert "Triton loss" in result.out and "torch.compile on, CUDA graph on" in result.out, result
    for found in ranks:
        assert found["faults"] == [] and not any(found["statuses"]), result
        assert found["done"].keys() >= {"aten", "kernels", "inductor", "replays"}
    return result


def last(run):
    return open_checkpoint(Path(run), print)


def errors(run, plain_run):
    """For each tensor of the state: its distance from the plain run's, over how far that has moved since step 0."""
    found, plain = last(run), last(plain_run)
    assert found.step == plain.step and found.tensors.keys() >= plain.tensors.keys()
    first = torch.nn.ModuleDict(build_networks(task_for(plain.config), plain.shapes)).state_dict()
    squares = {key: x.mean() for key, x in plain.tensors.items() if key.endswith(".exp_avg_sq")}
    # A bias before a normalisation has no gradient, and Adam moves it by the sign of the rounding.
    floor = 1e-8 * torch.stack([*squares.values()]).median()
    unreached = tuple(key.removeprefix("adam").removesuffix(".exp_avg_sq") for key, x in squares.items() if x < floor)
    relative = {}
    for key, value in plain.tensors.items():
        kind, _, name = key.partition(".")
        if not f".{name}".startswith(unreached):
            moved = (value.double() - (first.get(name, 0) if kind != "adam" else 0)).norm()
            rounding = 1e-6 * value.double().norm() / TOLERANCE + 1e-30
            relative[key] = ((found.tensors[key].double() - value).norm() / (moved + rounding)).nan_to_num(1e9).item()
    assert len(relative) > 0.8 * len(plain.tensors)
    return relative


def mismatches(run, plain_run):
    return {key: error for key, error in errors(run, plain_run).items() if error > TOLERANCE}


PAIRS = {"train.batch": 2, "train.latent_batch": 2}
UNEQUAL_CLUSTERS = {"model.heads": 3}
"""With equal ones the hinge's gradient of a head's bias cancels, and Adam then moves it by the rounding."""
FAMILIES = {
    "dcgan by the Triton convolutions": ("paper-cifar10", {"model.width": 8, "engine.triton_convolution": True}),
    "stylegan2": ("photos", EVERYTHING | {"penalty.path_length_every": 2, "model.conditional": True} | PAIRS),
    "light with cluster heads": ("quick", UNEQUAL_CLUSTERS | {"engine.triton_convolution": True}),
    "unet": ("paired", {}),
    "upscaler": ("upscale", {"upscale.blur": 1.0}),
    "drit": ("translation", {}),
    "stackgan": ("text-to-image", {}),
    "dcgan with classes and R1": ("mnist-conditional", EVERYTHING),
    "dcgan with spectral norm, streamed in two passes": (
        "paper-cifar10",
        SNGAN | {"data.placement": "stream", "train.accumulate": 2},
    ),
    "gman": ("paper-mnist", GMAN | {"gman.dropout_min": 0.0, "gman.dropout_max": 0.0}),
    "image-mlp": ("paper-mnist", IMAGE_MLP | {"data.size": 16, "model.width": 16}),
    "mlp": ("ring", {"model.width": 16}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_ends_where_the_plain_step_does(family, data_for, fastmcl, hashed_words):
    preset, overrides = FAMILIES[family]
    data, chosen = [] if preset == "ring" else data_for(preset), small_settings(preset) | FP32 | MOVING | overrides
    fastmcl(*train(preset, data, chosen | ON_CPU, "plain"))  # This also leaves the captions' embeddings in the cache.
    compute_on_the_tuned_path(train(preset, data, chosen, "tuned"))
    assert mismatches("tuned", "plain") == {}


def test_celeba_with_a_sample_grid_a_score_and_a_checkpoint_between_replays_and_with_a_resume(data_for, fastmcl):
    data, chosen = data_for("celeba"), TINY | FP32 | MOVING | {"model.width": 8, "optimizer.orthogonalise": "all"}
    fastmcl(*train("celeba", data, chosen | ON_CPU, "plain", 4))
    result = compute_on_the_tuned_path(
        train("celeba", data, chosen | INTERRUPTED, "interrupted", 4),
        train("celeba", data, chosen, "resumed", 2),
        train("celeba", data, chosen, "resumed", 4),
        flags=(),
    )
    assert result.out.count("scores at step") == 4 and "batched orthogonalising on" in result.out
    assert mismatches("interrupted", "plain") == {}
    assert_same_tensors(last("resumed").tensors, last("interrupted").tensors)


def whole_and_resumed(data, overrides):
    """A resume makes the 16-bit copies afresh, so it differs from the whole run if they were ever stale."""
    return [train("celeba", data, overrides, *where) for where in (("whole", 3), ("resumed", 2), ("resumed", 3))]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_resume_exactly_and_follow_fp32(precision, data_for, fastmcl):
    data, chosen = data_for("celeba"), TINY | MOVING | {"model.width": 8, "train.log_every": 1}
    fastmcl(*train("celeba", data, chosen | FP32 | ON_CPU, "plain"))
    compute_on_the_tuned_path(*whole_and_resumed(data, chosen | {"engine.precision": precision}), flags=())
    assert_same_tensors(last("resumed").tensors, last("whole").tensors)
    found, plain = (json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[0]) for run in ("whole", "plain"))
    assert found["discriminator.loss"] == pytest.approx(plain["discriminator.loss"], rel=0.01)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("celeba", MOVING | EVERYTHING | {"optimizer.orthogonalise": "all"}),
        ("quick", UNEQUAL_CLUSTERS),
        ("paper-mnist", terms.BOTH | {"train.discriminator_updates": 2}),
    ],
)
def test_two_ranks_end_where_two_plain_ranks_do(preset, overrides, data_for):
    data, chosen = [*data_for(preset), "--plugin", terms.__file__], small_settings(preset) | FP32 | overrides
    finish(start(*TORCHRUN, "--nproc-per-node=2", "-m", "fastmcl", *train(preset, data, chosen | ON_CPU, "plain")))
    compute_on_the_tuned_path(train(preset, data, chosen, "tuned"), ranks=2)
    assert json.loads(Path("computed-1.json").read_bytes())["done"]["nccl"] > 0
    assert mismatches("tuned", "plain") == {}


UNCOMPILED = TINY | MOVING | {"engine.compile": False}


@pytest.mark.parametrize(
    ("fault", "is_caught"),
    [
        ("stale_address", True),
        ("frozen_number", True),
        ("ordered_programs", True),
        ("ordered_programs_run_in_order", False),
    ],
)
def test_a_planted_fault_shows_only_in_the_graph_or_the_shuffle(fault, is_caught, data_for, fastmcl):
    data, chosen = data_for("celeba"), UNCOMPILED | FP32
    fastmcl(*train("celeba", data, chosen | ON_CPU, "plain"))
    commands = [train("celeba", data, chosen, "replayed")]
    if needs_a_graph := not fault.startswith("ordered"):
        commands.append(train("celeba", data, chosen | {"engine.cuda_graph": False}, "unreplayed"))
    result, (found,) = compute(*commands, flags=("--plant", fault))
    assert found["faults"] == [] and found["done"]["replays"] > 0
    assert ("the loss is not finite" in result.err or bool(mismatches("replayed", "plain"))) == is_caught
    assert not needs_a_graph or mismatches("unreplayed", "plain") == {}


def test_a_stale_16_bit_copy_is_caught(data_for):
    _, (found,) = compute(*whole_and_resumed(data_for("celeba"), UNCOMPILED), flags=("--plant", "stale_copy"))
    assert found["faults"] == [] and not any(found["statuses"])
    assert mismatches("resumed", "whole")


def test_a_launch_that_is_not_redone_is_a_fault(data_for):
    _, (found,) = compute(
        train("celeba", data_for("celeba"), UNCOMPILED, "run", 1), flags=("--plant", "unknown_launch")
    )
    assert "UNREDONE memset bytes=0" in found["faults"]
