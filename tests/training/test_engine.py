import dataclasses

import pytest
import torch

from fastmcl.config.resolve import load_config
from fastmcl.engine import engine as engine_module
from fastmcl.engine.engine import Diverged, Engine
from fastmcl.training.assemble import engine_config_for
from helpers.engines import (
    EVERY_KERNEL,
    EVERYTHING,
    NO_KERNELS,
    OTHER_MODELS,
    PLAIN,
    assert_same_tensors,
    losses,
    tiny_engine,
    tiny_losses,
)
from helpers.tape import TapeCapturer

EVERY_TERM = {"loss.gamma": 0.01, "loss.lcnn_real": 0.02, "loss.lcnn_fake": 0.03, "schedule.lcnn_final": 5.0}
SMOOTH_MLP = {"model.kind": "image-mlp", "model.width": 16, "model.depth": 1} | EVERY_TERM


def test_twenty_steps_with_the_kernels_match_the_reference(device):
    fused, reference = (
        tiny_losses(20, PLAIN | EVERY_TERM | {"loss.backend": backend}, device=device)
        for backend in ("triton", "torch")
    )
    torch.testing.assert_close(fused, reference, rtol=1e-4, atol=1e-4)
    assert (reference[0] - reference[-1]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("preset", "overrides", "steps", "tolerance"),
    [
        pytest.param("paper-celeba", {"engine.compile": True}, 20, 1e-4, marks=pytest.mark.slow),
        ("mnist-conditional", EVERYTHING | {"train.accumulate": 2}, 3, 1e-4),
        # In a narrower layer, one weight whose gradient rounds to the other sign outweighs all the rest.
        ("paper-celeba", {"engine.precision": "bf16", "model.width": 16}, 4, 0.02),
    ],
    ids=["traced", "R1 and two passes", "bf16"],
)
def test_steps_with_every_kernel_match_the_plain_step(preset, overrides, steps, tolerance, device, traced_only):
    def trained(changes):
        with tiny_engine(PLAIN | EVERY_TERM | overrides | changes, preset, device) as engine:
            return engine.state.snapshot(), losses(engine, steps), engine.state.snapshot()

    # Always fp32: plain bf16 rounds a small gradient to the wrong sign, and Adam's first step is that sign.
    start, expected_losses, expected = trained(NO_KERNELS | PLAIN)
    _, found_losses, found = trained(EVERY_KERNEL)
    torch.testing.assert_close(found_losses, expected_losses, rtol=tolerance, atol=tolerance)
    assert {key: (x.shape, x.dtype) for key, x in found.items()} == {k: (x.shape, x.dtype) for k, x in start.items()}
    for key, value in expected.items():
        assert (found[key] - value).double().norm() <= 20 * tolerance * (value - start[key]).double().norm(), key


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_triton_adam_resumes_exactly_and_reads_pytorchs_state(precision, device):
    overrides = PLAIN | SMOOTH_MLP | {"engine.precision": precision, "engine.deterministic": True}
    with tiny_engine(overrides | NO_KERNELS, device=device) as engine:
        losses(engine, 3)
        saved, expected = engine.state.snapshot(), losses(engine, 3)
    with tiny_engine(overrides | NO_KERNELS | {"engine.triton_adam": True}, device=device) as engine:
        engine.restore(saved, 3)
        assert_same_tensors(engine.state.snapshot(), saved)
        first, halfway, rest = losses(engine, 1), engine.state.snapshot(), losses(engine, 2)
        torch.testing.assert_close(torch.cat([first, rest]), expected, rtol=2e-3, atol=0)
        engine.restore(halfway, 4)
        assert torch.equal(losses(engine, 2), rest)


