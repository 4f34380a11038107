"""The order-3 spiked replicate in tuned NumPy: jaxtensor's algorithm and packing, in float32.

Index tables are cached across replicates. It corrects the weights but computes no standard errors.
"""

import functools
import itertools

import numpy as np
from scipy import linalg

WEIGHTS, CORRELATION = np.array([8.0, 4.0]), 0.7
RANK = len(WEIGHTS)
TOLERANCE = np.finfo(np.float32).eps ** (2 / 3)


@functools.cache
def tables(size: int) -> tuple[np.ndarray, ...]:
    """Return the distinct entries' scales, then each fibre's entries, indices and weight."""
    triples = np.array(list(itertools.combinations_with_replacement(range(size), 3)))
    places = np.empty((size,) * 3, np.intp)
    for order in itertools.permutations(range(3)):
        places[tuple(triples.T[list(order)])] = np.arange(len(triples))
    scales = (np.bincount(places.ravel()) * size) ** -0.5
    first, second = np.triu_indices(size)
    roots = np.where(first == second, 1, 2**0.5).astype(np.float32)[:, None]
    return scales.astype(np.float32), places[first, second], first, second, roots


def powers(vectors: np.ndarray) -> np.ndarray:
    """Return the packed outer square of each column."""
    _, _, first, second, roots = tables(len(vectors))
    vectors = vectors.astype(np.float32)
    return vectors.take(first, axis=0) * vectors.take(second, axis=0) * roots


def add_spikes(fibres: np.ndarray, weights: np.ndarray, vectors: np.ndarray) -> None:
    """Add a symmetric CP model in place."""
    weighted = (vectors * weights).astype(np.float32)
    linalg.blas.sgemm(1, weighted, powers(vectors), 1, fibres.T, trans_b=True, overwrite_c=True)


def draw(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return the distinct fibres of a symmetric tensor with two correlated spikes."""
    scales, places, _, _, roots = tables(size)
    noise = rng.standard_normal(len(scales), np.float32)
    noise *= scales
    fibres = noise.take(places, mode="clip")
    fibres *= roots
    root = np.linalg.cholesky([[1, CORRELATION], [CORRELATION, 1]])
    add_spikes(fibres, WEIGHTS, np.linalg.qr(rng.standard_normal((size, RANK)))[0] @ root.T)
    return fibres


def unpack(fibres: np.ndarray) -> np.ndarray:
    """Return the full tensor."""
    size = fibres.shape[1]
    _, _, first, second, roots = tables(size)
    tensor = np.empty((size,) * 3, np.float32)
    tensor[first, second] = tensor[second, first] = fibres / roots
    return tensor


def fit(fibres: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the weights, the vectors and the residual norm. This overwrites `fibres`."""
    size = fibres.shape[1]

    def images(vectors: np.ndarray) -> np.ndarray:
        return (powers(vectors).T @ fibres).T.astype(float)

    def project(basis: np.ndarray) -> np.ndarray:
        # Polarisation gives the mixed slice from a third power.
        one, two, both = images(np.column_stack([basis, basis.sum(axis=1)])).T
        return np.array([[one, (both - one - two) / 2], [(both - one - two) / 2, two]])

    basis = linalg.eigh(fibres.T @ fibres, subset_by_index=(size - RANK, size - 1))[1]
    for _ in range(25):
        old, basis = basis, np.linalg.svd(project(basis).reshape(-1, size), False)[2][:RANK].T
        if RANK - np.sum((old.T @ basis) ** 2) < 0.01:
            break
    core = project(basis) @ basis
    separated = np.linalg.eig(core[0] @ np.linalg.inv(core[1] + 0.3 * core[0]))[1].real
    weights, vectors = _gauss_newton(images, basis @ separated / np.linalg.norm(separated, axis=0))

    add_spikes(fibres, -weights, vectors)
    return weights, vectors, float(np.linalg.norm(fibres))


def _gauss_newton(images: object, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    units = np.eye(RANK * RANK).reshape(-1, RANK, RANK)

    def loss(weights: np.ndarray, vectors: np.ndarray, image: np.ndarray) -> float:
        return weights @ ((vectors.T @ vectors) ** 3 @ weights - 2 * np.sum(image * vectors, 0))

    def turns(products: np.ndarray) -> np.ndarray:
        return (products.mT - np.diagonal(products, 0, -2, -1)[..., None] * overlaps) / weights[
            :, None
        ]

    def correction(changes: np.ndarray) -> np.ndarray:
        return 2 * weights[:, None] * (overlaps * changes) @ inverse

    image = images(vectors)
    weights = np.linalg.solve((vectors.T @ vectors) ** 3, np.sum(image * vectors, axis=0))
    for _ in range(400):
        overlaps = vectors.T @ vectors
        error = image - vectors * weights @ overlaps**2
        if np.linalg.norm(error) < TOLERANCE * np.linalg.norm(weights):
            break
        inverse = np.linalg.inv(overlaps**2)
        plain = error @ inverse
        system = (units + turns(overlaps @ correction(units))).reshape(RANK * RANK, -1).T
        changes = np.linalg.solve(system, turns(vectors.T @ plain).ravel())
        step = plain - vectors @ correction(changes.reshape(RANK, RANK))
        step /= max(1, 2 * np.max(np.linalg.norm(step, axis=0) / np.abs(weights)))
        before = loss(weights, vectors, image)
        for halvings in range(13):
            moved = vectors * weights + step / 2**halvings
            lengths = np.copysign(np.linalg.norm(moved, axis=0), np.sum(moved * vectors, axis=0))
            trial = lengths, moved / lengths, images(moved / lengths)
            if loss(*trial) <= before + 1e-5 * abs(before):
                break
        weights, vectors, image = trial
    return weights, vectors


def corrected_weights(weights: np.ndarray, vectors: np.ndarray, residual_norm: float) -> np.ndarray:
    """Return the bias-corrected weights."""
    size = len(vectors)
    unit = residual_norm * (size / (len(tables(size)[0]) - RANK * size)) ** 0.5
    weights, overlaps = weights / unit, vectors.T @ vectors
    gram, coupling = overlaps**2, 2 / 3 * overlaps / np.outer(weights, weights)
    resolvent = np.linalg.inv(gram)
    for _ in range(200):
        old, resolvent = resolvent, np.linalg.inv(gram - coupling * resolvent)
        if np.abs(resolvent - old).max() < 1e-7:
            break
    gain = weights[:, None] * (gram - coupling * resolvent)
    image = overlaps @ gain - resolvent @ gram / (3 * weights[:, None])

    signs, rows = np.sign(weights), np.abs(weights)[:, None] ** (1 / 3) * overlaps
    units = np.eye(RANK * RANK).reshape(-1, RANK, RANK)
    for _ in range(40):
        mismatch = rows.T * signs @ rows**2 - image
        if np.abs(mismatch).max() < 1e-7:
            break
        jacobian = units.mT * signs @ rows**2 + rows.T * signs @ (2 * rows * units)
        step = np.linalg.solve(jacobian.reshape(RANK * RANK, -1).T, mismatch.ravel())
        rows = rows - step.reshape(RANK, RANK)
    return unit * signs * np.abs(np.diag(rows @ gain @ np.linalg.solve(image, rows.T))) ** 1.5
