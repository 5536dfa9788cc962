"""Calling a function on several ranks, each with its engine on random data. Run as a module, it is one of them."""

import json
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastmcl import plugins
from fastmcl.bench.workload import prepared_engine
from fastmcl.config import Config
from fastmcl.config.resolve import build_config
from fastmcl.device import choose_device, make_current
from fastmcl.distributed.ranks import Ranks
from fastmcl.errors import FastmclError


def on_ranks(
    function: Callable[..., Any], config: Config, ranks: int, *arguments: Any, threads: int | None = None
) -> Any:
    """What `function(engine, ranks, *arguments)` returns on the first rank. It and the arguments must suit JSON."""
    from fastmcl.distributed.launch import launch  # torchrun takes a while to import.

    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        job = [f"{function.__module__}:{function.__name__}", arguments, config.flat(), plugins.loaded, str(out)]
        if launch(ranks, ["-m", __name__, json.dumps(job)], threads):
            raise FastmclError("the ranks were stopped")
        return json.loads(out.read_bytes())


def _be_a_rank(function: str, arguments: list[Any], settings: dict[str, Any], loaded: list[str], out: str) -> None:
    for name in loaded:
        plugins.load_plugin(name)
    config = build_config(settings)
    with Ranks.joined() as ranks:
        device = choose_device(config.engine.device, ranks.local_rank)
        make_current(device)
        group = ranks.gradient_group(device) if ranks.count > 1 else None  # As `train` runs on one GPU.
        with prepared_engine(config, device, group) as engine:
            result = pkgutil.resolve_name(function)(engine, ranks, *arguments)
        if ranks.is_first:
            Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    _be_a_rank(*json.loads(sys.argv[1]))
