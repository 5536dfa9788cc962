# ALIAS
# ruff: noqa
from fastmcl.data.cache import array_digest, mapped_digest, remember_digest
