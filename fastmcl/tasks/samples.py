# ALIAS
from fastmcl.tasks.real_data import *  # noqa: F403
from fastmcl.tasks.real_data import load_real_data as load_samples  # noqa: F401
