# ALIAS
import sys

from fastmcl.display import progress

sys.modules[__name__] = progress
