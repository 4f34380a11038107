"""Evaluation of traced JAX programs with NumPy, for runs that are shorter than their compilation.

The package knows nothing of tensors. `graph` flattens a jaxpr, `block` runs it on the NumPy
functions of `rules`, `cost` prices both routes, and `program` chooses between them.
"""
