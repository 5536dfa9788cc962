"""The failures that the commands report in one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

STOPPED_STATUS = 75
"""Exit status of a run that a signal stopped and that can be resumed (EX_TEMPFAIL)."""


class FastmclError(Exception):
    exit_status = 1


class UserError(FastmclError):
    """Something that the user can put right: a setting, a path, a file or a full disk."""

    exit_status = 2


def nearest(name: str, choices: Iterable[str]) -> str:
    by_lower_case = {choice.lower(): choice for choice in choices}
    return by_lower_case[get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)[0]]
