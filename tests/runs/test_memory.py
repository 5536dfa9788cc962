"""Whatever will not fit is found before step one, with advice that fits the cause."""

import shutil
from pathlib import Path

import pytest
import torch

from fastmcl.config.resolve import load_config
from fastmcl.data.batches import ArrayBatches
from fastmcl.engine.engine import Engine
from fastmcl.engine.state import TrainingState
from fastmcl.evaluation.features import Features
from fastmcl.evaluation.scorer import Scorer
from fastmcl.inference.generator import TrainedRun
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.tasks.networks import build_networks
from fastmcl.tasks.task import task_for
from fastmcl.training import memory, preflight, session
from helpers.commands import last_checkpoint, settings, small_settings

SCORED = settings({"eval.every": 1000, "eval.count": 40, "eval.features": "pixels"})
GB = 10**9


def full(*arguments, **options):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")


@pytest.mark.parametrize(
    ("owner", "method", "what", "setting"),
    [
        (ArrayBatches, "move_to_device", "the dataset", "data.placement"),
        (TrainingState, "__init__", "the networks", "model.width"),
        (Engine, "prepare", "the step", "train.accumulate"),
        (TrainedRun, "generate", "the sample grid", "model.width"),
        (Features, "__call__", "the scoring", "eval.features"),
        (TrainedRun, "real_experts", "the scoring", "eval.every"),
    ],
)
def test_what_ran_out_is_named_before_step_one(fastmcl, tiny, monkeypatch, owner, method, what, setting):
    monkeypatch.setattr(owner, method, full)
    monkeypatch.setattr(Engine, "step", lambda engine: pytest.fail("it started"))
    err = fastmcl("train", *tiny, "--out", "run", *SCORED, status=2).err
    assert f"not enough memory for {what}:" in err and setting in err and "2 GiB" in err
    assert not Path("run").exists()


def test_a_failed_allocation_is_recognised_however_it_is_wrapped():
    config = load_config("mnist", {"data.placement": "device"})
    with (
        pytest.raises(Exception, match=r'the step: set data.placement = "auto"'),
        memory.memory_for("the step", config),
    ):
        try:
            torch.empty(2**60, dtype=torch.uint8)
        except RuntimeError as error:
            raise TypeError("the compiler failed") from error
    with pytest.raises(RuntimeError, match="shapes"), memory.memory_for("the step", config):
        torch.ones(2, 3) @ torch.ones(2, 3)


@pytest.mark.parametrize(("free", "peak", "room"), [(8, 2, 7), (8, 6, 3), (3, 2, 2), (1, 5, 0)])
def test_the_set_gets_what_the_peak_and_other_processes_leave(monkeypatch, free, peak, room):
    for module in ("fastmcl.device", "fastmcl.training.memory"):
        monkeypatch.setattr(f"{module}.gpu_capacity", lambda device: 10 * GB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * GB, 10 * GB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 2 * GB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda device: peak * GB)
    assert memory.room_for_dataset(torch.device("cuda")) == room * GB


@pytest.mark.parametrize(("room", "said"), [(GB, "moved to the GPU"), (100, "stays streamed")])
def test_on_a_card_the_set_is_placed_last_and_the_run_is_the_same(fastmcl, tiny, monkeypatch, room, said):
    fastmcl("train", *tiny, "--out", "plain", "--steps", 3, *SCORED)
    events = []
    monkeypatch.setattr(session, "_places_dataset_last", lambda config, device: True)
    monkeypatch.setattr(session, "reset_peak_memory", lambda device: events.append("step"))
    monkeypatch.setattr(Scorer, "rehearse", lambda scorer, trained: events.append("scoring"))
    monkeypatch.setattr(memory, "room_for_dataset", lambda device: events.append("set") or room)
    assert said in fastmcl("train", *tiny, "--out", "run", "--steps", 3, *SCORED).out
    assert events == ["step", "scoring", "set"]
    assert last_checkpoint(Path("run")).read_bytes() == last_checkpoint(Path("plain")).read_bytes()


@pytest.mark.parametrize(
    ("sizes", "what"),
    [
        ({"model.width": 10**6}, "memory for the networks"),
        ({"model.width": 2**31 - 1}, "too large for any memory"),
        ({"model.kind": "image-mlp", "model.depth": 2 * 10**9, "model.width": 100}, "memory for the networks"),
        ({"train.batch": 2 * 10**9}, "memory for the step"),
        ({"train.latent_batch": 2 * 10**9}, "memory for the step"),
    ],
)
def test_sizes_past_the_memory_are_refused_before_the_data_is_read(fastmcl, tiny, monkeypatch, sizes, what):
    monkeypatch.setattr(session, "load_real_data", lambda *arguments: pytest.fail("it read the data"))
    for dry_run in ([], ["--dry-run"]):
        assert what in fastmcl("train", *tiny, *settings(sizes), *dry_run, status=2).err


def test_a_batch_that_fits_but_whose_activations_do_not_is_refused(fastmcl, tiny, monkeypatch):
    monkeypatch.setattr(preflight, "capacity", lambda device: GB // 10)
    wide = ["train", *tiny, "--dry-run", *settings({"model.width": 32, "train.latent_batch": 12_000})]
    assert "memory for the step" in fastmcl(*wide, status=2).err
    fastmcl(*wide, "--set", "train.accumulate=8")


@pytest.mark.parametrize("preset", ["photos", "translation", "text-to-image"])
def test_a_deep_network_is_counted_without_being_built(preset, monkeypatch):
    monkeypatch.setattr(preflight, "DEEPEST_BUILT", 2)
    config = load_config(preset, small_settings(preset) | {"model.depth": 5})
    networks = build_networks(task_for(config), preflight.smallest_shapes(config)).values()
    assert preflight.measure(config).weights == sum(p.numel() for network in networks for p in network.parameters())


def test_what_cannot_fit_on_the_disk_is_refused(fastmcl, tiny, monkeypatch):
    fastmcl("train", *tiny, "--out", "run", "--steps", 1)
    one = sum(tensor.nbytes for tensor in Checkpoint.load(last_checkpoint(Path("run"))).tensors.values())
    disk = shutil.disk_usage(".")._replace(free=3 * one)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: disk)
    often = ["train", *tiny, "--out", "new", "--steps", 4, "--set", "train.checkpoint_every=1"]
    assert "train.keep_checkpoints" in fastmcl(*often, status=2).err and not Path("new").exists()
    fastmcl(*often, *settings({"train.keep_checkpoints": 1, "train.keep_snapshots": 1}))
    for out in ("many.npy", "many"):
        assert "lower --count" in fastmcl("sample", "run", "--count", 10**6, "--out", out, status=2).err
        assert not Path(out).exists()
