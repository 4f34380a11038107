"""Fits sharded tensors on eight CPU devices: python -m tests.support.sharded_worker."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxtensor as jt
from jaxtensor.core.data.source import Dense

# Large enough for the blocked Gram matrix; the last mode does not divide by eight.
SHAPE, RANK = (64, 72, 68), (2, 2, 2)
COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def shard_tensor(tensor, axis_type, *spec, sizes=(8,)):
    mesh = jax.make_mesh(sizes, ("a", "b")[: len(sizes)], axis_types=(axis_type,) * len(sizes))
    return jax.device_put(tensor, NamedSharding(mesh, PartitionSpec(*spec)))


def get_largest_collective_size(compiled):
    """Return the largest entry count that a device receives in one collective operation."""
    return max(
        sum(math.prod(map(int, re.findall(r"\d+", d))) for d in re.findall(r"\[(.*?)\]", result))
        for result in re.findall(COLLECTIVE, compiled.as_text())
    )


def assert_same_fit(fit, expected):
    assert fit.info.converged
    np.testing.assert_allclose(fit.rss, expected.rss, rtol=1e-4)
    np.testing.assert_allclose(fit.model.core, expected.model.core, atol=1e-2)
    for actual, factor in zip(fit.model.factors, expected.model.factors, strict=True):
        np.testing.assert_allclose(actual, factor, atol=1e-5)


def main():
    truth = jt.random.tucker(jax.random.key(0), SHAPE, RANK, 200.0)
    tensor = np.array(jt.random.observe(jax.random.key(1), truth))
    hooi = functools.partial(jt.hooi, rank=RANK)
    expected = hooi(tensor)

    # Three working copies of a shard, and a fourth where a mode must be padded.
    for sharded, n_copies in (
        (shard_tensor(tensor, AxisType.Auto, "a"), 3),
        (shard_tensor(tensor, AxisType.Explicit, None, "a"), 3),
        (shard_tensor(tensor, AxisType.Explicit, "a", None, "b", sizes=(2, 4)), 4),
    ):
        compiled = jax.jit(hooi).lower(sharded).compile()
        assert get_largest_collective_size(compiled) < 1.1 * tensor.size / 8
        assert compiled.memory_analysis().temp_size_in_bytes < (n_copies + 1) * tensor.nbytes / 8
        assert_same_fit(compiled(sharded), expected)

    # Control: the single-device implementation gathers the whole tensor.
    sharded = shard_tensor(tensor, AxisType.Auto, "a")
    start = jax.jit(lambda tensor: Dense(tensor).compute_spectral_factors(RANK, True, False)[0])
    assert get_largest_collective_size(start.lower(sharded).compile()) >= tensor.size

    # The tensors of a batch stay on their devices; only cores may be transferred.
    batch = shard_tensor(np.ones((8, 8, 8, 8)), AxisType.Auto, "a")
    assert get_largest_collective_size(
        jax.jit(jax.vmap(hooi)).lower(batch).compile()
    ) <= 8 * math.prod(RANK)

    assert_same_fit(
        hooi(shard_tensor(tensor, AxisType.Auto, None, None, "b", sizes=(2, 4))), expected
    )
    tensor[[7, 7, 50], [41, 40, 0], [1, 3, 0]] = np.nan
    with pytest.raises(ValueError, match=r"3 NaN or infinite entries, the first at \(7, 40, 3\)"):
        hooi(shard_tensor(tensor, AxisType.Auto, None, None, "b", sizes=(2, 4)))


if __name__ == "__main__":
    main()
