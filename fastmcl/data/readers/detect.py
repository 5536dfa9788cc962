"""What dataset a path holds."""

from pathlib import Path

from fastmcl.config.data import DataSettings
from fastmcl.data.source import Source
from fastmcl.data.sources import find_source


def open_reader(path: Path, settings: DataSettings, points: bool = False) -> Source:
    return find_source(path, settings=settings, points=points)
