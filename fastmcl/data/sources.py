# ALIAS
# ruff: noqa
# mypy: ignore-errors
from fastmcl.config.data import DataSettings
from fastmcl.data.readers.detect import open_reader


def find_source(path, settings=DataSettings(), points=False):
    return open_reader(path, settings, points)
