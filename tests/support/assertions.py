"""Assertions that several test modules use."""

import jax
import numpy as np


def assert_identical(first, second):
    for left, right in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(left, right)
