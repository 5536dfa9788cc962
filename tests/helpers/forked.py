"""Real processes, forked from a server that has done the imports, so that they start at once."""

import ctypes
import multiprocessing
import os
import sys
from datetime import timedelta
from multiprocessing.reduction import DupFd

from fastmcl.cli.app import main
from fastmcl.display import outlet
from fastmcl.distributed import heartbeat
from fastmcl.engine.engine import Engine

SHORT_TIMEOUT_SECONDS = 2


class _Descriptor:
    """Crosses to the new process as it starts."""

    def __init__(self, number):
        self.number = number

    def __reduce__(self):
        return _detach, (DupFd(self.number),)


def _detach(duplicate):
    return duplicate.detach()


def _run(function, arguments, output, environment):
    os.environ.update(environment)
    if output is not None:
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
    function(arguments)


def forked(function, arguments, output=None, environment=()):
    """`function` must be one of this file's. `output` is a descriptor for the process's stdout and stderr."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastmcl.cli.app", "torch._dynamo"])
    output = None if output is None else _Descriptor(output)
    environment = os.environ | dict(environment)
    process = context.Process(target=_run, args=(function, [*map(str, arguments)], output, environment))
    process.start()
    return process


def ended(process, timeout=60):
    """The exit code, or None for a process that had to be killed."""
    process.join(timeout)
    code = process.exitcode
    process.kill()
    return code


def fastmcl_main(arguments):
    outlet.PATIENCE_SECONDS = 0.5
    sys.argv[:] = ["fastmcl", *arguments]
    main()


def with_a_short_timeout(arguments):
    heartbeat.TIMEOUT = timedelta(seconds=SHORT_TIMEOUT_SECONDS)
    fastmcl_main(arguments)


def holding_the_gil(arguments):
    prepare = Engine.prepare

    def loading_kernels(engine):
        ctypes.PyDLL(None).sleep(2 * SHORT_TIMEOUT_SECONDS)  # PyDLL keeps the GIL.
        prepare(engine)

    Engine.prepare = loading_kernels
    with_a_short_timeout(arguments)


def drifting_at_step_3(arguments):
    step = Engine.step

    def drifting(engine):
        step(engine)
        if engine.steps_done == 3:
            engine.state.networks["head"].bias.data[0] += 1e-6

    Engine.step = drifting
    fastmcl_main(arguments)


def out_of_memory(arguments):
    def full(engine):
        raise MemoryError

    Engine.prepare = full
    fastmcl_main(arguments)
