"""The errors of a fit, from refits to resampled units."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.autodiff import project_off_factor
from jaxtensor.core.canonical import canonicalize_tucker
from jaxtensor.core.data.source import Dense
from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Fit, Objective
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.iterate import flag_non_finite, iterate, map_in_batches
from jaxtensor.core.kernels import compute_inner_products, expand_first_mode, matmul, mode_product
from jaxtensor.core.kernels.thresholds import MAX_WEIGHTED_KRONECKER_COLUMNS
from jaxtensor.core.linalg.contract import unfold
from jaxtensor.core.linalg.orthogonal import orthonormalize
from jaxtensor.core.linalg.scaling import normalize_columns
from jaxtensor.core.linalg.subspace import apply_power_step, measure_subspace_change
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.estimators.cp.general import refit_cp
from jaxtensor.inference.common.calibration import reshape_for_mode
from jaxtensor.inference.slices.error_model import (
    MAX_MARQUARDT_STEPS,
    MAX_SWEEPS,
    Deviations,
    align_components,
    compute_batch_size,
    compute_fine_tolerance,
    get_parameters,
    refit_model,
)
from jaxtensor.inference.slices.units import Units, scale_rows

# A Tucker fit is slow only where its errors are far above this. CP can be slow without any noise.
_DRAW_TOLERANCE = 3e-4


@pytree_dataclass
class Weighted(Dense):
    """A complete tensor whose slices along `axis` are scaled, without being materialised.

    The scales go into the factors, so a batch of them shares one tensor in large products.
    """

    scales: Array
    axis: int = static_field()

    def project(self, state: None, factors: Sequence[Array], skip: int) -> tuple[Array, None]:
        if skip != self.axis:
            return super().project(state, scale_rows(factors, self.scales, self.axis), skip)
        others = [factor for mode, factor in enumerate(factors) if mode != skip]
        ranks = [factor.shape[1] for factor in others]
        if math.prod(ranks) > MAX_WEIGHTED_KRONECKER_COLUMNS:
            projected = super().project(state, factors, skip)[0]
        else:
            rows = functools.reduce(jnp.kron, [factor.T for factor in others])
            projected = matmul(rows, unfold(self.tensor, skip).T).reshape(*ranks, -1)
            projected = jnp.moveaxis(projected, -1, skip)
        return projected * reshape_for_mode(self.scales, skip, projected.ndim), state

    def compute_mttkrp(
        self, state: None, factors: Sequence[Array], skip: int
    ) -> tuple[Array, None]:
        scaled_factors = scale_rows(factors, self.scales, self.axis)
        product = super().compute_mttkrp(state, scaled_factors, skip)[0]
        return product * (self.scales[:, None] if skip == self.axis else 1), state

    def compute_residual_norm(self, state: None, model: Tucker | CP) -> Array:
        scaled = _scale_slices(Dense(self.tensor), self.scales, self.axis)
        return scaled.compute_residual_norm(state, model)

    def compute_residual(self, model: Tucker | CP) -> Array:
        return _scale_slices(Dense(self.tensor), self.scales, self.axis).compute_residual(model)


@jit(static_argnames=("objective", "n_draws"))
def bootstrap_units(
    source: Dense, model: Tucker | CP, objective: Objective, units: Units, key: Array, n_draws: int
) -> tuple[Deviations, list[Any], Array]:
    """Return the draws' deviations, their distances by mode, and which of them failed."""
    is_cp, (strengths, factors) = isinstance(model, CP), get_parameters(model, units.axis)
    tol = compute_fine_tolerance(source) if is_cp else _DRAW_TOLERANCE
    n_scores = model.factors[units.axis].shape[1]

    def compare_factors(old: Array, new: Array) -> tuple[Array, Array, Array]:
        cosines = compute_inner_products(new, old)
        orthogonal_part = project_off_factor(model, old, new)
        difference = new * jnp.where(jnp.diagonal(cosines) < 0, -1, 1) - old
        if is_cp:
            return difference, orthogonal_part, jnp.sum(orthogonal_part**2, axis=0)
        return difference, matmul(orthogonal_part, cosines), jnp.sum(orthogonal_part**2)

    def draw_refit(index: Array) -> tuple[Deviations, list[Any], Array]:
        draw_key = jax.random.fold_in(key, index)
        sampled_units = jax.random.randint(draw_key, (units.count,), 0, units.count)
        weights = jnp.zeros(units.count, source.dtype).at[sampled_units].add(1)
        scales = units.compute_scales(weights)
        data = Weighted(source.tensor, scales, units.axis)
        if not objective.orthogonal_start:
            resampled = _scale_slices(source, scales, units.axis)
            start = model._replace(factors=scale_rows(model.factors, scales, units.axis))
            fit = refit_cp(resampled, start, objective, MAX_MARQUARDT_STEPS, None)
        elif not source.has_shared_gram:
            fit = refit_model(_scale_slices(source, scales, units.axis), model, tol)
        elif isinstance(model, CP):
            fit = refit_model(data, model, tol)
        else:
            fit = _refit_weighted_tucker(data, model, tol)
        values, new_factors = get_parameters(align_components(fit.model, model), units.axis)
        parts = [
            (None,) * 3 if old is None else compare_factors(old, new)
            for old, new in zip(factors, new_factors, strict=True)
        ]
        vectors, across, distances = map(list, zip(*parts, strict=True))
        failed = ~fit.info.converged | (jnp.sum(scales > 0) < n_scores)
        distances = jax.tree.map(lambda leaf: jnp.where(failed, jnp.inf, leaf), distances)
        return Deviations(values - strengths, vectors, across), distances, failed

    batch_size = compute_batch_size(source.tensor.size)
    deviations, distances, failed = map_in_batches(draw_refit, n_draws, batch_size)
    return jax.tree.map(lambda leaf: leaf / math.sqrt(n_draws), deviations), distances, failed


