"""Signals, kills, locks and launchers, with real processes."""

import json
import multiprocessing
import os
import random
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from fastmcl.cli.app import main
from fastmcl.errors import STOPPED_STATUS
from fastmcl.training.checkpoint import Checkpoint
from fastmcl.training.run_folder import RunFolder
from helpers.commands import FASTMCL, TORCHRUN, finish, last_checkpoint, settings, start, wait_until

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
    # Forked from a server that has done the imports, so that the kills fall in fastmcl's own work.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastmcl.cli.app", "torch._dynamo"])
    every = settings({"train.checkpoint_every": 2, "train.log_every": 1, "train.sample_every": 5})

    def job(folder, steps):
        sys.argv[:], before = (
            ["fastmcl", "train", *map(str, [*tiny, *every, "--resume", folder, "--steps", steps])],
            sys.argv[:],
        )
        process = context.Process(target=main)
        process.start()
        sys.argv[:] = before
        return process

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


def test_each_signal_saves_and_a_second_run_is_kept_out(fastmcl, tiny):
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        process = started(*FASTMCL, "train", *tiny, *ENDLESS, "--set", "train.log_every=10")
        if number == signal.SIGINT:
            assert "another run is writing to run" in fastmcl("train", *tiny, *ENDLESS, status=2).err
        process.send_signal(number)
        out = finish(process, STOPPED_STATUS).out
        step = Checkpoint.load(last_checkpoint(RUN.path)).step
        assert f"stopped by {number.name} and saved at step {step};" in out and step == last_logged()


def test_two_ranks_stop_together_and_resume_bit_for_bit(fastmcl, tiny):
    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    os.kill(children(launcher)[-1], signal.SIGUSR1)  # The second rank alone hears it.
    out = finish(launcher, STOPPED_STATUS).out
    assert "or 4 + 6 per rank on 2 ranks" in out and "too small a batch per rank" in out and out.count("device ") == 1

    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    launcher.terminate()
    assert "stopped by SIGTERM" in finish(launcher, STOPPED_STATUS).out

    steps = last_logged() + 3
    for folder in ("run", "whole"):
        command = ["-m", "fastmcl", "train", *tiny, *ENDLESS, "--resume", folder, "--steps", steps, "--profile"]
        result = finish(start(*TORCHRUN, "--nproc-per-node=2", *command))
        assert "not bit-exact" not in result.err
        assert float(re.search(r"communication, within the above +([\d.]+)", result.out)[1]) > 0
    assert last_checkpoint(RUN.path).read_bytes() == last_checkpoint(Path("whole")).read_bytes()
    assert logged_steps() == list(range(1, steps + 1))
    assert "not bit-exact: ranks 2 → 1" in fastmcl("train", "--resume", "run", "--steps", steps + 1).err


def test_a_dead_rank_ends_the_job_and_a_dead_launcher_frees_the_lock(fastmcl, tiny):
    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    os.kill(children(launcher)[-1], signal.SIGKILL)
    assert "rank 1 was killed by SIGKILL" in finish(launcher, 1, timeout=60).err

    launcher = started(*FASTMCL, "train", *tiny, *ENDLESS, "--nproc", 2)
    launcher.kill()
    fastmcl("train", *tiny, "--resume", "run", "--steps", 2)
    assert "its launcher has gone" in finish(launcher, -signal.SIGKILL, timeout=60).err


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


def test_a_mistake_that_the_ranks_find_is_said_once(tiny):
    Path("empty").mkdir()
    err = finish(start(*FASTMCL, "train", *tiny, "--data", "empty", "--out", "run", "--nproc", 2), 2).err
    assert err.count("holds no images") == 1 and "Traceback" not in err and not RUN.path.exists()


pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
