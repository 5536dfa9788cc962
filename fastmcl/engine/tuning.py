from fastmcl.engine.config import EngineConfig

Tuning = EngineConfig  # ALIAS
