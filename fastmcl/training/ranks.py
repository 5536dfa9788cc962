"""The processes of one job: how they agree, and how they notice that one has gone."""

import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from fastmcl.data.decode import usable_cores
from fastmcl.errors import FastmclError

LAUNCHER_PID = "FASTMCL_LAUNCHER_PID"
PATIENCE = timedelta(days=14)
"""Ranks wait for one another's decoding and scoring as long as it takes. The heartbeat is what finds a dead one."""
HEARTBEAT_TIMEOUT = timedelta(seconds=40)
HEARTBEAT_SECONDS = 0.25


def launched_by_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ


def threads_per_rank(ranks: int) -> int:
    return int(os.environ.get("OMP_NUM_THREADS") or max(1, usable_cores() // ranks))


def _new_group(backend: str, timeout: timedelta) -> dist.ProcessGroup:
    group: Any = dist.new_group(backend=backend, timeout=timeout)
    return group


def _abandon(message: str) -> NoReturn:
    """Exit at once. The main thread may be stuck in a collective, and a normal exit would wait for it."""
    try:
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
    finally:
        os._exit(1)


class _Heartbeat(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.leaving = False
        self._group = _new_group("gloo", HEARTBEAT_TIMEOUT)

    def run(self) -> None:
        while True:
            all_leaving = torch.tensor(int(self.leaving))
            try:
                dist.all_reduce(all_leaving, dist.ReduceOp.MIN, group=self._group)
            except RuntimeError as error:
                cause = str(error).splitlines()[0].rpartition("] [")[2]
                _abandon(f"error: rank {dist.get_rank()} lost another rank, which died or stalled: {cause}")
            if all_leaving:
                return
            time.sleep(HEARTBEAT_SECONDS)


def _exit_with_launcher() -> None:
    """torchrun's ranks outlive a `kill -9` of it, and would go on holding the run's lock."""
    launcher = int(os.environ.get(LAUNCHER_PID, os.getppid()))

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        _abandon(f"error: rank {os.environ['RANK']} exits because its launcher has gone")

    threading.Thread(target=watch, daemon=True).start()


class Ranks:
    """A lone process is a job of one rank, with no process group."""

    def __init__(self, control: dist.ProcessGroup | None = None) -> None:
        self._control = control
        self.rank, self.count = (0, 1) if control is None else (dist.get_rank(), dist.get_world_size())
        self.local_rank = None if control is None else int(os.environ.get("LOCAL_RANK", "0"))
        self.is_first = self.rank == 0

    @staticmethod
    @contextmanager
    def joined() -> Iterator["Ranks"]:
        """Inside the block, raise a FastmclError only through `together`, or on every rank alike."""
        if not launched_by_torchrun():
            yield Ranks()
            return
        if "TORCHELASTIC_RUN_ID" in os.environ:
            _exit_with_launcher()
        dist.init_process_group("gloo")
        heartbeat = _Heartbeat()
        ranks = Ranks(_new_group("gloo", PATIENCE))
        heartbeat.start()
        try:
            yield ranks
        except FastmclError:
            raise
        except KeyboardInterrupt:
            _abandon(f"rank {ranks.rank} was interrupted before its first step")
        except Exception:
            # If another rank's death caused this, the heartbeat says so more plainly.
            time.sleep(4 * HEARTBEAT_SECONDS)
            _abandon(f"rank {ranks.rank} failed:\n{traceback.format_exc()}")
        finally:
            heartbeat.leaving = True
            heartbeat.join()
            dist.destroy_process_group()

    def gradient_group(self, device: torch.device) -> dist.ProcessGroup | None:
        if self._control is None:
            return None
        return _new_group("nccl" if device.type == "cuda" else "gloo", PATIENCE)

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
    def together(self) -> Iterator[None]:
        """Wait for every rank to finish the block. If one fails in a way that can be explained, all do."""
        if self._control is None:
            yield
            return
        failure = b""
        try:
            yield
        except FastmclError as error:
            failure = json.dumps([error.exit_status, f"rank {self.rank}: " * (not self.is_first) + str(error)]).encode()
        (first_failed,) = self.greatest(-self.rank if failure else -self.count)
        if -first_failed < self.count:
            status, message = json.loads(self.share_bytes(failure, int(-first_failed)))
            shared = FastmclError(message)
            shared.exit_status = status
            raise shared
