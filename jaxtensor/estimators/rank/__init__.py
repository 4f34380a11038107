"""Rank selection."""
