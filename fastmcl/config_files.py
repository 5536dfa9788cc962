# ALIAS
from fastmcl.config.load import *  # noqa: F403
from fastmcl.config.resolve import *  # noqa: F403
from fastmcl.config.schema import defaults, flatten, nested  # noqa: F401
from fastmcl.config.local_paths import PATH_KEYS  # noqa: F401
from fastmcl.config.resolve import without_auto as without_derived  # noqa: F401


def __getattr__(name):
    if name == "DEFAULTS":
        return defaults()
    raise AttributeError(name)


from fastmcl.config import resolve as _resolve


def build_config(settings, ranks=1, set_size=10000):
    return _resolve.build_config(settings, ranks, set_size)


def awaiting_set_size(settings):
    return _resolve.awaiting_dataset(_resolve.build_config(settings), _resolve.auto_keys(settings), 1)
