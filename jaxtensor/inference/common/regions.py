"""Confidence regions and tests for subspaces."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri
from jax.typing import ArrayLike

from jaxtensor.core.executables import jit
from jaxtensor.core.kernels import compute_inner_products
from jaxtensor.core.linalg.orthogonal import compute_sin_theta_squared, orthonormalize
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import (
    as_factor,
    as_factors,
    as_float_array,
    get_factors,
    is_traced,
)
from jaxtensor.core.validation.labels import Labels, align_model, align_vector
from jaxtensor.core.validation.options import as_significance
from jaxtensor.inference.common.arguments import require_unbatched
from jaxtensor.inference.common.f_distribution import compute_f_survival, compute_f_upper_quantile

# Columns at a smaller angle get the slow, exact test of independence.
_MIN_INDEPENDENT_SINE = 0.05


class TestResult(NamedTuple):
    """A test statistic and the probability of a larger one under the hypothesis."""

    statistic: Array
    pvalue: Array


def subspace_distance(first: Any, second: Any) -> Array:
    """Return the squared Frobenius sin-theta distance between two column spaces.

    Parameters
    ----------
    first, second : array_like, shape (dimension, rank) or (dimension,)
        Bases with independent columns, which need not be orthonormal.

    Returns
    -------
    Array, shape ()
        The sum of the squared sines of the principal angles.
    """
    second = align_vector(second, first, 0, "the second subspace")
    first = as_float_array(first, "the first subspace", for_jit=True)
    if first.ndim not in (1, 2) or not first.size:
        raise ValueError(f"the first subspace has shape {first.shape}; expected (dimension, rank).")
    shape = len(first), first.size // len(first)
    return _compute_validated_distance(as_factor(first, shape, "the first subspace"), second)


def _compute_validated_distance(first: Array, second: Any) -> Array:
    second = as_factor(second, (len(first), first.shape[1]), "the subspace")
    distance, may_be_dependent = _compute_distance(first, second)
    if is_traced(may_be_dependent) or np.asarray(may_be_dependent):
        _require_independent(first, "the first subspace")
        _require_independent(second, "the subspace")
    return distance


def _require_independent(basis: Array, name: str) -> None:
    if is_traced(basis):
        return
    # NumPy's own tolerance grows with the length, and depends on the columns' scales.
    columns, limits = np.asarray(basis), np.finfo(basis.dtype)
    scaled = columns / np.maximum(np.abs(columns).max(axis=0), limits.tiny)
    if np.linalg.matrix_rank(scaled.astype(float), rtol=10 * limits.eps) < basis.shape[1]:
        raise ValueError(f"the {basis.shape[1]} columns of {name} must be linearly independent.")


@jit
def _compute_distance(first: Array, second: Array) -> tuple[Array, Array]:
    """Return the distance, and whether some column lies close to the span of those before it."""
    dtype, (size, rank) = jnp.result_type(first, second), first.shape
    if size <= rank:
        return jnp.zeros((), dtype), jnp.asarray(True)
    matrices = first.astype(dtype), second.astype(dtype)
    bases = list(map(orthonormalize, matrices))
    triangles = jnp.abs(jnp.stack(list(map(compute_inner_products, bases, matrices))))
    limits = _MIN_INDEPENDENT_SINE * jnp.max(triangles, axis=1)
    is_independent = jnp.diagonal(triangles, 0, 1, 2) > limits
    return compute_sin_theta_squared(*bases), ~jnp.all(is_independent)


@pytree_dataclass
class Region:
    """The subspaces within some squared Frobenius sin-theta distance of an estimate.

    Without a claim, the region is the whole space: an infinite radius, and p-values of 1.

    Attributes
    ----------
    center
        An orthonormal basis of the estimate.
    expected_distance
        The mean distance from the estimate to the truth.
    degrees
        Twice the squared mean of that distance over its variance.
    makes_claim
        Whether the region is valid; if False, it is the whole space.
    residual_df
        The degrees of freedom of sigma in the F distribution, or None for the normal limit.
    draws
        Bootstrap values of the distance over its mean. If given, they replace those distributions.
    labels
        The labels of the rows of `center`, to which a labelled subspace is aligned.
    """

    center: Array
    expected_distance: Array
    degrees: Array
    makes_claim: Array
    residual_df: Array | float | None
    draws: Array | None = None
    labels: Labels | None = static_field(default=None)

    def radius(self, confidence_level: ArrayLike = 0.95) -> Array:
        """Return the largest distance inside the region.

        Parameters
        ----------
        confidence_level : float or array_like
            One or several coverage probabilities.

        Returns
        -------
        Array, of the shape of `confidence_level`
            In squared Frobenius sin-theta; infinite without a claim.
        """
        return self._compute_radius(as_significance(confidence_level, self.center.dtype))

    def distance(self, subspace: Any) -> Array:
        """Return the distance from the estimate to the span of `subspace`.

        Parameters
        ----------
        subspace : array_like, shape (dimension, rank)
            A basis with independent columns.

        Returns
        -------
        Array, shape ()
            The squared Frobenius sin-theta distance.
        """
        require_unbatched(self.expected_distance)
        subspace = align_vector(subspace, self.labels, 0, "the subspace")
        return _compute_validated_distance(self.center, subspace)

    def contains(self, subspace: Any, confidence_level: ArrayLike = 0.95) -> Array:
        """Return whether the span of `subspace` lies in the region.

        Parameters
        ----------
        subspace : array_like, shape (dimension, rank)
            A basis with independent columns.
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        boolean Array, shape ()
            True without a claim.
        """
        alpha = as_significance(confidence_level, self.center.dtype)
        return self.test(subspace).pvalue >= alpha

    def test(self, subspace: Any) -> TestResult:
        """Test that the span of a (dimension, rank) matrix is the true subspace.

        The statistic is the distance over its mean, an F ratio, under the calibrated method, and
        the standardised distance, a normal score, under the asymptotic one.

        Parameters
        ----------
        subspace : array_like, shape (dimension, rank)
            A basis with independent columns.

        Returns
        -------
        TestResult
            The scalar `statistic` and `pvalue`.
        """
        return _test_distance(self._drop_center(), self.distance(subspace), self._is_whole_space)

    def _compute_radius(self, alpha: Array) -> Array:
        return _compute_radius(self._drop_center(), alpha, self._is_whole_space)

    def _drop_center(self) -> "Region":
        """Remove `center` and `labels`, so that regions of all shapes share their executables."""
        return dataclasses.replace(self, center=None, labels=None)  # type: ignore[arg-type]

    @property
    def _shape(self) -> tuple[int, int]:
        return self.center.shape[-2], self.center.shape[-1]

    @property
    def _is_whole_space(self) -> bool:
        return self._shape[0] == self._shape[1]

    def __repr__(self) -> str:
        claim = self.makes_claim
        suffix = "" if is_traced(claim) or claim.ndim else f", makes_claim={claim}"
        return f"Region(dimension={self._shape[0]}, rank={self._shape[1]}{suffix})"


def build_asymptotic_region(center: Array, row_variances: Array) -> Region:
    """Return the asymptotic region, for the variances sigma^2 / singular value^2."""
    mean, degrees = compute_distance_moments(len(center), jnp.diag(row_variances))
    return Region(center, mean, degrees, jnp.isfinite(mean) & (mean > 0), None)


def compute_distance_moments(
    n_rows: Array | int, row_covariance: Array, row_df: Array | int | None = None
) -> tuple[Array, Array]:
    """Return the mean and chi-square degrees of the summed squares of Gaussian rows.

    Rows of unequal variance, or dependent ones, count as only `row_df` in the degrees.
    """
    trace = jnp.trace(row_covariance)
    relative = row_covariance / jnp.where(trace > 0, trace, 1)
    row_df = jnp.maximum(n_rows if row_df is None else row_df, 1)
    degrees = row_df / jnp.maximum(jnp.sum(relative**2), 1 / len(relative))
    return n_rows * trace, degrees


@jit
def _compute_radius(region: Region, alpha: Array, is_whole_space: bool) -> Array:
    if region.draws is not None:
        descending = jnp.append(jnp.inf, -jnp.sort(-region.draws))
        ratio = descending[jnp.ceil(alpha * len(descending) - 0.5).astype(jnp.int32)]
    elif region.residual_df is None:
        ratio = 1 - ndtri(alpha) * jnp.sqrt(2 / region.degrees)
    else:
        ratio = jnp.vectorize(compute_f_upper_quantile)(alpha, region.degrees, region.residual_df)
    radius = jnp.where(is_whole_space, 0, region.expected_distance * ratio)
    return jnp.where(region.makes_claim, radius, jnp.inf)


@jit
def _test_distance(region: Region, distance: Array, is_whole_space: bool) -> TestResult:
    ratio = distance.astype(region.degrees.dtype) / region.expected_distance
    if region.draws is not None:
        # The observed value counts as half a draw, which keeps p-values clear of the usual levels.
        n_above = jnp.sum(region.draws >= ratio, dtype=ratio.dtype)
        statistic, pvalue = ratio, (n_above + 0.5) / (len(region.draws) + 1)
    elif region.residual_df is None:
        statistic = (ratio - 1) * jnp.sqrt(region.degrees / 2)
        pvalue = ndtr(-statistic)
    else:
        statistic, pvalue = ratio, compute_f_survival(ratio, region.degrees, region.residual_df)
    is_informative = region.makes_claim & jnp.logical_not(is_whole_space)
    return TestResult(jnp.where(is_informative, statistic, 0), jnp.where(is_informative, pvalue, 1))


@pytree_dataclass
class JointRegion:
    """A region for all modes at once.

    The modes' errors are independent in the limit, so each of d modes gets the level
    `confidence_level ** (1 / d)`. A mode of full rank is known exactly and does not count.
    That level is also safe for dependent Gaussian errors, as under `IndependentSlices`.

    Attributes
    ----------
    skipped
        The index of a mode that has no region, if there is one.
    labels
        The labels of all modes, to which labelled subspaces are aligned.
    """

    regions: Sequence[Region]
    skipped: int | None = static_field(default=None)
    labels: Labels | None = static_field(default=None)

    @property
    def makes_claim(self) -> Array:
        """Whether the region is valid; if False, it is the whole space."""
        return jnp.all(jnp.stack([region.makes_claim for region in self.regions]), axis=0)

    def radius(self, confidence_level: ArrayLike = 0.95) -> Array:
        """Return the radius of each mode at a joint confidence level.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Array, shape (..., n_regions)
            In squared Frobenius sin-theta; infinite without a claim.
        """
        alpha = as_significance(confidence_level, self.regions[0].center.dtype)
        mode_alpha = -jnp.expm1(jnp.log1p(-alpha) / self._n_estimated)
        return jnp.stack([region._compute_radius(mode_alpha) for region in self.regions], axis=-1)

    def contains(self, subspaces: Any, confidence_level: ArrayLike = 0.95) -> Array:
        """Return whether all of `subspaces` lie in the region.

        Parameters
        ----------
        subspaces : Fit, Tucker or sequence of array_like
            One (dimension, rank) basis per mode.
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        boolean Array, shape ()
            True without a claim.
        """
        alpha = as_significance(confidence_level, self.regions[0].center.dtype)
        return self.test(subspaces).pvalue >= alpha

    def test(self, subspaces: Any) -> TestResult:
        """Test all subspaces at once.

        Parameters
        ----------
        subspaces : Fit, Tucker or sequence of array_like
            One (dimension, rank) basis per mode.

        Returns
        -------
        TestResult
            The smallest of the modes' p-values as `statistic`, and the joint `pvalue`.
        """
        factors, labels = get_factors(subspaces), self.labels
        modes = [mode for mode in range(len(self.regions) + 1) if mode != self.skipped]
        modes = modes[: len(self.regions)]
        includes_skipped = isinstance(factors, Sequence) and len(factors) == len(self.regions) + 1
        if includes_skipped and self.skipped is not None:
            labels = labels and labels.drop_coordinates([self.skipped])
            factors = get_factors(align_model(subspaces, labels, "subspaces"))
            subspaces = [factors[mode] for mode in modes]
        else:
            subspaces = align_model(subspaces, labels and labels.select_axes(modes), "subspaces")
        shape, rank = zip(*(region._shape for region in self.regions), strict=True)
        pairs = zip(self.regions, as_factors(subspaces, shape, rank, "subspaces"), strict=True)
        pvalues = [region.test(factor).pvalue for region, factor in pairs]
        return _combine_pvalues(pvalues, self._n_estimated)

    @property
    def _n_estimated(self) -> int:
        return max(1, sum(not region._is_whole_space for region in self.regions))


@jit(static_argnums=1)
def _combine_pvalues(pvalues: list[Array], count: int) -> TestResult:
    smallest = jnp.min(jnp.stack(pvalues))
    return TestResult(smallest, -jnp.expm1(count * jnp.log1p(-smallest)))
