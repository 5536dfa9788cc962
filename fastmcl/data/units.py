"""Where a user's task finds `PointUnits`."""

from fastmcl.data.normalise import PointUnits as PointUnits
