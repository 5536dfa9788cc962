"""Two real ranks, of which the second misbehaves."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from fastmcl.distributed.launch import launch
from fastmcl.runs.folder import RunFolder, step_of
from helpers import forked
from helpers.commands import settings, wait_until

RUN = RunFolder(Path("run"))


@pytest.fixture
def two_ranks(tiny):
    processes = []

    def start(second, *arguments, first=forked.with_a_short_timeout):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
        command = ["train", *tiny, "--out", "run", "--set", "train.log_every=1", *arguments]
        with Path("log").open("a") as log:
            for rank, function in enumerate((first, second)):
                processes.append(forked.forked(function, command, log.fileno(), job | {"RANK": str(rank)}))
        return processes

    yield start
    for process in processes:
        process.kill()


def said():
    return Path("log").read_text()


def test_a_rank_that_holds_the_gil_past_the_timeout_is_not_taken_for_dead(two_ranks):
    assert [*map(forked.ended, two_ranks(forked.holding_the_gil, "--steps", 2))] == [0, 0], said()


def test_a_rank_that_falls_silent_as_on_a_dead_node_is_found(two_ranks):
    first, second = two_ranks(forked.with_a_short_timeout, "--steps", 10**6)
    wait_until(RUN.metrics, timeout=60)
    os.kill(second.pid, signal.SIGSTOP)  # Its connections stay open, and nothing answers on them.
    assert forked.ended(first, 30) == 1 and "rank 0 lost another rank" in said()


def test_ranks_whose_weights_differ_stop_and_keep_the_good_checkpoint(two_ranks):
    every = settings({"train.checkpoint_every": 2, "train.keep_checkpoints": 1})
    ranks = two_ranks(forked.drifting_at_step_3, "--steps", 9, *every, first=forked.fastmcl_main)
    assert [*map(forked.ended, ranks)] == [1, 1]
    assert said().count("the ranks' weights differ at step 4, in the head") == 1
    assert [*map(step_of, RUN.checkpoints())] == [2] == [*map(step_of, RUN.snapshots())]


def test_one_rank_out_of_memory_says_so_and_ends_the_job(two_ranks):
    assert [*map(forked.ended, two_ranks(forked.out_of_memory, first=forked.fastmcl_main))] == [1, 2]
    assert "rank 1: there is not enough memory for the step" in said() and "Traceback" not in said()


@pytest.mark.parametrize(("handler", "status"), [("signal.SIG_DFL", 128 + signal.SIGUSR2), ("lambda *_: exit(75)", 75)])
def test_the_launcher_passes_a_signal_on_and_gives_75_only_for_a_rank_that_saved(handler, status):
    before = dict(os.environ)
    rank = f"import os, signal, time; signal.signal(signal.SIGUSR2, {handler}); "
    assert launch(1, ["-c", rank + "os.kill(os.getppid(), signal.SIGUSR2); time.sleep(30)"]) == status
    assert dict(os.environ) == before
    assert callable(signal.getsignal(signal.SIGUSR2))  # A repeated signal must not replace that status.


def test_a_job_that_finishes_leaves_the_launchers_handlers():
    before = [*map(signal.getsignal, range(1, 32))]
    assert launch(1, ["-c", ""]) == 0 and [*map(signal.getsignal, range(1, 32))] == before


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback device")
