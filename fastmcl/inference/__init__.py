"""A trained run: sampling, interpolating, projecting and exporting."""
