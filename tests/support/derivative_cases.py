"""Data and perturbation directions for the finite-difference tests."""

import jax.numpy as jnp
import numpy as np

from tests.support import reference

SHAPE, STEP, TIGHT_TOLERANCE = (6, 5, 4), 1e-5, {"tol": 1e-13}

RNG = np.random.default_rng(0)

MASK = RNG.random(SHAPE) < 0.8

X = RNG.normal(size=(150, *SHAPE)) + 1

SPARSE_MASK = RNG.random(SHAPE) < 0.45


def sample_general(weights, sigma):
    tensor = reference.sample_orthogonal_cp(SHAPE, weights, sigma)[0]
    return (tensor,), (np.random.default_rng(1).normal(size=SHAPE),)


def sample_symmetric(weights, sigma):
    direction = reference.symmetrize(np.random.default_rng(1).normal(size=(6, 6, 6)))
    return (reference.spiked(6, weights, noise=sigma)[0],), (direction,)


def sample_regression(weights, sigma):
    rng = np.random.default_rng(1)
    y = np.tensordot(X, sample_general(weights, 0)[0][0], 3) + 3 + sigma * rng.normal(size=len(X))
    return (X, y), (rng.normal(size=X.shape), rng.normal(size=y.shape))


def reduce_to_scalar(array):
    return jnp.sum(array.ravel() * jnp.sin(jnp.arange(1, array.size + 1, dtype=array.dtype)))
