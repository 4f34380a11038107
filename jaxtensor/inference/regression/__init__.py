"""Inference for Tucker regression."""
