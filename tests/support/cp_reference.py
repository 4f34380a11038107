"""A slow NumPy float64 reference for the general CP model, built on its explicit Jacobian."""

import functools

import numpy as np
from scipy.optimize import least_squares


def expand(factors, weights=1.0):
    """Return the sum of the outer products of the factors' columns."""
    factors = [np.asarray(factor, float) for factor in factors]
    products = functools.reduce(lambda product, factor: product[..., None, :] * factor, factors)
    return np.sum(products * np.asarray(weights, float), axis=-1)


def compute_jacobian(factors):
    """Return the tensor's derivative, with one column per (mode, row, component)."""
    columns = []
    for mode, factor in enumerate(factors):
        for unit in np.eye(factor.size):
            columns.append(
                expand([*factors[:mode], unit.reshape(factor.shape), *factors[mode + 1 :]])
            )
    return np.reshape(columns, (len(columns), -1)).T


def fit_from_start(tensor, start, mask=None, nonnegative=()):
    """Return the fitted tensor and the rss at the minimum that SciPy reaches from these factors."""
    rows = np.ones(tensor.size, bool) if mask is None else mask.ravel()
    rank = start[0].shape[1]

    def split_factors(vector):
        return np.split(vector.reshape(-1, rank), np.cumsum(tensor.shape)[:-1])

    limits = [0 if mode in nonnegative else -np.inf for mode in range(tensor.ndim)]
    result = least_squares(
        lambda vector: (expand(split_factors(vector)) - tensor).ravel()[rows],
        np.concatenate(start).ravel(),
        lambda vector: compute_jacobian(split_factors(vector))[rows],
        bounds=(np.repeat(limits, rank * np.array(tensor.shape)), np.inf),
        ftol=1e-14,
        xtol=1e-14,
        gtol=1e-14,
    )
    return expand(split_factors(result.x)), 2 * result.cost


def sample_problem(shape, rank, seed, offset=0.0, sigma=0.02):
    """Return a noisy tensor and its non-negative factors, which `offset` makes collinear."""
    rng = np.random.default_rng(seed)
    factors = [offset + np.maximum(rng.normal(0.5, 1, (size, rank)), 0) for size in shape]
    signal = expand(factors)
    return signal + rng.normal(0, sigma * signal.std(), shape), factors
