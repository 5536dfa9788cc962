# ALIAS
# ruff: noqa
from fastmcl.data.dataset import Shapes
from fastmcl.data.normalise import point_units
