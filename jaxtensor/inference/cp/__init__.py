"""Inference for CP models with iid noise: orthogonal components, and general ones."""