def test_the_average_moves_once_a_step_when_two_phases_train_its_network(device):
    lazy = {"penalty.path_length_every": 2, "engine.triton_adam": True, "train.ema": 0.1}
    with tiny_engine(PLAIN | lazy, "stylegan2-cifar10", device, prepare=False) as engine:
        before = engine.state.snapshot()["average.generator.constant"]
        engine.step()
        state = engine.state.snapshot()
    expected = before.lerp(state["network.generator.constant"], 0.9)
    torch.testing.assert_close(state["average.generator.constant"], expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize(
    ("features", "preset", "precision"),
    [({}, "paper-mnist", "fp32"), ({"avx512_bf16": True}, "paper-mnist", "bf16"), ({"amx_bf16": True}, "ring", "fp32")],
)
def test_auto_precision_on_a_cpu(features, preset, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True} | features)
    assert engine_config_for(load_config(preset), torch.device("cpu")).precision == precision


def test_a_divergence_names_the_phase_that_went_first():
    with tiny_engine({"penalty.generator_lcnn": 1.0}) as engine:
        engine.step()
        engine.recipe.networks["generator"].layers[-1].weight.data.mul_(1e30)  # tanh hides it from the discriminator.
        engine.step()
        engine.step()
        with pytest.raises(Diverged, match=r"at step 2, first in the generator phase, in its terms lcnn$"):
            engine.take_statistics()


def test_inductor_with_the_kernels_in_bf16_matches_eager_and_never_recompiles(device):
    overrides = SMOOTH_MLP | {"engine.precision": "bf16", "engine.cuda_graph": False}
    eager = tiny_losses(8, overrides | {"engine.compile": False, "loss.backend": "torch"}, device=device)
    with (
        tiny_engine(overrides | {"engine.compile": True, "loss.backend": "triton"}, device=device) as engine,
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        torch.testing.assert_close(losses(engine, 8), eager, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("paper-mnist", EVERY_TERM | {"penalty.generator_lcnn": 0.1}),
        ("mnist-labels", {"model.spectral_norm": True}),
        ("mnist-gman", {"model.heads": 2, "gman.softness": "learned"}),
    ],
)
def test_each_recipe_traces_as_whole_graphs(preset, overrides, traced_only):
    eager = tiny_losses(4, overrides, preset)
    with tiny_engine(overrides | {"engine.compile": True}, preset) as engine:
        assert traced_only.count == 3
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(losses(engine, 4), eager, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "tolerance"),
    [
        ({"engine.channels_last": False}, 1e-4),
        ({"engine.fused_adam": False}, 1e-4),
        ({"data.placement": "stream"}, 0),
        ({"train.ema": 0.0}, 0),
        ({"engine.precision": "bf16"}, 0.05),
    ],
)
def test_a_switch_does_not_change_the_training(overrides, tolerance):
    torch.testing.assert_close(tiny_losses(5, overrides), tiny_losses(5), rtol=tolerance, atol=tolerance)


def test_channels_last_and_bf16_reach_the_convolutions():
    with tiny_engine({"engine.precision": "bf16", "data.channels": 3, "engine.sub_pixel": False}) as engine:
        outputs = []
        engine.recipe.networks["discriminator"].layers[0].register_forward_hook(lambda *call: outputs.append(call[2]))
        engine.step()
    assert len(outputs) == 3
    assert all(x.dtype == torch.bfloat16 and x.is_contiguous(memory_format=torch.channels_last) for x in outputs)


def test_fp16_skips_a_step_that_overflows_and_lowers_its_scale():
    with tiny_engine(SMOOTH_MLP | {"engine.precision": "fp16"}) as engine:
        before = engine.state.snapshot()
        engine.restore(before | {"scaler.discriminator": torch.tensor([2.0**40, 0])}, 0)
        engine.step()
        after = engine.state.snapshot()
    assert after["scaler.discriminator"][0] == 2.0**39
    assert torch.equal(after["network.head.weight"], before["network.head.weight"])
    assert all(tensor.isfinite().all() for tensor in after.values())


def test_preparing_leaves_the_state_as_it_was():
    with tiny_engine(prepare=False) as engine:
        before = engine.state.snapshot()
        engine.prepare()
        assert_same_tensors(engine.state.snapshot(), before)


