"""Regions, tests and checks built from fits."""
