# ALIAS
# ruff: noqa
# mypy: ignore-errors
from fastmcl.data.arrays import write_npy_header
from fastmcl.data.report import Progress
