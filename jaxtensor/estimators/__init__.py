"""Estimators: pure functions from data to a `Fit`, one algorithm a file."""
