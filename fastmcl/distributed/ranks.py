"""The processes of one job: how they agree, and how they notice that one has gone."""

import atexit
import functools
import json
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fastmcl.device import collective_backend, usable_cores
from fastmcl.distributed.heartbeat import Heartbeat
from fastmcl.errors import FastmclError, UserError

LAUNCHER_PID = "FASTMCL_LAUNCHER_PID"
PATIENCE = timedelta(days=14)
"""Ranks wait for one another's decoding and scoring as long as it takes. The heartbeat is what finds a dead one."""
SECONDS_TO_SAVE_ALONE = 600


def launched_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def is_first_rank() -> bool:
    return not launched_by_torchrun() or os.environ["RANK"] == "0"


def threads_per_rank(ranks: int) -> int:
    return int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // ranks))


def _new_group(backend: str, timeout: timedelta) -> dist.ProcessGroup:
    group: Any = dist.new_group(backend=backend, timeout=timeout)
    return group


def _abandon(message: str, status: int = 1) -> NoReturn:
    """Exit at once. The main thread may be stuck in a collective, and a normal exit would wait for it."""

    def say() -> None:
        with suppress(OSError):
            os.write(2, f"{message}\n".encode(errors="backslashreplace"))

    saying = threading.Thread(target=say, daemon=True)  # A full pipe must not keep the rank alive.
    saying.start()
    saying.join(1)
    os._exit(status)


def _stop_with_launcher() -> None:
    """torchrun's ranks outlive it, and would train on with nobody to stop them. They save and exit instead."""
    launcher = int(os.environ.get(LAUNCHER_PID, os.getppid()))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SECONDS_TO_SAVE_ALONE)
        _abandon(f"error: rank {os.environ['RANK']} exits because its launcher has gone")

    threading.Thread(target=watch, daemon=True).start()


def _leave_job() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _join_job() -> None:
    """Once a process, and until it exits: a script may train several times, and torch cannot join a job twice."""
    if "TORCHELASTIC_RUN_ID" in os.environ or LAUNCHER_PID in os.environ:
        _stop_with_launcher()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
        atexit.register(_leave_job)


class Ranks:
    """A lone process is a job of one rank, with no process group."""

    def __init__(self, control: dist.ProcessGroup | None = None) -> None:
        self._control = control
        self._groups = [] if control is None else [control]
        self.rank, self.count = (0, 1) if control is None else (dist.get_rank(), dist.get_world_size())
        self.local_rank = None if control is None else int(os.environ.get("LOCAL_RANK", "0"))
        self.is_first = self.rank == 0

    @staticmethod
    @contextmanager
    def joined() -> Iterator["Ranks"]:
        """Inside the block, raise a FastmclError only through `together` or `alone`, or on every rank alike."""
        if not launched_by_torchrun():
            yield Ranks()
            return
        _join_job()
        ranks, heartbeat = Ranks(_new_group("gloo", PATIENCE)), None
        if ranks.count > 1:
            heartbeat = Heartbeat(ranks._own_group("gloo"), PATIENCE, lambda loss: _abandon(f"error: {loss}"))
        try:
            try:
                yield ranks
            except FastmclError:
                ranks.greatest(0)
                raise
            ranks.greatest(0)  # A launcher ends every rank once one has exited, so none leaves early.
        except FastmclError:
            raise
        except KeyboardInterrupt:
            _abandon(f"rank {ranks.rank} was interrupted before its first step", 128 + signal.SIGINT)
        except Exception:
            time.sleep(1)  # If another rank's death caused this, the heartbeat says so more plainly.
            _abandon(f"rank {ranks.rank} failed:\n{traceback.format_exc()}")
        finally:
            if heartbeat is not None:
                heartbeat.stop()
            for group in reversed(ranks._groups):
                dist.destroy_process_group(group)

    def _own_group(self, backend: str) -> dist.ProcessGroup:
        self._groups.append(_new_group(backend, PATIENCE))
        return self._groups[-1]

    def gradient_group(self, device: torch.device) -> dist.ProcessGroup | None:
        if self._control is None:
            return None
        return self._own_group(collective_backend(device))

    def greatest(self, *values: float) -> list[float]:
        """Through the host, so that no rank waits for its device."""
        if self._control is None:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._control)
        return tensor.tolist()

    def share_bytes(self, content: bytes, source: int = 0) -> bytes:
        """The source rank's bytes, on every rank. torch's own object broadcast would unpickle them."""
        if self._control is None:
            return content
        (length,) = self.greatest(len(content) if self.rank == source else 0)
        buffer = bytearray(content if self.rank == source else int(length))
        if length:
            view: Tensor = torch.frombuffer(buffer, dtype=torch.uint8)
            dist.broadcast(view, source, group=self._control)
        return bytes(buffer)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a block with collectives in it, where the other ranks cannot be told of a failure: it ends the job."""
        try:
            yield
        except FastmclError as error:
            if self.count == 1:
                raise
            _abandon(f"error: rank {self.rank}: {error}", error.exit_status)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for every rank to finish the block. If one fails in a way that can be explained, all do."""
        if self._control is None:
            yield
            return
        failure = b""
        try:
            yield
        except FastmclError as error:
            message = str(error) if self.is_first else f"rank {self.rank}: {error}"
            failure = json.dumps([error.exit_status, message]).encode()
        (first_failed,) = self.greatest(-self.rank if failure else -self.count)
        if -first_failed < self.count:
            status, message = json.loads(self.share_bytes(failure, int(-first_failed)))
            raise UserError(message) if status == UserError.exit_status else FastmclError(message)
