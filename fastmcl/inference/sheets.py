from fastmcl.inference.write import grid, grid_by_condition, png, preview_count, sample_grid  # noqa: F401  # ALIAS

sheet, rows_sheet, sheet_count = sample_grid, grid_by_condition, preview_count  # ALIAS
