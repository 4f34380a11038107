"""Symmetric CP decompositions."""
