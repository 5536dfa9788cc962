"""The presets, as TOML files."""
