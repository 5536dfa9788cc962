"""How much memory this process can have."""

import os
from contextlib import suppress
from pathlib import Path

from fastmcl.errors import UserError
from fastmcl.files import format_bytes

CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
ADDRESS_SPACE = 2**47


def host_capacity() -> int:
    """The machine's memory, or less in a container or under a ulimit. Windows tells neither, but never overcommits."""
    limits = [ADDRESS_SPACE]
    with suppress(AttributeError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ImportError):
        import resource

        if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(address_space)
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(path.read_text()))
    return min(limits)


def require_memory(size: int, what: str, advice: str) -> None:
    if size > (capacity := host_capacity()):
        raise UserError(f"{what} need {format_bytes(size)} of memory, and there is {format_bytes(capacity)}; {advice}")
