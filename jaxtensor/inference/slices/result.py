"""The result of `infer_tucker` and `infer_cp` under `IndependentSlices`."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.executables import jit
from jaxtensor.core.fit import Objective
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul
from jaxtensor.core.linalg.scaling import compute_scale
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import as_weight_tensor
from jaxtensor.core.validation.labels import align_vector, format_mode, resolve_mode
from jaxtensor.core.validation.options import require_choice
from jaxtensor.inference.common.arguments import require_component, require_unbatched
from jaxtensor.inference.common.calibration import estimate_rounding_error
from jaxtensor.inference.common.estimate import Estimate, build_estimate
from jaxtensor.inference.common.regions import JointRegion, Region
from jaxtensor.inference.common.result import (
    FactorInference,
    Summary,
    describe_components,
    describe_fit,
    summarize_components,
    summarize_regions,
)
from jaxtensor.inference.slices.checks import SliceChecks
from jaxtensor.inference.slices.error_model import Deviations

# The derivative does not rotate singular vectors whose values agree about this closely.
_TIE_TOLERANCE = 1e-3
# Beyond this mean squared error, a singular vector could swap indices with its neighbour.
_MAX_VECTOR_ERROR = 0.1
_BIASED_STRENGTHS = (
    "No claim: for some singular values or weights, whose bias from poorly observed slices or "
    "from rounding is not small against their standard errors. Drop such slices, or call "
    "jax.config.update('jax_enable_x64', True)."
)


@pytree_dataclass
class SliceInference(FactorInference):
    """Statements about the population that the units were drawn from.

    Attributes
    ----------
    model
        The estimate: the given fit, continued to convergence.
    sigma
        The root mean square of the residual. No statement depends on it.
    axis, n_units
        The index of the units' mode, and their number.
    objective
        The problem that `model` solves, including any non-negativity.
    """

    observed_share: Array | None
    checks: SliceChecks
    regions: list[Any]
    strengths: Estimate
    deviations: Deviations
    axis: int = static_field()
    n_units: int = static_field()
    objective: Objective = static_field()

    def entries(self, indices: Any = None) -> NoReturn:
        """Raise ValueError: an entry belongs to one unit."""
        self._raise_unsupported("entries")

    def functional(self, Q: Any) -> NoReturn:
        """Raise ValueError: entries belong to single units."""
        self._raise_unsupported("functionals of entries")

    def _raise_unsupported(self, quantity: str) -> NoReturn:
        raise ValueError(
            f"IndependentSlices has no error bars for {quantity}: comparing units says nothing "
            "about any one of them. For complete data with independent entries, use "
            "noise='heteroskedastic' or 'iid'. jt.score_slices gives the units' scores."
        )

    def _resolve_mode(self, mode: int | str) -> int:
        return self._resolve_other_mode(super()._resolve_mode(mode))

    def _resolve_other_mode(self, mode: int | str) -> int:
        """Return the index of any mode but that of the units."""
        if (index := resolve_mode(mode, len(self.regions), self.mode_names)) == self.axis:
            self._raise_unsupported(
                f"{format_mode(index, self.mode_names)}, which runs over the units"
            )
        return index

    @jit
    def _build_estimate(
        self, value: Array, rows: Array, shrinkage: Array, claim: Any = True
    ) -> Estimate:
        """Combine the linear error with the shrinkage from normalising a perturbed vector."""
        variance = jnp.sum(rows**2, axis=0) + (shrinkage / 2) ** 2
        error = jnp.sqrt(variance + estimate_rounding_error(jnp.ones_like(value)) ** 2)
        return build_estimate(value, error, self.checks.passed & claim, self.strengths.df)

    @jit
    def _estimate_vectors(self, factor: Array, rows: Array, claim: Any = True) -> Estimate:
        return self._build_estimate(factor, rows, factor * jnp.sum(rows**2, axis=(0, 1)), claim)

    def _format_heading(self) -> list[str]:
        require_unbatched(self.sigma)
        n_slices, n_rows = self.model.shape[self.axis], len(self.deviations.strengths)
        slice_note = "" if n_slices == self.n_units else f", made of {n_slices} slices"
        method = f"bootstrap of {n_rows} draws" if self.method == "bootstrap" else "sandwich errors"
        lines = [
            *self.checks.format_summary_lines(self.method, self.mode_names),
            describe_fit(self.model, self.explained, self.observed_share),
            f"Noise: {self.n_units} independent units along "
            f"{format_mode(self.axis, self.mode_names)}{slice_note}; {method}",
        ]
        if self.objective.nonnegative:
            lines.insert(-1, describe_components(self.objective.nonnegative, self.mode_names))
        if self.checks.passed and np.isinf(self.strengths.standard_error).any():
            lines.insert(0, _BIASED_STRENGTHS)
        iid = "reject" if jax.device_get(self.checks.residuals).rejects_iid else "do not reject"
        return [*lines, f"sigma = {self.sigma:.4g}; the residuals {iid} iid noise (not assumed)"]

    def __repr__(self) -> str:
        sizes = f"shape={self.model.shape}, rank={self.model.rank}, {self.n_units} units"
        return f"{type(self).__name__}({sizes}, {self.method}, {self.checks!r})"


@pytree_dataclass
class SliceTuckerInference(SliceInference):
    """Regions and intervals for the population's best subspaces, in all modes but the units'."""

    model: Tucker

    def subspace(self, mode: int | str) -> Region:
        """Return the confidence region for the subspace of one mode.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Region
            Its `center` has shape (dimension, rank).
        """
        return self._attach_labels(self.regions[self._resolve_other_mode(mode)], mode)

    def subspaces(self) -> JointRegion:
        """Return the region for all modes but the units' at once.

        Returns
        -------
        JointRegion
            It covers all its modes at once with the stated probability.
        """
        regions = [region for region in self.regions if region]
        return self._attach_labels(JointRegion(regions, self.axis))

    def loadings(self, mode: int | str, *, target: str = "subspace") -> Estimate:
        """Estimate the factor of a mode.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.
        target : {"subspace", "singular"}
            With "subspace", the basis of the population's subspace that is closest to the estimate,
            as `jt.align(truth, inference.model)` gives it. With "singular", the population's
            singular vectors, up to sign; one whose singular value is nearly tied gets no claim.

        Returns
        -------
        Estimate, shape (dimension, rank)
            The entries of the factor.
        """
        require_choice(target, ("subspace", "singular"), "target")
        mode = self._resolve_mode(mode)
        factor = self.model.factors[mode]
        if target == "singular":
            claim = self._find_distinct_vectors(mode)
            estimate = self._estimate_vectors(factor, self.deviations.vectors[mode], claim)
            return self._attach_labels(estimate, mode, None)
        rows = self.deviations.across[mode]
        stacked = rows.reshape(-1, factor.shape[1])
        shrinkage = matmul(factor, compute_inner_products(stacked, stacked))
        return self._attach_labels(self._build_estimate(factor, rows, shrinkage), mode, None)

    def singular_values(self, mode: int | str) -> Estimate:
        """Estimate the population's singular values in one mode, for a sample of this size.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Estimate, shape (rank,)
            In the order of the factor's columns.
        """
        mode = self._resolve_mode(mode)
        values, claim = self._get_singular_values(mode), self._find_distinct_vectors(mode)
        return build_estimate(values.value, values.standard_error, claim, values.df)

    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference: rejected assumptions first, then each mode's radius.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Summary
            The heading lines and the table.
        """
        heading = self._format_heading()
        return summarize_regions(heading, self.regions, self.mode_names, confidence_level)

    def _get_singular_values(self, mode: int) -> Estimate:
        start = sum(self.model.rank[:mode])
        return self.strengths[start : start + self.model.rank[mode]]

    @jit(static_argnums=1)
    def _find_distinct_vectors(self, mode: int) -> Array:
        """Return which singular vectors are well defined."""
        values = self._get_singular_values(mode).value
        n_tied = jnp.sum(jnp.abs(values[None] / values[:, None] - 1) < _TIE_TOLERANCE, axis=0)
        errors = jnp.sum(self.deviations.vectors[mode] ** 2, axis=(0, 1))
        return (n_tied == 1) & (errors <= _MAX_VECTOR_ERROR)


