"""Starting several ranks on this node, with torchrun's process manager.

torchrun's agent is left out, because it kills the ranks 30 seconds after a signal, whether or not they have saved.
"""

import logging
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from fastmcl.distributed.ranks import LAUNCHER_PID, threads_per_rank
from fastmcl.distributed.stopping import StopSignals
from fastmcl.errors import STOPPED_STATUS, FastmclError, UserError

HANDLED_BY_TORCH = "TORCHELASTIC_SIGNALS_TO_HANDLE"


def _environment(rank: int, ranks: int, port: int, threads: int) -> dict[str, str]:
    defaults = {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "OMP_NUM_THREADS": str(threads),
        LAUNCHER_PID: str(os.getpid()),
    }


def _start(arguments: list[str], environments: dict[int, dict[str, str]], logs: str) -> Any:
    before = os.environ.get(HANDLED_BY_TORCH)
    os.environ[HANDLED_BY_TORCH] = ""  # Or torch would replace our signal handlers with its own.
    try:
        by_rank = dict.fromkeys(environments, tuple(arguments))
        return start_processes("fastmcl", sys.executable, by_rank, environments, DefaultLogsSpecs(log_dir=logs))
    finally:
        del os.environ[HANDLED_BY_TORCH]
        if before is not None:
            os.environ[HANDLED_BY_TORCH] = before


def _wait(processes: Any, signals: StopSignals) -> dict[int, int]:
    """Pass a stop signal on, and wait as long as the ranks need. Return the failed ones' exit codes."""
    passed_on = False
    while (result := processes.wait(0)) is None:
        if signals.received is not None and not passed_on:
            passed_on = True
            for pid in processes.pids().values():
                with suppress(ProcessLookupError):
                    os.kill(pid, signals.received)
        time.sleep(0.05)
    return {rank: failure.exitcode for rank, failure in sorted(result.failures.items())}


def _ending(exit_code: int) -> str:
    return f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"


def launch(ranks: int, arguments: list[str], threads: int | None = None) -> int:
    """Run `python ARGUMENTS` as that many ranks, and return the job's exit status."""
    with ExitStack() as stack:
        logging.disable(logging.ERROR)  # torch logs every stop as a crash.
        stack.callback(logging.disable, logging.NOTSET)
        signals = stack.enter_context(closing(StopSignals()))
        signals.listen()
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        threads = threads or threads_per_rank(ranks)
        environments = {rank: _environment(rank, ranks, store.port, threads) for rank in range(ranks)}
        logs = stack.enter_context(tempfile.TemporaryDirectory())
        codes = _wait(stack.enter_context(closing(_start(arguments, environments, logs))), signals)
        if signals.received is not None:
            signals.hold_until_exit()
    if not codes:
        return 0
    for status in (STOPPED_STATUS, UserError.exit_status):  # A rank has already said why.
        if status in codes.values():
            return status
    if signals.received is not None and {-signals.received, 128 + signals.received} & {*codes.values()}:
        return 128 + signals.received  # It came before the first step, so there was nothing to save.
    raise FastmclError("; ".join(f"rank {rank} {_ending(code)}" for rank, code in codes.items()))
