"""The result of `infer_regression`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.formats import Tucker
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.regression_fit import as_new_samples
from jaxtensor.core.validation.arrays import as_indices, is_traced, require_finite
from jaxtensor.core.validation.labels import align_labels, read_labels
from jaxtensor.inference.common.arguments import require_unbatched
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.result import LoadingInference, SubspaceInference
from jaxtensor.inference.regression.diagnostics import RegressionDiagnostics
from jaxtensor.inference.regression.error_model import (
    RegressionChecks,
    estimate_coefficients,
    estimate_inner_products,
    estimate_loadings,
)

_IMPRECISE_INTERCEPT = (
    "No claim: for the intercept and predictions, whose rounding errors are not small against "
    "their standard errors. Centre X and y, or call jax.config.update('jax_enable_x64', True)."
)


@pytree_dataclass
class RegressionInference(SubspaceInference, LoadingInference):
    """Regions, intervals, tests and checks for one Tucker regression.

    Attributes
    ----------
    noise
        The noise model. If it is "heteroskedastic", `sigma` is a root mean square over samples.
    origin
        The covariate tensor that was subtracted from `X` before its cast to float32, if any.
    df
        The degrees of freedom of the intervals' t distribution, or None for the normal one.
    """

    checks: RegressionChecks
    diagnostics: RegressionDiagnostics
    noise: str = static_field()
    df: float | None = static_field()
    origin: Array | None = None

    @property
    def model(self) -> Tucker:
        """The coefficients, in canonical form."""
        core, factors = self.diagnostics.tangent.model
        scale = self.diagnostics.y_unit / self.diagnostics.x_unit
        return Tucker(core * jnp.expand_dims(scale, range(scale.ndim, core.ndim)), factors)

    @property
    def intercept(self) -> Estimate:
        """The constant term."""
        if not self.diagnostics.has_intercept:
            raise ValueError("this model has no intercept; fit it with intercept=True.")
        return self.predict(np.zeros(self._shape, self.sigma.dtype))

    def entries(self, indices: Any = None) -> Estimate:
        """Estimate entries of the coefficient tensor.

        Parameters
        ----------
        indices : integer array_like, shape (..., d), optional
            The entries to estimate; by default, all.

        Returns
        -------
        Estimate
            Of shape `indices.shape[:-1]`, or `model.shape` without `indices`.
        """
        shape = self._shape
        indices = None if indices is None else as_indices(indices, shape)
        estimate = estimate_coefficients(self.diagnostics, indices, self._claim, self.df)
        return self._attach_labels(estimate) if indices is None else estimate

    def loadings(self, mode: int | str) -> Estimate:
        """Estimate the factor of a mode, corrected for shrinkage.

        The target is the basis of the true subspace that is closest to the estimate, as
        `jt.align(truth, inference.model)` gives it.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Estimate, shape (dimension, rank)
            The entries of the factor.
        """
        estimate = estimate_loadings(
            self.diagnostics, self._resolve_mode(mode), self._claim, self.df
        )
        return self._attach_labels(estimate, mode, None)

    def functional(self, Q: Any) -> Estimate:
        """Estimate the inner product of the coefficients with `Q`.

        Parameters
        ----------
        Q : array_like, shape (p_1, ..., p_d) or (n, p_1, ..., p_d)
            One tensor or a stack. A `Tucker` or `CP` model is expanded.

        Returns
        -------
        Estimate, shape () or (n,)
            One inner product per tensor.
        """
        weights = Q.to_tensor() if hasattr(Q, "to_tensor") else Q
        return self._estimate_linear(weights, "Q", "functional")

    def predict(self, X: Any, *, new_response: bool = False) -> Estimate:
        """Estimate the mean response at the covariates `X`.

        Parameters
        ----------
        X : array_like, shape (p_1, ..., p_d) or (n, p_1, ..., p_d)
            One covariate tensor or a stack.
        new_response : bool
            Whether the standard error includes the noise of a new observation, which gives
            prediction intervals. It needs `noise="iid"`.

        Returns
        -------
        Estimate, shape () or (n,)
            One prediction per tensor.
        """
        if new_response and self.noise != "iid":
            raise ValueError(
                "new_response=True needs noise='iid': with unequal variances, that of a new "
                "response is unknown. Intervals for the mean are available."
            )
        return self._estimate_linear(X, "X", "response" if new_response else "mean")

    def _estimate_linear(self, values: Any, name: str, target: str) -> Estimate:
        values = align_labels(values, self, name)
        origin = None if target == "functional" else self.origin
        samples, is_single = as_new_samples(values, self._shape, name, origin)
        estimate = estimate_inner_products(self.diagnostics, samples, target, self._claim, self.df)
        if not is_traced(estimate.value) and not np.isfinite(np.asarray(estimate.value)).all():
            require_finite(values, name)
        if is_single:
            return estimate[0]
        labels = read_labels(values) if hasattr(values, "dims") else None
        return dataclasses.replace(estimate, labels=labels and labels.select_axes([0]))

    @property
    def _claim(self) -> Array:
        return self.checks.passed if self.method == "calibrated" else self.checks.finite

    @property
    def _shape(self) -> tuple[int, ...]:
        require_unbatched(self.sigma)
        return self.diagnostics.tangent.model.shape

    def _format_description(self) -> list[str]:
        lines = [
            f"Tucker regression, {self.checks.n_samples} samples, {len(self.diagnostics.root)} "
            f"parameters, {self.noise} noise, {self.method} method",
            f"sigma = {self.sigma:.4g}, signal margin = {self.checks.margin:.3g}",
        ]
        if self.diagnostics.has_intercept:
            constant = self.intercept
            lines.append(
                f"intercept = {constant.value:.4g}, standard error {constant.standard_error:.3g}"
            )
            if np.isinf(constant.standard_error) and self.checks.passed:
                lines.insert(0, _IMPRECISE_INTERCEPT)
        return lines
