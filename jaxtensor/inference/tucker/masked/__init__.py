"""Inference under iid noise for a Tucker fit with missing entries."""
