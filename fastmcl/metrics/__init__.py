"""Scores from arrays and features. Each accumulates batch by batch, or takes a bounded number of rows."""
