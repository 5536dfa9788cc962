import os
from pathlib import Path

import pytest
import torch

from helpers import two_ranks
from helpers.commands import TORCHRUN, finish, start
from helpers.engines import OTHER_MODELS, assert_same_tensors

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two ranks")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "1"}
    finish(start(*TORCHRUN, "--nproc-per-node=2", "-m", "helpers.two_ranks", folder, env=environment))
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_within_1e5(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert (found[name] - value).abs().max() <= 1e-5 * value.abs().max(), name


@pytest.mark.parametrize("case", two_ranks.GRADIENT_CASES)
def test_two_ranks_give_one_processs_gradients(ranks, case):
    expected = two_ranks.gradients(two_ranks.GRADIENT_CASES[case] | {"loss.backend": "torch", "engine.compile": False})
    assert_same_tensors(ranks[0][case], ranks[1][case])
    assert_within_1e5(ranks[0][case], expected)


@pytest.mark.parametrize("case", ["head inside DDP", "head outside DDP"])
def test_a_users_head_cannot_diverge(ranks, case):
    for rank in ranks:
        assert_within_1e5(rank[case], two_ranks.head_gradients())


@pytest.mark.parametrize(
    "case",
    [
        "bf16",
        "fp16",
        "gman",
        "compiled with classes",
        "every kernel",
        "traced penalties",
        "orthogonalised",
        *OTHER_MODELS,
    ],
)
def test_weights_stay_identical_while_data_noise_and_batch_norm_statistics_differ(ranks, case):
    (first, first_drawn), (second, second_drawn) = (rank[case] for rank in ranks)
    different = {name for name in first if not torch.equal(first[name], second[name])}
    assert different == {name for name in first if name.endswith(("running_mean", "running_var"))}
    assert not any(map(torch.equal, first_drawn, second_drawn))


def test_mode_seeking_takes_its_means_over_all_ranks(ranks):
    torch.testing.assert_close(sum(rank["mode seeking"] for rank in ranks) / 2, two_ranks.mode_seeking_gradient())
