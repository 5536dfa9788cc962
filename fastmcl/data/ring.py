# ALIAS
# ruff: noqa
from fastmcl.data.builtin import RING_CENTRES as CENTRES, RING_SIGMA as SIGMA, ring_points
