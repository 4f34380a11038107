"""Inference for Tucker models with independent entries."""
