"""Where a user's task finds `PointUnits`."""

from fastmcl.data.normalise import InUserUnits, PointUnits, to_network, to_stored  # ALIAS: all but PointUnits

__all__ = ["InUserUnits", "PointUnits", "to_network", "to_stored"]
