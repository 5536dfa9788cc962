from fastmcl.data.sentences import embed as embed  # ALIAS: tests/conftest.py patches it.
