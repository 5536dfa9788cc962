"""Signals, kills, locks and launchers, with real processes."""

import fcntl
import json
import os
import pty
import random
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from fastmcl.errors import STOPPED_STATUS
from fastmcl.runs.checkpoint import Checkpoint
from fastmcl.runs.folder import RunFolder
from helpers.commands import FASTMCL, TORCHRUN, finish, last_checkpoint, settings, start, wait_until
from helpers.forked import ended, fastmcl_main, forked

RUN = RunFolder(Path("run"))
ENDLESS = ["--resume", "run", "--steps", 10**6, "--set", "train.log_every=1"]


def last_logged():
    return max((record["step"] for record in RUN.metrics()), default=0)


def logged_steps():
    return [json.loads(line)["step"] for line in RUN.metrics_file.read_text().splitlines()]


def started(*command, **options):
    process, before = start(*command, **options), last_logged()
    wait_until(lambda: last_logged() > before + 1, process)
    return process


def children(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sorted(int(pid) for task in tasks for pid in (task / "children").read_text().split())


def test_twenty_kills_at_random_moments_lose_nothing(tiny, tmp_path):
    every = settings({"train.checkpoint_every": 2, "train.log_every": 1, "train.sample_every": 5})

    def job(folder, steps):
        return forked(fastmcl_main, ["train", *tiny, *every, "--resume", folder, "--steps", steps])

    rng = random.Random(0)
    for kill in range(20):
        process, before = job("run", 10**6), last_logged()
        while kill % 4 and last_logged() <= before:  # Every fourth falls in the start-up.
            assert process.is_alive()
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        assert all(Checkpoint.load(path).step for path in RUN.checkpoints())

    steps = last_logged() + 3
    for folder in ("run", "whole"):
        process = job(folder, steps)
        process.join()
        assert process.exitcode == 0
    assert last_checkpoint(RUN.path).read_bytes() == last_checkpoint(Path("whole")).read_bytes()
    assert logged_steps() == list(range(1, steps + 1)) and not list(RUN.path.glob("**/*.partial"))


def test_a_second_run_is_kept_out_and_a_storm_of_signals_still_gives_status_75(fastmcl, tiny):
    process = started(*FASTMCL, "train", *tiny, *ENDLESS, "--set", "train.log_every=10")
    assert "another run is writing to run" in fastmcl("train", *tiny, *ENDLESS, status=2).err
    while process.poll() is None:
        process.terminate()
        time.sleep(0.002)
    out = finish(process, STOPPED_STATUS).out
    step = Checkpoint.load(last_checkpoint(RUN.path)).step
    assert f"stopped by SIGTERM and saved at step {step};" in out and step == last_logged()


def dead_pipe():
    ours, theirs = os.pipe()
    return ours, theirs, signal.SIGINT


def full_pipe():
    ours, theirs = os.pipe()
    fcntl.fcntl(theirs, fcntl.F_SETPIPE_SZ, 4096)
    os.write(theirs, bytes(4096))
    return ours, theirs, signal.SIGTERM


def closed_terminal():
    return *pty.openpty(), signal.SIGHUP


@pytest.mark.parametrize("output", [dead_pipe, full_pipe, closed_terminal])
def test_training_outlives_its_output_and_a_signal_then_saves(tiny, output):
    ours, theirs, number = output()
    process = forked(fastmcl_main, ["train", *tiny, *ENDLESS], output=theirs, environment={"TERM": "xterm"})
    os.close(theirs)
    with ExitStack() as stack:
        stack.callback(process.kill)
        wait_until(lambda: last_logged() > 1 or process.exitcode is not None, timeout=60)
        assert process.is_alive(), os.read(ours, 10**5).decode()
        if output is full_pipe:
            stack.callback(os.close, ours)
        else:
            os.close(ours)
        before = last_logged()
        wait_until(lambda: last_logged() > before + 30, timeout=60)
        os.kill(process.pid, number)
        assert ended(process) == STOPPED_STATUS
    assert Checkpoint.load(last_checkpoint(RUN.path)).step == last_logged()


@pytest.mark.slow
def test_two_ranks_stop_together_and_resume_bit_for_bit(fastmcl, tiny):
    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    os.kill(children(launcher)[-1], signal.SIGUSR1)  # The second rank alone hears it.
    out = finish(launcher, STOPPED_STATUS).out
    assert "or 4 + 6 per rank on 2 ranks" in out and "too small a batch per rank" in out and out.count("device ") == 1

    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    for _ in range(3):
        launcher.send_signal(signal.SIGHUP)
        time.sleep(0.01)
    assert "stopped by SIGHUP" in finish(launcher, STOPPED_STATUS).out

    steps = last_logged() + 3
    for folder in ("run", "whole"):
        command = ["-m", "fastmcl", "train", *tiny, *ENDLESS, "--resume", folder, "--steps", steps, "--profile"]
        result = finish(start(*TORCHRUN, "--nproc-per-node=2", *command))
        assert "not bit-exact" not in result.err
        assert float(re.search(r"communication, within the above +([\d.]+)", result.out)[1]) > 0
    assert last_checkpoint(RUN.path).read_bytes() == last_checkpoint(Path("whole")).read_bytes()
    assert logged_steps() == list(range(1, steps + 1))
    assert "not bit-exact: ranks 2 → 1" in fastmcl("train", "--resume", "run", "--steps", steps + 1).err


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_a_dead_launchers_ranks_save(fastmcl, tiny):
    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    os.kill(children(launcher)[-1], signal.SIGKILL)
    assert "rank 1 was killed by SIGKILL" in finish(launcher, 1, timeout=60).err

    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    launcher.kill()
    out = finish(launcher, -signal.SIGKILL, timeout=60).out
    assert f"saved at step {last_logged()};" in out
    assert (
        f"resuming from step {last_logged()}" in fastmcl("train", "--resume", "run", "--steps", last_logged() + 1).out
    )


@pytest.mark.slow
def test_a_node_that_dies_ends_the_other_which_alone_writes(tiny, tmp_path):
    """Two ranks with no launcher and no folder in common, as on two nodes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    Path("elsewhere").mkdir()
    second = start(*FASTMCL, "train", *tiny, *ENDLESS, env=job | {"RANK": "1"}, cwd="elsewhere")
    first = started(*FASTMCL, "train", *tiny, *ENDLESS, env=job | {"RANK": "0"})
    second.kill()
    assert "rank 0 lost another rank" in finish(first, 1, timeout=60).err
    assert finish(second, -signal.SIGKILL).out == "" and not list(Path("elsewhere").iterdir())


@pytest.mark.slow
def test_a_mistake_that_the_ranks_find_is_said_once(tiny):
    Path("empty").mkdir()
    err = finish(start(*FASTMCL, "train", *tiny, "--data", "empty", "--out", "run", "--nproc", 2), 2).err
    assert err.count("holds no images") == 1 and "Traceback" not in err and not RUN.path.exists()


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
