"""Running fastmcl as a user does: in this process where that is enough, and else in a real one."""

import subprocess
import sys
import time
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from fastmcl.cli.app import main
from fastmcl.config.resolve import load_config
from fastmcl.runs.folder import RunFolder
from fastmcl.tasks.task import task_for
from helpers.backbones import tiny_backbone

FASTMCL = [sys.executable, "-m", "fastmcl"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
TINY = {"data.size": 16, "model.width": 4, "model.latent": 8, "train.batch": 8, "train.latent_batch": 12}

_AT_32 = TINY | {"data.size": 32, "model.depth": 1, "train.batch": 4, "train.latent_batch": 4}
SMALL_MODELS = {"stylegan2": _AT_32, "drit": _AT_32 | {"model.width": 2}, "stackgan": _AT_32 | {"model.width": 2}}


def small_settings(preset):
    config = load_config(preset)
    if config.critic.backbone:
        sized = _AT_32 if task_for(config).takes_backbone else TINY | {"train.latent_batch": 8}
        return sized | {"model.heads": 4, "critic.backbone": f"{tiny_backbone()}@32"}
    return SMALL_MODELS.get(config.model.kind, TINY) | (
        {"penalty.mode_seeking": 1.0} if task_for(config).condition else {}
    )


class Result(NamedTuple):
    status: int
    out: str
    err: str


def settings(values):
    return [part for key, value in values.items() for part in ("--set", f"{key}={toml(value)}")]


def toml(value):
    return str(value).lower() if isinstance(value, bool) else value


def command_runner(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        with mock.patch.object(sys, "argv", ["fastmcl", *map(str, arguments)]), pytest.raises(SystemExit) as ended:
            main()
        result = Result(ended.value.code or 0, *capsys.readouterr())
        assert result.status == status, result
        return result

    return run


def start(*command, **options):
    return subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    result = Result(process.returncode, out, err)
    assert status is None or result.status == status, result
    return result


def wait_until(condition, process=None, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def last_checkpoint(run):
    return RunFolder(run).checkpoints()[-1]


def blobs(count, size=16, channels=1, classes=4, seed=0):
    """Images of a bright square whose corner is their class, and their labels."""
    rng = np.random.default_rng(seed)
    images, labels = rng.integers(0, 60, (count, size, size, channels), np.uint8), np.arange(count) % classes
    half = size // 2
    for image, label in zip(images, labels, strict=True):
        image[label // 2 * half :][:half, label % 2 * half :][:, :half] += 180
    return images, labels
