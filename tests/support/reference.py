"""Unoptimised NumPy float64 reference implementations of the algorithms and formulas."""

import functools
import itertools
import math

import numpy as np
from scipy import linalg, stats


def unfold(tensor, mode):
    return np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], -1)


def multiply(tensor, matrix, mode):
    return np.moveaxis(np.tensordot(matrix, tensor, (1, mode)), 0, mode)


def project(tensor, factors, skip=None):
    for mode, factor in enumerate(factors):
        if mode != skip:
            tensor = multiply(tensor, factor.T, mode)
    return tensor


def expand(core, factors):
    return project(np.asarray(core, float), [np.asarray(factor, float).T for factor in factors])


def compute_leading_vectors(matrix, rank):
    return np.linalg.svd(matrix, full_matrices=False)[0][:, :rank]


def fit_hosvd(tensor, rank, sequential=False):
    factors = []
    for mode, mode_rank in enumerate(rank):
        factors.append(compute_leading_vectors(unfold(tensor, mode), mode_rank))
        if sequential:
            tensor = multiply(tensor, factors[mode].T, mode)
    return factors


def run_hooi_sweeps(tensor, factors, count, sequential):
    for _ in range(count):
        old, factors = factors, list(factors)
        for mode, factor in enumerate(old):
            projected = project(tensor, factors if sequential else old, mode)
            factors[mode] = compute_leading_vectors(unfold(projected, mode), factor.shape[1])
    return factors


def compute_residual_norm(tensor, factors):
    return np.linalg.norm(tensor - expand(project(tensor, factors), factors))


def compute_distance(first, second):
    first, second = (np.linalg.qr(np.asarray(basis, float))[0] for basis in (first, second))
    return np.sum((second - first @ (first.T @ second)) ** 2)


def worst_distance(first, second):
    return max(compute_distance(a, b) for a, b in zip(first, second, strict=True))


def random_factors(rng, shape, rank):
    return [np.linalg.qr(rng.normal(size=size))[0] for size in zip(shape, rank, strict=True)]


def sample_tucker(shape, rank, strength=30.0, sigma=1.0, seed=0):
    """Return a noisy tensor whose weakest singular value is `strength`, and the true factors."""
    rng = np.random.default_rng(seed)
    factors, core = random_factors(rng, shape, rank), rng.normal(size=rank)
    core *= strength / min(np.linalg.svdvals(unfold(core, j))[-1] for j in range(core.ndim))
    return expand(core, factors) + sigma * rng.normal(size=shape), factors


def sample_orthogonal_cp(shape, weights, sigma=0.0, seed=0):
    rng = np.random.default_rng(seed)
    factors = random_factors(rng, shape, [len(weights)] * len(shape))
    core = np.zeros([len(weights)] * len(shape))
    np.fill_diagonal(core, weights)
    return expand(core, factors) + sigma * rng.normal(size=shape), factors


def compute_calibration(core, shape, level=0.95):
    """Return the row covariances, radii and margin of a canonical core in units of the noise."""
    rank, modes = core.shape, range(core.ndim)
    df = math.prod(shape) - core.size - sum(r * (p - r) for p, r in zip(shape, rank, strict=True))
    grams = [unfold(core, j) @ unfold(core, j).T for j in modes]
    excess_columns = [core.size // r - r for r in rank]

    def compute_coupling(j, k, matrix):
        return unfold(multiply(core, matrix, k), j) @ unfold(core, j).T

    inverses = [np.linalg.inv(gram) for gram in grams]
    resolvents = inverses
    for _ in range(10):
        previous, resolvents = resolvents, []
        for j in modes:
            fitted = excess_columns[j] * np.eye(rank[j])
            fitted += sum(
                (shape[k] - rank[k]) * compute_coupling(j, k, previous[k]) for k in modes if k != j
            )
            root = np.diag(np.diag(grams[j]) ** -0.5)
            values, vectors = np.linalg.eigh(root @ fitted @ root)
            resolvents.append(root @ (vectors / (1 - np.minimum(values, 0.5))) @ vectors.T @ root)
    covariances = [resolvents[j] @ grams[j] @ resolvents[j] for j in modes]

    radii, margins = [], []
    for j, covariance in enumerate(covariances):
        rows = shape[j] - rank[j]
        mean, variance = rows * np.trace(covariance), 2 * rows * np.sum(covariance**2)
        radii.append(mean * stats.f.ppf(level, 2 * mean**2 / variance, df))
        edge = math.sqrt(rows + 1) + math.sqrt(excess_columns[j])
        for k in set(modes) - {j}:
            edge = edge + np.sqrt(
                (shape[k] - rank[k]) * np.diag(compute_coupling(j, k, inverses[k]))
            )
        margins.append(np.min(np.sqrt(np.diag(grams[j])) / edge))
    return covariances, radii, min(margins)


def symmetrize(tensor):
    orders = list(itertools.permutations(range(tensor.ndim)))
    return sum(tensor.transpose(order) for order in orders) / len(orders)


def powers(weights, vectors, order):
    terms = zip(weights, np.asarray(vectors, float).T, strict=True)
    return sum(w * functools.reduce(np.multiply.outer, [v] * order) for w, v in terms)


def spiked(size, weights, correlation=0.0, order=3, noise=1.0, seed=0):
    """Return a symmetric tensor with noise X / sqrt(N), and its true vectors."""
    rng, rank = np.random.default_rng(seed), len(weights)
    root = np.linalg.cholesky(correlation + (1 - correlation) * np.eye(rank))
    vectors = random_factors(rng, [size], [rank])[0] @ root.T
    gaussian = symmetrize(rng.normal(size=[size] * order))
    return powers(weights, vectors, order) + noise * gaussian / np.sqrt(size), vectors


def contract(tensor, vector, count):
    for _ in range(count):
        tensor = tensor @ vector
    return tensor


def flat(tensor, weights, vectors):
    mixing = np.linalg.inv((vectors.T @ vectors) ** (tensor.ndim - 1)) * weights[-1] / weights
    blocks = [contract(tensor, vector, tensor.ndim - 2) for vector in vectors.T]
    return np.kron(mixing, np.eye(len(tensor))) @ linalg.block_diag(*blocks)


def run_power_sweeps(tensor, factors, count, sequential=False):
    """Run Algorithms 3 and 4 on each component separately; return the weights and factors."""
    factors = [np.array(factor, float) for factor in factors]
    rank = factors[0].shape[1]
    for _ in range(count):
        old = [factor.copy() for factor in factors]
        for mode, k in itertools.product(range(tensor.ndim), range(rank)):
            vectors = [factor[:, [k]] for factor in (factors if sequential else old)]
            image = project(tensor, vectors, mode).ravel()
            factors[mode][:, k] = image / np.linalg.norm(image)
    weights = [project(tensor, [f[:, [k]] for f in factors]).item() for k in range(rank)]
    return np.array(weights), factors


def compute_tangent_basis(core, factors):
    """Return an orthonormal basis of the tangent space at a Tucker tensor."""
    columns = [functools.reduce(np.kron, factors)]
    for mode, factor in enumerate(factors):
        for unit in np.eye(factor.size).reshape(-1, *factor.shape):
            moved = [unit if j == mode else other for j, other in enumerate(factors)]
            columns.append(expand(core, moved).reshape(-1, 1))
    return linalg.orth(np.hstack(columns), rcond=1e-9)
