"""Evenly spaced samples of a flattened array."""

import math


def find_coprime_stride(min_stride: int, count: int) -> int:
    """Return a stride that shares no factor with `count`, and so visits all slices of each mode."""
    stride = max(min_stride, 1)
    while math.gcd(stride, count) > 1:
        stride += 1
    return stride
