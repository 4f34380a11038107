"""Inference for general CP models with dense NumPy float64 matrices, for a sigma of 1."""

import functools
import itertools

import numpy as np
from scipy import linalg


def compute_jacobian(factors):
    """Return the tensor's derivative in each (mode, row, component), one column each."""
    rank, columns = factors[0].shape[1], []
    for mode, factor in enumerate(factors):
        for row, component in itertools.product(np.eye(len(factor)), range(rank)):
            vectors = [row if j == mode else f[:, component] for j, f in enumerate(factors)]
            columns.append(functools.reduce(np.multiply.outer, vectors).ravel())
    return np.stack(columns, axis=1)


def compute_plain_covariance(factors, mask=None):
    jacobian = compute_jacobian(factors)
    rows = jacobian if mask is None else jacobian[mask.ravel()]
    return np.linalg.pinv(rows.T @ rows, rcond=1e-10, hermitian=True)


def multiply_grams(factors, *skipped):
    return np.prod([f.T @ f for mode, f in enumerate(factors) if mode not in skipped], axis=0)


def invert_corrected(loss, gram):
    values, vectors = linalg.eigh(loss, gram)
    gains = 1 / (1 - np.minimum(values, 0.5))
    return (vectors * gains) @ vectors.T, (vectors * gains**2) @ vectors.T


def compute_calibrated_covariance(weights, factors, mask=None):
    """Return a matrix that gives every statement its calibrated variance."""
    plain, complete = compute_plain_covariance(factors, mask), compute_plain_covariance(factors)
    masked_traces, complete_traces = (compute_traces(c, factors).sum(0) for c in (plain, complete))
    gains = np.sqrt(np.outer(*[masked_traces / complete_traces] * 2))
    ratios, rank, modes = gains / np.outer(weights, weights), len(weights), range(len(factors))
    bases, blocks = zip(*map(np.linalg.qr, factors), strict=True)
    free_counts = [len(basis) - basis.shape[1] for basis in bases]

    inverses = [np.linalg.inv(multiply_grams(factors, j)) for j in modes]
    for _ in range(10):
        terms = [
            count * inverse * ratios for count, inverse in zip(free_counts, inverses, strict=True)
        ]
        losses = [
            sum(multiply_grams(factors, j, k) * terms[k] for k in modes if k != j) for j in modes
        ]
        results = [invert_corrected(losses[j], multiply_grams(factors, j)) for j in modes]
        inverses, rows = zip(*results, strict=True)

    parameter_modes = np.repeat(modes, [block.size for block in blocks])

    def sum_curvatures(covariances):
        total = np.zeros((len(parameter_modes),) * 2)
        for mode in modes:
            others = blocks[:mode] + blocks[mode + 1 :]
            jacobian, regressors = compute_jacobian(others), linalg.khatri_rao(*others[:2])
            regressors = functools.reduce(linalg.khatri_rao, others[2:], regressors)
            remainder = jacobian - regressors @ np.linalg.lstsq(regressors, jacobian)[0]
            scales = np.tile(covariances[mode] * ratios, (jacobian.shape[1] // rank,) * 2)
            kept = np.ix_(*[parameter_modes != mode] * 2)
            total[kept] += free_counts[mode] * (remainder.T @ remainder) * scales
        return total

    jacobian = compute_jacobian(blocks)
    null_space = linalg.null_space(jacobian, rcond=1e-7)
    gram = jacobian.T @ jacobian + null_space @ null_space.T
    inverse, core = invert_corrected(sum_curvatures(inverses), gram)
    core += inverse @ sum_curvatures(rows) @ inverse
    lift = linalg.block_diag(*(np.kron(basis, np.eye(rank)) for basis in bases))
    outside = [np.kron(np.eye(len(q)) - q @ q.T, s) for q, s in zip(bases, rows, strict=True)]
    excess = lift @ core @ lift.T + linalg.block_diag(*outside) - complete
    return plain + excess * np.tile(gains, (len(plain) // rank,) * 2)


def compute_vector_covariance(covariance, factors, mode, component):
    """Return the covariance of one vector's error, times its squared weight."""
    rank, vector = factors[0].shape[1], factors[mode][:, component]
    indices = sum(f.size for f in factors[:mode]) + rank * np.arange(len(vector)) + component
    projector = np.eye(len(vector)) - np.outer(vector, vector)
    return projector @ covariance[np.ix_(indices, indices)] @ projector


def compute_traces(covariance, factors):
    pairs = np.ndindex(len(factors), factors[0].shape[1])
    traces = [np.trace(compute_vector_covariance(covariance, factors, *pair)) for pair in pairs]
    return np.reshape(traces, (len(factors), -1))


def compute_weight_variances(covariance, factors):
    rows = np.vstack(factors)
    gradients = np.stack([(rows * selector).ravel() for selector in np.eye(rows.shape[1])])
    return np.diag(gradients @ covariance @ gradients.T)


def compute_slice_influences(tensor, weights, factors, bounded_scores=False):
    """Return each slice of mode 0's influence on the other factors, stacked, for complete data.

    The Hessian is a finite difference of the loss's gradient, with the scores solved for.
    """
    from scipy.optimize import nnls

    shape, rank, rows = tensor.shape, len(weights), np.vstack(factors[1:])

    def compute_gradients(rows):
        vectors = np.split(rows, np.cumsum(shape[1:-1]))
        regressors, gradients = functools.reduce(linalg.khatri_rao, vectors), []
        jacobian = compute_jacobian(vectors)
        for values in tensor.reshape(len(tensor), -1):
            scores = (nnls if bounded_scores else np.linalg.lstsq)(regressors, values)[0]
            gradients.append((values - regressors @ scores) @ jacobian * np.tile(scores, len(rows)))
        return np.array(gradients)

    row_modes = np.repeat(range(len(shape) - 1), shape[1:])
    lengths = [
        (rows * (row_modes == mode)[:, None] * selector).ravel()
        for mode, selector in itertools.product(set(row_modes), np.eye(rank))
    ]
    tangents = linalg.null_space(np.array(lengths))
    steps = 1e-7 * tangents.T.reshape(-1, *rows.shape)
    changes = [(compute_gradients(rows - s) - compute_gradients(rows + s)).sum(0) for s in steps]
    hessian, gradients = np.array(changes) @ tangents / 2e-7, compute_gradients(rows)
    influences = (gradients - gradients.mean(0)) @ tangents @ np.linalg.inv(hessian) @ tangents.T
    leverages = np.sum(np.linalg.qr(factors[0])[0] ** 2, axis=1)
    return (influences / np.sqrt(1 - leverages)[:, None]).reshape(len(tensor), *rows.shape)
