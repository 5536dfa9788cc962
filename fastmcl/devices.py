from fastmcl.device import *  # noqa: F403  # ALIAS
