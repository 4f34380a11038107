"""Inference for symmetric spikes."""
