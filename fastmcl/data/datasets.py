# ALIAS
# ruff: noqa
# mypy: ignore-errors
from fastmcl.data.load import decode_in_memory, store_dataset