def _refit_weighted_tucker(data: Weighted, start: Tucker, tol: float) -> Fit:
    """Run HOOI with one power step a mode: the batch shares its passes, so more save no time.

    The core holds half of the step of the units' mode, which saves most work on that long side.
    """
    axis = data.axis
    others = [mode for mode in range(start.core.ndim) if mode != axis]

    def compute_row_space(core: Array) -> tuple[Array, Array]:
        rows = unfold(core, axis).T
        return orthonormalize(rows), normalize_columns(rows)[1]

    def run_sweep(previous: Tucker) -> tuple[Tucker, Array]:
        factors, changes, before = list(previous.factors), [], compute_row_space(previous.core)[0]
        matrix = unfold(data.project(None, factors, axis)[0], axis)
        factors[axis] = orthonormalize(expand_first_mode(before.T, matrix.T).T)
        for mode in others:
            old, projected = factors[mode], data.project(None, factors, mode)[0]
            if mode == others[0]:
                after = compute_row_space(mode_product(projected, old.T, mode))
                changes.append(measure_subspace_change(before, *after))
            factors[mode], strengths = apply_power_step(unfold(projected, mode), old)
            changes.append(measure_subspace_change(old, factors[mode], strengths))
        core = mode_product(projected, factors[mode].T, mode)
        return Tucker(core, factors), jnp.max(jnp.stack(changes))

    model, info = iterate(run_sweep, start, n_iter_max=MAX_SWEEPS, tol=tol, dtype=data.dtype)
    residual_norm = data.compute_residual_norm(None, model)
    return Fit(canonicalize_tucker(model), residual_norm, flag_non_finite(info, model.core))


def _scale_slices(source: Dense, scales: Array, axis: int) -> Dense:
    tensor = source.tensor * reshape_for_mode(scales, axis, source.tensor.ndim)
    return dataclasses.replace(source, tensor=tensor)
