"""The tuned path itself, which only a card can run."""

import pytest
import torch
import torch.distributed as dist

from fastmcl.runs.folder import RunFolder
from helpers.commands import last_checkpoint, settings
from helpers.engines import EVERYTHING, NO_KERNELS, OTHER_MODELS, PLAIN, losses, tiny_engine, tiny_losses

pytestmark = pytest.mark.gpu


def test_the_defaults_are_the_tuned_path_and_follow_the_plain_one():
    plain = tiny_losses(8, PLAIN | NO_KERNELS, device="cuda")
    with tiny_engine(device="cuda") as engine:
        config = engine.config
        assert (
            config.triton
            and config.triton_norm
            and config.triton_adam
            and config.compile
            and config.cuda_graph
            and config.precision != "fp32"
        )
        torch.testing.assert_close(losses(engine, 8), plain, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("placement", ["device", "stream"])
def test_the_graph_replays_the_eager_step_with_no_synchronisation(precision, placement):
    overrides = PLAIN | {"engine.precision": precision, "engine.deterministic": True, "data.placement": placement}
    eager = tiny_losses(8, overrides, device="cuda")
    with tiny_engine(overrides | {"engine.cuda_graph": True}, device="cuda") as engine:
        torch.testing.assert_close(losses(engine, 8), eager, rtol=1e-3, atol=1e-3)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(600):
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("graph", [False, True])
def test_a_one_rank_nccl_group_changes_nothing(graph, tmp_path):
    alone = tiny_losses(6, PLAIN, device="cuda")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        grouped = tiny_losses(6, PLAIN | {"engine.cuda_graph": graph}, device="cuda", group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(grouped, alone, rtol=1e-3, atol=1e-3)


def test_a_deterministic_resume_is_bit_exact_and_opens_on_a_cpu(fastmcl, tiny, tmp_path):
    train = ["train", *tiny, "--device", "cuda", *settings({"engine.deterministic": True})]
    fastmcl(*train, "--out", "whole", "--steps", 12)
    fastmcl(*train, "--out", "halves", "--steps", 6)
    assert "not bit-exact" not in fastmcl(*train, "--resume", "halves", "--steps", 12).err
    assert last_checkpoint(tmp_path / "whole").read_bytes() == last_checkpoint(tmp_path / "halves").read_bytes()
    assert RunFolder(tmp_path / "whole").metrics()[-1]["nvml_card_mib"] > 0
    assert "not bit-exact" in fastmcl("train", "--resume", "halves", "--steps", 14, "--device", "cpu").err


@pytest.mark.parametrize("preset", OTHER_MODELS)
def test_every_model_is_compiled_and_captured_with_its_lazy_phases(preset):
    overrides = EVERYTHING | {"engine.precision": "bf16", "engine.deterministic": True}
    graphed, eager = (tiny_losses(6, overrides | {"engine.cuda_graph": on}, preset, "cuda") for on in (True, False))
    torch.testing.assert_close(graphed, eager, rtol=1e-3, atol=1e-3)
