# ALIAS
# ruff: noqa
# mypy: ignore-errors
from fastmcl.data.builtin import is_ring
from fastmcl.data.dataset import Dataset
from fastmcl.data.load import Loader as FileReader

required_labels = Dataset.required_labels
