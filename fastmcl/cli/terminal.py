# ALIAS
import sys

from fastmcl.display import terminal

sys.modules[__name__] = terminal
