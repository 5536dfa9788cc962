# ALIAS
from fastmcl.config.resolve import ABLATED as ABLATED
from fastmcl.training.assemble import engine_config_for as decide_tuning  # noqa: F401
