from fastmcl.inference.generator import TrainedRun as TrainedRun  # ALIAS
from fastmcl.tasks.conditions import picker as picker  # ALIAS
