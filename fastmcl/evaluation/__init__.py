"""Judging runs: feature networks, the scorer that feeds `fastmcl.metrics`, and the HTML report."""