@pytree_dataclass
class SliceCPInference(SliceInference):
    """Regions and intervals for the population's best components, in the fit's order and signs."""

    model: CP

    @property
    def weights(self) -> Estimate:
        """The population's weights, for a sample of this size. They include the scores' noise."""
        return self.strengths

    def vector(self, mode: int | str, component: int = 0) -> Region:
        """Return the region for one vector, up to sign. Distance is 1 minus the squared cosine.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.
        component : int
            The index of a component.

        Returns
        -------
        Region
            Its `center` has shape (dimension, 1).
        """
        regions = self.regions[self._resolve_mode(mode)]
        require_component(component, self.model.rank)
        return self._attach_labels(_select_member(regions, component), mode)

    def loadings(self, mode: int | str) -> Estimate:
        """Estimate the (dimension, rank) factor of a mode.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Estimate, shape (dimension, rank)
            The entries of the factor.
        """
        mode = self._resolve_mode(mode)
        estimate = self._estimate_vectors(self.model.factors[mode], self.deviations.across[mode])
        estimate = dataclasses.replace(estimate, nonnegative=mode in self.objective.nonnegative)
        return self._attach_labels(estimate, mode, None)

    def linear_form(self, mode: int | str, direction: Any) -> Estimate:
        """Estimate the inner product of a vector with each component's vector in a mode.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.
        direction : array_like, shape (dimension,)
            The vector, of any norm.

        Returns
        -------
        Estimate, shape (rank,)
            One inner product per component.
        """
        mode = self._resolve_mode(mode)
        factor, rows = self.model.factors[mode], self.deviations.across[mode]
        direction = align_vector(direction, self, mode, "direction")
        direction = as_weight_tensor(direction, factor.shape[:1], factor.dtype, "direction")
        scale = compute_scale(direction)
        value, changes = matmul(direction / scale, factor), matmul(direction / scale, rows)
        estimate = self._build_estimate(value, changes, value * jnp.sum(rows**2, axis=(0, 1)))
        return jax.tree.map(lambda leaf: leaf * scale, estimate)

    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference: rejected assumptions first, then each weight and its angles.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Summary
            The heading lines and the table.
        """
        modes = [mode for mode in range(len(self.regions)) if mode != self.axis]
        return summarize_components(self._format_heading(), self, modes, confidence_level)


@jit
def _select_member(batch: Any, index: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], batch)
