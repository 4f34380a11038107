"""Samples of slices with two smooth components, under noise that is correlated within a slice."""

import numpy as np
import xarray as xr

import jaxtensor as jt

SHAPE = 8, 60, 6
DIMS = "time", "subject", "<b>channel</b>"


def build_cosine_basis(size):
    waves = np.cos(np.pi * np.outer(np.arange(size) + 0.5, [0, 1]) / size)
    return waves / np.linalg.norm(waves, axis=0)


FACTORS = build_cosine_basis(SHAPE[0]), build_cosine_basis(SHAPE[2])


def sample_slices(seed, n_units=SHAPE[1], *, strength=6, correlation=0.6):
    rng = np.random.default_rng(seed)
    scores = strength * rng.standard_normal((n_units, 2)) * [1, 2]
    lags = [np.abs(np.arange(size) - np.arange(size)[:, None]) for size in SHAPE[::2]]
    first, last = (np.linalg.cholesky(correlation**lag * 1.0) for lag in lags)
    noise = first @ rng.standard_normal((n_units, *SHAPE[::2])) @ last.T
    return np.einsum("ia,ja,ka->ijk", FACTORS[0], scores, FACTORS[1]) + noise.swapaxes(0, 1)


def add_labels(tensor):
    coordinates = {DIMS[0]: np.arange(8) / 2, DIMS[2]: ["a", "b", "$c_^$", "d", "e", "f"]}
    return xr.DataArray(tensor, dims=DIMS, coords=coordinates)


AXIS, N = 1, SHAPE[1]

UNITS = jt.IndependentSlices(AXIS)


def infer_from_slices(tensor, noise=UNITS, **options):
    start = jt.Tucker(np.ones((2, 2, 2)), [FACTORS[0], np.eye(N, 2) + 1, FACTORS[1]])
    return jt.infer_tucker(start, tensor, noise=noise, **options)
