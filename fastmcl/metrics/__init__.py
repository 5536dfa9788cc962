"""Scores from arrays and features. Each accumulates batch by batch, in memory that does not grow."""
