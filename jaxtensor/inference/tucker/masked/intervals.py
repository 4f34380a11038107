"""Standard errors with a mask: those for complete data, times each statement's design effect."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxtensor.core.kernels import matmul
from jaxtensor.core.kernels.thresholds import get_block_sizes
from jaxtensor.core.linalg.contract import fold
from jaxtensor.core.linalg.orthogonal import project_onto_complement
from jaxtensor.core.pytree import pytree_dataclass
from jaxtensor.inference.common import variances
from jaxtensor.inference.common.calibration import compute_strengths
from jaxtensor.inference.common.cp_covariance import select_mode_row
from jaxtensor.inference.tucker.intervals import Moments, TuckerErrors, compute_gaps
from jaxtensor.inference.tucker.masked.covariance import (
    Covariance,
    compute_entry_variances,
    compute_inner_product,
)
from jaxtensor.inference.tucker.masked.tangent import Parameters, Tangent


@pytree_dataclass
class MaskedErrors(TuckerErrors):
    """A masked fit, whose `unit` is the noise that gives complete data the same mean error.

    Attributes
    ----------
    bases
        Those of the model's `Tangent`.
    covariance, variance_scale
        The inverse information, and the factor that gives its variances in `unit` squared.
    step
        The change that removes the bias of any ridge, in `unit`.
    """

    bases: list[Array] = dataclasses.field(kw_only=True)
    covariance: Covariance = dataclasses.field(kw_only=True)
    variance_scale: Array = dataclasses.field(kw_only=True)
    step: Parameters = dataclasses.field(kw_only=True)

    @property
    def tangent(self) -> Tangent:
        """The tangent space at `model`."""
        return Tangent(self.model.factors, self.bases)

    @property
    def max_batch_size(self) -> int:
        row_entries = sum(math.prod(root.shape[1:]) for root in self.covariance.roots[:-1])
        return max(get_block_sizes().refit_entries // row_entries, 1)

    def compute_entry_moments(self) -> Moments:
        plain_roots = [jnp.diag(1 / values) for values in compute_strengths(self.model.core)]
        leverages = variances.compute_entry_variances(self.model, plain_roots)[0]
        masked = compute_entry_variances(self.covariance, self.tangent)
        return self._apply_design_effect(super().compute_entry_moments(), masked, leverages)

    def compute_functional_moments(self, weights: Array) -> Moments:
        gradient = self.tangent.compute_gradient(weights)
        complete = compute_inner_product(gradient, self.tangent.project_gradient(gradient))
        moments = super().compute_functional_moments(weights)
        assert moments.bias is not None
        moments = moments._replace(bias=moments.bias - compute_inner_product(gradient, self.step))
        masked = self.covariance.compute_variance(gradient)
        return self._apply_design_effect(moments, masked, complete)

    def compute_singular_value_moments(self, mode: int) -> tuple[Array, Array]:
        values, errors = super().compute_singular_value_moments(mode)
        selectors = jax.vmap(jnp.diag)(jnp.eye(len(values), dtype=values.dtype))
        gradients = self._compute_mixing_gradients(mode, selectors)
        shifts = jax.vmap(compute_inner_product, (0, None))(gradients, self.step)
        effects = jax.vmap(self.covariance.compute_variance)(gradients) * self.variance_scale
        return values + shifts * errors, errors * jnp.sqrt(effects)

    def compute_rotation_variances(self, mode: int) -> Array:
        values, factor = compute_strengths(self.model.core)[mode], self.model.factors[mode]
        rank, identity = len(values), jnp.eye(len(values), dtype=values.dtype)
        # Vector k turns towards vector l by (s_k E[l, k] + s_l E[k, l]) / (s_k^2 - s_l^2).
        gains = values / (values + values[:, None]) / compute_gaps(values)

        def compute_column(selector: Array) -> Array:
            towards = matmul(gains, selector)[:, None, None] * identity[:, :, None] * selector
            away = matmul(selector, gains)[:, None, None] * identity[:, None] * selector[:, None]
            gradients = self._compute_mixing_gradients(mode, towards - away)
            images = jax.vmap(self.covariance.apply)(gradients)
            pairs = zip(gradients, images, strict=True)
            covariance = sum(matmul(g.reshape(rank, -1), x.reshape(rank, -1).T) for g, x in pairs)
            # Unlike for complete data, the errors inside and outside the subspace are correlated.
            cross = project_onto_complement(factor, matmul(images[mode], selector / values).T)
            return jnp.sum(factor * (matmul(factor, covariance) + 2 * cross), axis=1)

        return jax.vmap(compute_column, out_axes=1)(identity) * self.variance_scale

    def select_entry(self, index: Array) -> "MaskedErrors":
        row_blocks, roots = list(self.covariance.row_blocks), self.covariance.roots
        for mode, row in enumerate(index):
            roots = select_mode_row(roots, mode, row)
            if (blocks := row_blocks[mode]) is not None:
                row_blocks[mode] = select_mode_row([blocks], 0, row)[0]
        model = super().select_entry(index).model
        return dataclasses.replace(self, model=model, covariance=Covariance(row_blocks, roots))

    def _compute_mixing_gradients(self, mode: int, matrices: Array) -> Parameters:
        """Return the gradient of <A, E> for each A in `matrices`.

        E is the error of the mode's unfolding, between its left and right singular vectors.
        """
        tangent = self.tangent
        return jax.vmap(
            lambda matrix: tangent.lift_core(
                fold(matmul(matrix, self.bases[mode]), mode, tangent.rank)
            )
        )(matrices)

    def _apply_design_effect(self, moments: Moments, masked: Array, complete: Array) -> Moments:
        is_positive = complete > 0
        effect = masked * self.variance_scale / jnp.where(is_positive, complete, 1)
        effect = jnp.where(is_positive, effect, 1)
        curvature = None if moments.curvature is None else moments.curvature * effect
        return moments._replace(variance=moments.variance * effect, curvature=curvature)