@pytest.mark.parametrize(("own", "ramp"), [({}, 9), ({"train.ema_ramp": 4}, 4)])
@pytest.mark.parametrize("kernel", [False, True])
def test_the_average_follows_its_formula(own, ramp, kernel, device):
    overrides = PLAIN | own | {"train.ema": 0.3, "engine.triton_adam": kernel}
    with tiny_engine(overrides, device=device) as engine:
        expected = engine.state.snapshot()["network.generator.project.weight"]
        for step in range(6):
            engine.step()
            state = engine.state.snapshot()
            expected = expected.lerp(state["network.generator.project.weight"], max(0.7, ramp / (step + 1 + ramp)))
            torch.testing.assert_close(state["average.generator.project.weight"], expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("step", "balance", "lcnn"), [(0, 1, 1), (10, 0.1**0.5, 3), (20, 0.1, 5), (90, 0.1, 5)])
def test_the_schedules_weigh_the_terms(step, balance, lcnn):
    with tiny_engine(EVERY_TERM) as engine:
        engine.restore(engine.state.snapshot(), step)
        engine.step()
        d = {name.removeprefix("discriminator."): value for name, value in engine.take_statistics().items()}
    fixed = d["expert"] + d["fake"] + 0.01 * d["non_expert"] + 0.01 * d["sparsity"] + 0.5 * d["load"]
    scheduled = balance * 0.5 * d["balance"] + lcnn * (0.02 * d["lcnn_real"] + 0.03 * d["lcnn_fake"])
    assert d["loss"] == pytest.approx(fixed + scheduled, abs=1e-6)


def test_accumulation_gives_the_whole_batchs_gradient_apart_from_the_balance_term():
    def gradient(passes, beta):
        with tiny_engine(
            SMOOTH_MLP | {"train.accumulate": passes, "loss.beta_d": beta, "loss.beta_load": 0.0}
        ) as engine:
            phase = engine.recipe.phases[0]
            torch.manual_seed(0)
            engine.backpropagate(phase, phase.draw(torch.tensor(0)))
            return engine.recipe.networks["head"].weight.grad

    torch.testing.assert_close(gradient(4, 0.0), gradient(1, 0.0), rtol=0, atol=1e-6)
    assert not torch.allclose(gradient(4, 5.0), gradient(1, 5.0), rtol=0, atol=1e-4)


def test_a_non_finite_loss_is_named_by_its_step():
    with tiny_engine() as engine:
        losses(engine, 3)
        engine.step()
        engine.recipe.networks["head"].bias.data[0] = torch.nan
        for _ in range(4):
            engine.step()
        with pytest.raises(Diverged, match="at step 5, first in the discriminator phase, in its terms expert, fake"):
            engine.take_statistics()


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("paper-mnist", EVERY_TERM | {"loss.backend": "triton"}),
        ("mnist-labels", {"data.placement": "stream", "train.accumulate": 2}),
        ("mnist-gman", {"model.heads": 2}),
        *((preset, EVERYTHING) for preset in OTHER_MODELS),
    ],
)
def test_a_recorded_step_replays_exactly_and_never_waits_for_the_device(preset, overrides, monkeypatch):
    if "loss.backend" in overrides and torch.cuda.is_available():
        pytest.skip("needs TRITON_INTERPRET=1")
    monkeypatch.setattr(engine_module, "Capturer", TapeCapturer)
    monkeypatch.setattr("fastmcl.data.batches.INDEX_TABLE_STEPS", 4)
    with tiny_engine(overrides, preset) as engine:
        expected, expected_state = losses(engine, 6), engine.state.snapshot()
    with tiny_engine(overrides, preset, prepare=False) as unused:
        engine = Engine(
            unused.recipe, dataclasses.replace(unused.config, cuda_graph=True), seed=0, accumulate=unused.accumulate
        )
        for optimizer in engine.state.optimizers.values():
            for group in optimizer.param_groups:
                group["capturable"] = False  # PyTorch allows it on a card only.
        engine.prepare()
        monkeypatch.setattr(engine, "_run", None)
        assert torch.equal(losses(engine, 6), expected)
        assert_same_tensors(engine.state.snapshot(), expected_state)
