# ALIAS
# ruff: noqa
# mypy: ignore-errors
from fastmcl.data.arrays import read_npy as read_array
from fastmcl.data.report import reading as reading_arrays
