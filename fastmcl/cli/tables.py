# ALIAS
import sys

from fastmcl.display import tables

sys.modules[__name__] = tables
