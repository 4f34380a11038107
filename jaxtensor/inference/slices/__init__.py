"""Inference from independent slices."""
