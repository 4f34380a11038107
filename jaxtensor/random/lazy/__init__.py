"""Exact simulation of Gaussian noise that is never formed."""
