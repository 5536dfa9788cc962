"""What to tell a user whose networks cannot be compiled or captured."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastmcl.device import is_out_of_memory
from fastmcl.errors import FastmclError, UserError


def _cause(error: BaseException) -> str:
    """The first sentence, and the user's line if the compiler names one."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    places = [line for line in lines if line.startswith('File "') and "/torch/" not in line]
    opening = lines[:2] if lines and lines[0].endswith(":") else lines[:1]  # As in "backend='inductor' raised:".
    return " ".join([*opening, *(f"({place})" for place in places[-1:])])[:400] or type(error).__name__


def _cannot_compile(error: BaseException) -> UserError:
    return UserError(f"the step cannot be compiled; set engine.compile = false. {_cause(error)}")


def blaming_fairly(traced: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`traced`, which is blamed for a failed first call only if `function` itself works. Its own errors are raised."""
    has_run = False

    def call(*inputs: Any, **options: Any) -> Any:
        nonlocal has_run
        try:
            result = traced(*inputs, **options)
        except RuntimeError as error:
            if has_run or is_out_of_memory(error):
                raise
            refusal = _cannot_compile(error)
        else:
            has_run = True
            return result
        function(*inputs, **options)  # Outside the handler, which would keep the failed trace's tensors alive.
        raise refusal

    return call


@contextmanager
def explaining_compilation() -> Iterator[None]:
    """For what `blaming_fairly` cannot see: a backward pass is compiled when it first runs."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    try:
        yield
    except (FailOnRecompileLimitHit, TorchDynamoException) as error:
        if is_out_of_memory(error):
            raise
        raise _cannot_compile(error) from error


@contextmanager
def explaining_capture() -> Iterator[None]:
    """The same step has just run, so whatever fails now is the capture's doing."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, FastmclError):
            raise
        raise UserError(
            "the step cannot be captured as a CUDA graph, which forbids reading a tensor's value and copying from the "
            f"host; set engine.cuda_graph = false. {_cause(error.__context__ or error)}"
        ) from error
