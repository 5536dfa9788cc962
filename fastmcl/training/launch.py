"""Starting several ranks on this node, through torchrun's launcher."""

import logging
import os
import signal
import sys
import tempfile
import uuid

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from fastmcl.errors import STOPPED_STATUS, FastmclError, UserError
from fastmcl.training.ranks import LAUNCHER_PID, threads_per_rank


def _ending(exit_code: int) -> str:
    return f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"


def launch(ranks: int, arguments: list[str], threads: int | None = None) -> int:
    """Run `python ARGUMENTS` as that many ranks, and return the job's exit status."""
    environment = os.environ.copy()  # Restored below, or a later job would watch this launcher in place of its own.
    os.environ.update({LAUNCHER_PID: str(os.getpid()), "OMP_NUM_THREADS": str(threads or threads_per_rank(ranks))})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    logging.disable(logging.ERROR)  # The launcher logs every stop as a crash.
    try:
        with tempfile.TemporaryDirectory() as logs:
            config = LaunchConfig(
                min_nodes=1,
                max_nodes=1,
                nproc_per_node=ranks,
                logs_specs=DefaultLogsSpecs(log_dir=logs),
                run_id=uuid.uuid4().hex,
                rdzv_backend="c10d",
                rdzv_endpoint="127.0.0.1:0",
                local_addr="127.0.0.1",
                max_restarts=0,
                signals_to_handle="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
            )
            elastic_launch(config, sys.executable)(*arguments)
    except SignalException:
        return STOPPED_STATUS
    except ChildFailedError as error:
        codes = {rank: failure.exitcode for rank, failure in sorted(error.failures.items())}
        for status in (STOPPED_STATUS, UserError.exit_status):  # The first rank has already said why.
            if status in codes.values():
                return status
        raise FastmclError("; ".join(f"rank {rank} {_ending(code)}" for rank, code in codes.items())) from error
    finally:
        logging.disable(logging.NOTSET)
        os.environ.clear()
        os.environ.update(environment)
    return 0
