from fastmcl.inference.arguments import AnyPath as AnyPath  # ALIAS
from fastmcl.run import Run as Run  # ALIAS
