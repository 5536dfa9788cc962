# ALIAS
import sys

from fastmcl.display import outlet

sys.modules[__name__] = outlet
