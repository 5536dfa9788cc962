# ALIAS
# ruff: noqa
from fastmcl.data.report import MAX_NAMED, LoadReport as Account, counted, some, tally
