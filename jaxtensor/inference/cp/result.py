"""The result of `infer_cp`."""

from typing import Any

from jax import Array

from jaxtensor.core.fit import Objective
from jaxtensor.core.formats import CP
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import as_indices, as_weight_tensor
from jaxtensor.core.validation.labels import align_labels, align_vector
from jaxtensor.inference.common.arguments import require_component, require_unbatched
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.regions import Region
from jaxtensor.inference.common.result import (
    FactorInference,
    Summary,
    describe_components,
    describe_fit,
    summarize_components,
)
from jaxtensor.inference.cp.checks import GeneralCPChecks
from jaxtensor.inference.cp.error_model import AsymptoticErrorModel, CalibratedErrorModel, CPChecks
from jaxtensor.inference.cp.general_error_model import GeneralErrorModel


@pytree_dataclass
class CPInference(FactorInference):
    """Regions, intervals and checks for CP components, in the fit's order and signs.

    Attributes
    ----------
    model
        The fit, with unit vectors.
    kurtosis
        The noise's fourth moment over its squared variance.
    checks
        Those of a Tucker inference, and that the components are orthogonal or, for a general
        model, that they are unique and not degenerate.
    """

    model: CP
    kurtosis: Array
    checks: CPChecks | GeneralCPChecks
    error_model: CalibratedErrorModel | AsymptoticErrorModel | GeneralErrorModel

    @property
    def weights(self) -> Estimate:
        """The true weights, corrected for their upward bias."""
        return self.error_model.estimate_weights()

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
        mode = self._resolve_mode(mode)
        require_component(component, self.model.rank)
        return self._attach_labels(self.error_model.build_region(mode, component), mode)

    def loadings(self, mode: int | str) -> Estimate:
        """Estimate the (dimension, rank) factor of a mode, corrected for shrinkage.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Estimate, shape (dimension, rank)
            The entries of the factor.
        """
        estimate = self.error_model.estimate_linear_forms(self._resolve_mode(mode), None)
        return self._attach_labels(estimate, mode, None)

    def linear_form(self, mode: int | str, direction: Any) -> Estimate:
        """Estimate the inner product of a vector with each component's true vector in a mode.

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
        direction = align_vector(direction, self, mode, "direction")
        shape, dtype = self.model.shape[mode : mode + 1], self.sigma.dtype
        direction = as_weight_tensor(direction, shape, dtype, "direction")
        return self.error_model.estimate_linear_forms(mode, direction)

    def entries(self, indices: Any = None, *, thresholded: bool = True) -> Estimate:
        """Estimate entries of the noiseless tensor.

        Parameters
        ----------
        indices : integer array_like, shape (..., d), optional
            The entries to estimate; by default, all.
        thresholded : bool
            Under the asymptotic method for orthogonal components, True gives interval (5.5) of Xia,
            Zhang and Zhou, and False gives (5.4).

        Returns
        -------
        Estimate
            Of shape `indices.shape[:-1]`, or `model.shape` without `indices`.
        """
        require_unbatched(self.sigma)
        indices = None if indices is None else as_indices(indices, self.model.shape)
        if isinstance(self.error_model, AsymptoticErrorModel):
            estimate = self.error_model.estimate_entries(indices, thresholded)
        elif thresholded:
            estimate = self.error_model.estimate_entries(indices)
        else:
            raise ValueError(
                "thresholded=False applies only to method='asymptotic' with orthogonal components."
            )
        return self._attach_labels(estimate) if indices is None else estimate

    def functional(self, Q: Any) -> Estimate:
        """Estimate the inner product of the noiseless tensor with `Q`.

        Parameters
        ----------
        Q : array_like, shape `model.shape`
            The weight of each entry.

        Returns
        -------
        Estimate, shape ()
            The sum of the entries times `Q`.
        """
        require_unbatched(self.sigma)
        if isinstance(self.error_model, AsymptoticErrorModel):
            raise ValueError("the published theory has no functionals; use the default method.")
        Q = as_weight_tensor(align_labels(Q, self, "Q"), self.model.shape, self.sigma.dtype, "Q")
        return self.error_model.estimate_functional(Q)

    def summary(self, confidence_level: float = 0.95) -> Summary:
        """Describe the inference: failed checks first, then each component's weight and angles.

        Parameters
        ----------
        confidence_level : float
            The coverage probability, between 0 and 1.

        Returns
        -------
        Summary
            The heading lines and the table.
        """
        heading = [
            *self.checks.format_summary_lines(self.method, self.mode_names),
            *self._format_description(),
            f"sigma = {self.sigma:.4g}, kurtosis = {self.kurtosis:.3g}, "
            f"signal margin = {self.checks.margin:.3g}",
        ]
        return summarize_components(heading, self, range(len(self.model.factors)), confidence_level)

    def _format_description(self) -> list[str]:
        return [
            describe_fit(self.model, self.explained),
            f"Orthogonal components, iid noise, {self.method} method",
        ]

    def __repr__(self) -> str:
        shape, rank = self.model.shape, self.model.rank
        return f"{type(self).__name__}(shape={shape}, rank={rank}, {self.method}, {self.checks!r})"


@pytree_dataclass
class GeneralCPInference(CPInference):
    """A `CPInference` for components that need not be orthogonal. Heuristic.

    Attributes
    ----------
    observed_share
        The fraction of the entries that is observed, or None for complete data.
    core_consistency
        In percent, or None when no tensor was given. No claim depends on it.
    objective
        The problem that `model` solves, including any non-negativity.
    """

    checks: GeneralCPChecks
    error_model: GeneralErrorModel
    observed_share: Array | None
    core_consistency: Array | None
    objective: Objective = static_field()

    def _format_description(self) -> list[str]:
        components = describe_components(self.objective.nonnegative, self.mode_names)
        consistency = self.core_consistency
        return [
            describe_fit(self.model, self.explained, self.observed_share),
            f"{components}, iid noise, {self.method} method",
            f"Weakest weight: {self.checks.weight_z_score:.3g} standard errors"
            + ("" if consistency is None else f"; core consistency = {consistency:.1f}%"),
        ]
