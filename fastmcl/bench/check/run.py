"""Every check, in order."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from fastmcl.bench.check.finding import Finding
from fastmcl.bench.check.kernels import check_kernels
from fastmcl.bench.check.step import check_step
from fastmcl.bench.machine import describe_machine
from fastmcl.bench.on_ranks import on_ranks
from fastmcl.config import Config
from fastmcl.config.load import with_settings
from fastmcl.device import choose_device
from fastmcl.distributed.agreement import differing_networks
from fastmcl.distributed.ranks import Ranks
from fastmcl.engine.config import EngineConfig
from fastmcl.engine.engine import Engine
from fastmcl.training.assemble import check_batches, engine_config_for

AGREEMENT = "ranks in agreement"
LEAST_STEPS = 10


def _differing_after_steps(engine: Engine, ranks: Ranks) -> list[str]:
    for _ in range(max(LEAST_STEPS, engine.recipe.cycle + 1)):
        engine.step()
    return differing_networks(engine.state.networks, ranks)


def _check_ranks(config: Config, cuda_graph: bool, ranks: int, note: Callable[[str], None]) -> Finding:
    if ranks == 1:
        return Finding(AGREEMENT, remark="one rank; see --nproc")
    note(f"training a few steps on {ranks} ranks")
    differing, remedy = on_ranks(_differing_after_steps, config, ranks), "--nproc 1"
    if differing and cuda_graph:
        note("a mismatch; trying engine.cuda_graph=false")
        if not on_ranks(_differing_after_steps, with_settings(config, {"engine.cuda_graph": False}), ranks):
            remedy = "engine.cuda_graph=false"
    return Finding(AGREEMENT, len(differing), 0, ", ".join(differing) or "bit for bit", remedy)


def _findings(
    config: Config, engine_config: EngineConfig, ranks: int, note: Callable[[str], None]
) -> Iterator[Finding]:
    note("checking the kernels")
    yield from check_kernels(config, engine_config)
    yield from check_step(config, engine_config.device, ranks, note)
    yield _check_ranks(config, engine_config.cuda_graph, ranks, note)


def _as_json(finding: Finding) -> dict[str, Any]:
    entry = dataclasses.asdict(finding) | {"failed": finding.failed, "remedy": finding.remedy if finding.failed else ""}
    return entry | ({"error": "not finite"} if finding.error == math.inf else {})


def run_checks(config: Config, ranks: int, note: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yields the results so far, whose "passed" is None until the last. The step is checked at one rank's batch."""
    device = choose_device(config.engine.device)
    machine, engine_config = describe_machine(device), engine_config_for(config, device)
    note(", ".join(f"{name} {value}" for name, value in machine.items() if value is not None))
    for line in (f"engine: {engine_config.describe()}", *engine_config.notes):
        note(line)
    check_batches(config, ranks)
    if ranks > 1:
        choose_device(config.engine.device, ranks - 1)

    checks: list[dict[str, Any]] = []
    results = {"machine": machine, "engine": engine_config.describe(), "ranks": ranks, "passed": None, "checks": checks}
    for finding in _findings(config, engine_config, ranks, note):
        checks.append(_as_json(finding))
        yield results
    yield results | {"passed": not any(check["failed"] for check in checks)}
