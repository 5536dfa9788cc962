"""Two ranks against one process on the whole batch. The file also runs as each rank's program."""

import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from fastmcl import LossConfig, MCLHead, discriminator_loss
from fastmcl.loss.across_ranks import Replica
from fastmcl.loss.head_list import MCLHeadList

CASES = {
    "two experts": {"experts": 2},
    "summed": {"reduction": "sum"},
    "summed over the heads": {"reduction": "batchmean", "experts": 2},
    "no load": {"beta_load": 0.0},
    "labels": {},
    "fake labels": {},
}
BACKENDS = ("torch",) if torch.cuda.is_available() else ("torch", "triton")  # The ranks run on the CPU.


def results(case, backend, dtype, rank=0, ranks=1):
    rng = torch.Generator().manual_seed(0)
    real, fake = torch.randn(2, 12, 6, generator=rng)
    real[:6] += 1  # So that the ranks prefer different heads.
    weight, labels = torch.randn(4, 6, generator=rng).to(dtype).requires_grad_(), torch.arange(12) % 3
    real, fake = (x.to(dtype).chunk(ranks)[rank].requires_grad_() for x in (real, fake))
    output = discriminator_loss(
        real, fake, weight, None, LossConfig(**{"tau": 0.5, "beta_load": 3.0, **CASES[case]}),
        balance_scale=0.25, labels=labels.chunk(ranks)[rank] if "labels" in case else None,
        fake_labels=labels.flip(0).chunk(ranks)[rank] if case == "fake labels" else None,
        group=dist.group.WORLD if ranks > 1 else None, backend=backend,
    )  # fmt: skip
    output.loss.backward()
    return {"loss": output.loss.detach(), **output.terms, "real": real.grad, "weight": weight.grad}


def list_results(backend, dtype, rank=0, ranks=1):
    """Both sides' gradients on two maps, with given experts. The second rank starts from other weights."""
    rng, config = torch.Generator().manual_seed(0), LossConfig(tau=0.5)
    maps = [torch.randn(8, *shape, generator=rng).to(dtype).chunk(ranks)[rank] for shape in ((6,), (5, 3))]
    labels = (torch.arange(8) % 3).chunk(ranks)[rank]
    torch.manual_seed(rank)
    heads = MCLHeadList(MCLHead(x.shape[1], 4, config, backend=backend, patches=True) for x in maps).to(dtype)
    first = heads.discriminator_loss(maps, [-x for x in maps], fake_labels=labels)
    second = heads.generator_loss(maps, labels=labels)
    (first.loss + 2 * second.loss).backward()
    return [x.float() for x in (*heads.buffers(), *(parameter.grad for parameter in heads.parameters()))]


def test_a_head_lets_go_of_a_destroyed_group(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        group, layer = dist.new_group(), torch.nn.Linear(2, 1)
        Replica().average_gradients(layer, group)
        held = weakref.ref(group)
        dist.destroy_process_group(group)
        del group
        assert held() is None
        with pytest.raises(RuntimeError, match="has been destroyed"):
            layer(torch.ones(2)).backward()
    finally:
        dist.destroy_process_group()


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        found = {(case, name): results(case, name, torch.float32, rank, 2) for case in CASES for name in BACKENDS}
        if rank == 0:  # A collective in here would have no partner.
            MCLHead(6, 4).overfitting_signal(torch.ones(3, 6), torch.zeros(3, 6))
    found |= {("list", name): list_results(name, torch.float32, rank, 2) for name in BACKENDS}
    torch.save({**found, "collectives": gather.call_count}, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    processes = [subprocess.Popen([sys.executable, __file__, str(rank), folder]) for rank in range(2)]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


pytestmark = pytest.mark.xdist_group("op across ranks")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_the_ranks_mean_is_the_whole_batchs_loss_and_gradient(ranks, case, backend):
    exact, (first, second) = results(case, "torch", torch.float64), (rank[case, backend] for rank in ranks)
    found = {name: (first[name] + second[name]) / 2 for name in ("loss", "weight")}
    found |= {"real": torch.cat([first["real"], second["real"]]) / 2}
    for name in ("load", "balance"):
        assert first[name] == second[name]
        found[name] = first[name]
    torch.testing.assert_close(found, {name: exact[name].float() for name in found}, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_list_of_heads_has_the_whole_batchs_shares_and_gradients_on_each_rank(ranks, backend):
    for rank in ranks:
        torch.testing.assert_close(rank["list", backend], list_results("torch", torch.float64), rtol=1e-5, atol=1e-5)


def test_each_loss_makes_one_collective(ranks):
    assert [rank["collectives"] for rank in ranks] == [len(CASES) * len(BACKENDS)] * 2


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
