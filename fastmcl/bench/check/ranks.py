"""Whether several ranks keep the same weights. Run as a module, it is one of the ranks."""

import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from fastmcl import plugins
from fastmcl.bench.check.finding import Finding
from fastmcl.bench.random_data import random_samples
from fastmcl.config import Config
from fastmcl.config_files import build_config
from fastmcl.device import choose_device
from fastmcl.distributed.agreement import differing_networks
from fastmcl.distributed.ranks import Ranks
from fastmcl.engine.config import EngineConfig
from fastmcl.errors import FastmclError
from fastmcl.training.assemble import build_engine, small_set_recipe
from fastmcl.training.tuning import decide_tuning

NAME = "ranks in agreement"
LEAST_STEPS = 10


def _train_as_a_rank(config: Config, out: Path) -> None:
    with Ranks.joined() as ranks:
        tuning = decide_tuning(config, choose_device(config.engine.device, ranks.local_rank))
        with tuning.applied():
            group = ranks.gradient_group(tuning.device)
            engine = build_engine(
                config, small_set_recipe(config, random_samples(config), tuning, group), tuning, group
            )
            engine.prepare()
            for _ in range(max(LEAST_STEPS, engine.recipe.cycle + 1)):
                engine.step()
            differing = differing_networks(engine.state.networks, ranks)
            engine.close()
        if ranks.is_first:
            out.write_text(json.dumps(differing))


def _differing_networks(config: Config, ranks: int) -> list[str]:
    from fastmcl.distributed.launch import launch  # torchrun takes a while to import.

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        if launch(ranks, ["-m", __name__, json.dumps(config.flat()), str(out), *plugins.loaded]):
            raise FastmclError("the check was stopped")
        return json.loads(out.read_bytes())


def check_ranks(config: Config, tuning: EngineConfig, ranks: int, note: Callable[[str], None]) -> Finding:
    if ranks == 1:
        return Finding(NAME, remark="one rank; see --nproc")
    note(f"training a few steps on {ranks} ranks")
    differing, remedy = _differing_networks(config, ranks), "--nproc 1"
    if differing and tuning.cuda_graph:
        note("a mismatch; trying engine.cuda_graph=false")
        if not _differing_networks(build_config(config.flat() | {"engine.cuda_graph": False}), ranks):
            remedy = "engine.cuda_graph=false"
    return Finding(NAME, len(differing), 0, ", ".join(differing) or "bit for bit", remedy)


if __name__ == "__main__":
    for name in sys.argv[3:]:
        plugins.load_plugin(name)
    _train_as_a_rank(build_config(json.loads(sys.argv[1])), Path(sys.argv[2]))
