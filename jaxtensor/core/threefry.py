"""The Threefry block cipher, on JAX or NumPy arrays."""

from typing import Any

import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)


def encrypt_counters(key: Any, left: Any, right: Any) -> tuple[Any, Any]:
    """Encrypt pairs of uint32 counters with 20-round Threefry-2x32 under two key words."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY
    left, right = left + schedule[0], right + schedule[1]
    for group in range(5):
        for shift in _ROTATIONS[group % 2]:
            left = left + right
            right = ((right << shift) | (right >> (32 - shift))) ^ left
        left = left + schedule[(group + 1) % 3]
        right = right + (schedule[(group + 2) % 3] + np.uint32(group + 1))
    return left, right
