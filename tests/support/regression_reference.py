"""Unoptimised NumPy float64 reference implementations for Tucker regression."""

import numpy as np
from scipy import linalg

from tests.support.reference import (
    compute_leading_vectors,
    expand,
    multiply,
    project,
    sample_tucker,
    unfold,
)


def sample_problem(shape, rank, n_samples, sigma=1.0, strength=2.0, seed=0):
    """Return iid Gaussian covariates, responses, the coefficient tensor and its factors."""
    tensor, factors = sample_tucker(shape, rank, strength, sigma=0, seed=seed)
    rng = np.random.default_rng(seed + 1)
    X = rng.normal(size=(n_samples, *shape))
    return (
        X,
        compute_inner_products(X, tensor) + sigma * rng.normal(size=n_samples),
        tensor,
        factors,
    )


def compute_inner_products(X, tensor):
    return np.tensordot(X, tensor, tensor.ndim)


def solve_least_squares(rows, y):
    rows = np.array(rows)
    return np.linalg.lstsq(rows.reshape(len(y), -1), y)[0].reshape(rows.shape[1:])


def fit_core(X, y, factors):
    return solve_least_squares([project(x, factors) for x in X], y)


def build_factor_design(X, core, factors, mode):
    return np.array([unfold(project(x, factors, mode), mode) @ unfold(core, mode).T for x in X])


def run_als(X, y, factors, n_sweeps, sequential=False):
    """Algorithm 2, or its sequential version. Returns the coefficient tensor."""
    core, factors = fit_core(X, y, factors), list(factors)
    for _ in range(n_sweeps):
        old = list(factors)
        for mode in range(core.ndim):
            unconstrained = solve_least_squares(
                build_factor_design(X, core, factors if sequential else old, mode), y
            )
            factors[mode] = compute_leading_vectors(unconstrained, core.shape[mode])
            if sequential:
                core = multiply(core, factors[mode].T @ unconstrained, mode)
        core = fit_core(X, y, factors)
    return expand(core, factors)


def run_gradient_descent(X, y, factors, n_steps, rate=0.1):
    """Algorithm 6 with a = b = 1, on the rescaled problem. Returns the coefficient tensor."""
    core, modes = fit_core(X, y, factors), range(len(factors))
    design_norms = []
    for mode in modes:
        rows = unfold(core, mode)
        whitened = multiply(core, np.linalg.inv(np.linalg.cholesky(rows @ rows.T)), mode)
        design_norms.append(
            np.linalg.norm(build_factor_design(X, whitened, factors, mode).reshape(len(y), -1), 2)
        )
    design_scale = max(design_norms) / np.sqrt(len(y))
    strength = max(np.linalg.norm(unfold(core, mode), 2) for mode in modes)
    X, y, core = X / design_scale, y / (design_scale * strength), core / strength
    for _ in range(n_steps):
        error = (
            2 / len(y) * np.tensordot(compute_inner_products(X, expand(core, factors)) - y, X, 1)
        )
        gradients = [
            unfold(project(error, factors, mode), mode) @ unfold(core, mode).T
            + u @ (u.T @ u - np.eye(u.shape[1]))
            for mode, u in enumerate(factors)
        ]
        core = core - rate * project(error, factors)
        factors = [u - rate * gradient for u, gradient in zip(factors, gradients, strict=True)]
    return strength * expand(core, factors)


def compute_covariance(X, y, core, factors, sandwich=False):
    """Return the first-order covariance of (intercept, entries), and sigma, by the delta method."""
    core, factors = np.asarray(core, float), [np.asarray(factor, float) for factor in factors]
    tangents = [expand(unit.reshape(core.shape), factors) for unit in np.eye(core.size)]
    for mode, factor in enumerate(factors):
        for unit in np.eye(factor.size):
            perturbed = [*factors[:mode], unit.reshape(factor.shape), *factors[mode + 1 :]]
            tangents.append(expand(core, perturbed))
    basis = linalg.block_diag(1, linalg.orth(np.reshape(tangents, (len(tangents), -1)).T))
    jacobian = np.c_[np.ones(len(y)), X.reshape(len(y), -1)] @ basis
    residuals = y - compute_inner_products(X, expand(core, factors))
    residuals -= residuals.mean()
    influence, variance = (
        np.linalg.pinv(jacobian),
        residuals @ residuals / (len(y) - basis.shape[1]),
    )
    variances = residuals**2 / (1 - np.diag(jacobian @ influence)) if sandwich else variance
    return basis @ (influence * variances) @ influence.T @ basis.T, np.sqrt(variance)


def compute_published_radius(singular_values, dimension, n_samples, sigma):
    """The 95% region (3.5)."""
    weights = sigma**2 / (n_samples * np.asarray(singular_values, float) ** 2)
    return dimension * weights.sum() + 1.6448536 * np.sqrt(2 * dimension * np.sum(weights**2))
