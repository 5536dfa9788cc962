"""A user's loss terms, in every task."""

import json
import sys
from pathlib import Path

import pytest
import torch

import fastmcl
from fastmcl import UserError
from helpers.commands import TINY, blobs, finish, last_checkpoint, start
from helpers.engines import assert_same_tensors, losses, tiny_engine, tiny_losses
from helpers.terms import BOTH

TASKS = ["mnist-conditional", "paper-mnist", "mnist-gman", "quick", "translation", "text-to-image"]
FEW = {"model.heads": 3}


def gradients(preset, side, weight, term):
    with tiny_engine(FEW | {f"{side}.terms.{term}": weight, "train.reuse_fakes": False}, preset) as engine:
        phase = next(phase for phase in engine.recipe.phases if phase.name == side)
        torch.manual_seed(0)
        engine.backpropagate(phase, phase.draw(torch.tensor(0)))
        weights = [p for name in phase.updates for p in engine.state.networks[name].parameters() if p.grad is not None]
        return torch.cat([p.grad.flatten() for p in weights])


@pytest.mark.parametrize("preset", TASKS)
@pytest.mark.parametrize(("side", "term"), [("generator", "matching"), ("discriminator", "small_features")])
def test_a_term_adds_its_gradient_in_proportion_to_its_weight(preset, side, term):
    none, once, thrice = (gradients(preset, side, weight, term) for weight in (0.0, 100.0, 300.0))
    assert (once - none).norm() > 1e-3 * none.norm()
    assert (thrice - none - 3 * (once - none)).norm() < 1e-3 * (thrice - none).norm()


@pytest.mark.parametrize("preset", TASKS)
@pytest.mark.parametrize("side", ["generator", "discriminator"])
def test_what_a_term_is_given(preset, side):
    seen = []

    @fastmcl.register_term("look")
    def look(batch):
        seen.append((batch.step.item(), batch, batch.real_features))
        return batch.fake_features[0].mean()

    with tiny_engine(FEW | {f"{side}.terms.look": 1.0, "train.wrong_labels": 0.0}, preset, prepare=False) as engine:
        engine.step()
        engine.step()
        stored = engine.recipe.batches.draw(None)[-1 if preset == "translation" else 0]
        logged = engine.take_statistics()[f"{side}.look"]
    _, batch, real_features = seen[-1]
    assert [step for step, _, _ in seen] == [0, 1]
    assert logged == pytest.approx(sum(batch.fake_features[0].mean().item() for _, batch, _ in seen) / 2, abs=1e-6)
    if preset != "translation":  # Its images are cropped.
        torch.testing.assert_close(batch.real, stored.permute(0, 3, 1, 2) / 127.5 - 1)
    assert batch.fake.shape[1:] == batch.real.shape[1:] and batch.fake.requires_grad == (side == "generator")
    assert [x.shape[1:] for x in real_features] == [x.shape[1:] for x in batch.fake_features]
    assert (
        batch.condition is None if preset in ("paper-mnist", "mnist-gman") else len(batch.condition) == len(batch.fake)
    )


@pytest.mark.parametrize("preset", ["mnist-conditional", "quick"])
def test_terms_trace_whole(preset, traced_only):
    eager = tiny_losses(2, BOTH, preset)
    with tiny_engine(BOTH | {"engine.compile": True}, preset) as engine, torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(losses(engine, 2), eager, rtol=1e-4, atol=1e-4)


def train(steps, changes=BOTH, **where):
    given = TINY | changes | {"train.steps": steps, "engine.device": "cpu"}
    return fastmcl.train("mnist", data=blobs(24)[0], settings=given, display=False, **where)


def test_a_run_logs_them_resumes_exactly_and_samples_without_them():
    whole = train(4, out="whole")
    train(2, out="halves")
    assert_same_tensors(train(4, resume="halves").checkpoint.tensors, whole.checkpoint.tensors)
    assert whole.metrics[-1].keys() >= {"generator.matching", "discriminator.small_features"}
    finish(start(sys.executable, "-m", "fastmcl", "sample", last_checkpoint(Path("whole")), "--out", "grid.png"))
    refused = finish(start(sys.executable, "-m", "fastmcl", "train", "--resume", "whole", "--steps", 5), status=2)
    assert "'matching'" in refused.err and "--plugin" in refused.err


def test_a_resume_may_add_a_term_and_change_its_weight():
    train(1, {}, out="run")
    for steps, weight in ((2, 3.0), (3, 0.0)):
        run = fastmcl.train(resume="run", settings={"train.steps": steps, "generator.terms.matching": weight})
        assert ("generator.matching" in run.metrics[-1]) == bool(weight)
    changes = [json.loads(line) for line in Path("run/changes.jsonl").read_text().splitlines()]
    assert [(change["step"], change["before"], change["after"]) for change in changes] == [(1, 0, 3), (2, 3, 0)]


@pytest.mark.parametrize(
    ("name", "function", "weight", "message"),
    [
        ("each", lambda batch: batch.fake.mean((1, 2, 3)), 1.0, "one number.*got shape"),
        ("number", lambda batch: 1.0, 1.0, "one number.*got float"),
        ("constant", lambda batch: batch.real.mean(), 1.0, "has no gradient"),
        ("expert", lambda batch: batch.fake.mean(), 1.0, "another name"),
        ("negative", lambda batch: batch.fake.mean(), -1.0, "weight of 0 or more"),
    ],
)
def test_a_faulty_term_is_refused_before_step_one(name, function, weight, message):
    fastmcl.register_term(name)(function)
    with pytest.raises(UserError, match=f"generator.terms.{name}.*{message}"):
        train(1, {f"generator.terms.{name}": weight}, out="run")
    assert not Path("run").exists()
