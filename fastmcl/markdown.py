"""Markdown in which a user's text stays text."""

import re
from collections.abc import Iterable

_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])")


def plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def table(columns: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(plain, line))} |" for line in (columns, ["---"] * len(columns), *rows))
