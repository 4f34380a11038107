"""The result of `infer_tucker`."""

from typing import Any

from jax import Array

from jaxtensor.core.formats import Tucker
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import as_indices, as_weight_tensor
from jaxtensor.core.validation.labels import align_labels
from jaxtensor.core.validation.options import require_choice
from jaxtensor.inference.common.arguments import require_unbatched
from jaxtensor.inference.common.estimate import Estimate
from jaxtensor.inference.common.result import FactorInference, SubspaceInference, describe_fit
from jaxtensor.inference.tucker.error_model import TuckerChecks
from jaxtensor.inference.tucker.intervals import (
    TuckerErrors,
    estimate_entries,
    estimate_functional,
    estimate_loadings,
    estimate_singular_values,
    measure_rotation,
)
from jaxtensor.inference.tucker.whitening import FactorCovariance


@pytree_dataclass
class TuckerInference(SubspaceInference, FactorInference):
    """Regions, intervals, tests and checks for one Tucker fit.

    Attributes
    ----------
    model
        The estimate that the statements are about, in canonical form. Under heteroskedastic noise
        it is a weighted refit, and more accurate than the fit that was passed.
    observed_share
        The fraction of the entries that is observed, or None for complete data.
    """

    checks: TuckerChecks
    model: Tucker
    errors: TuckerErrors
    factor_covariances: list[FactorCovariance]
    df: float = static_field()
    observed_share: Array | None = None

    @property
    def noise_scales(self) -> list[Array] | None:
        """Each mode's slice scales, or None for iid noise. Their product is sd / `sigma`."""
        return self.errors.scales

    def entries(self, indices: Any = None) -> Estimate:
        """Estimate entries of the noiseless tensor.

        Parameters
        ----------
        indices : integer array_like, shape (..., d), optional
            The entries to estimate; by default, all.

        Returns
        -------
        Estimate
            Of shape `indices.shape[:-1]`, or `model.shape` without `indices`.
        """
        indices = None if indices is None else as_indices(indices, self.model.shape)
        estimate = estimate_entries(self.errors, indices, self._get_claim("entries"), self.df)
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
        Q = as_weight_tensor(align_labels(Q, self, "Q"), self.model.shape, self.sigma.dtype, "Q")
        return estimate_functional(self.errors, Q, self._get_claim("functionals"), self.df)

    def loadings(self, mode: int | str, *, target: str = "subspace") -> Estimate:
        """Estimate the factor of a mode, corrected for shrinkage.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.
        target : {"subspace", "singular"}
            With "subspace", the basis of the true subspace that is closest to the estimate, as
            `jt.align(truth, inference.model)` gives it. With "singular", the true singular vectors,
            up to sign; one whose singular value is nearly tied gets no claim.

        Returns
        -------
        Estimate, shape (dimension, rank)
            The entries of the factor.
        """
        require_choice(target, ("subspace", "singular"), "target")
        mode, claim, rotation = self._resolve_mode(mode), self._get_claim("loadings"), None
        if target == "singular":
            self._require_iid("singular vectors")
            rotation = measure_rotation(self.errors, mode)
        factor = self.model.factors[mode]
        estimate = estimate_loadings(
            factor, self.factor_covariances[mode], rotation, claim, self.df
        )
        return self._attach_labels(estimate, mode, None)

    def singular_values(self, mode: int | str) -> Estimate:
        """Estimate the singular values of a mode's unfolding, corrected for their upward bias.

        Parameters
        ----------
        mode : int or str
            The index or the name of a mode.

        Returns
        -------
        Estimate, shape (rank,)
            In the order of the factor's columns.
        """
        claim = self._get_claim("singular values")
        self._require_iid("singular values")
        return estimate_singular_values(self.errors, self._resolve_mode(mode), claim, self.df)

    def _get_claim(self, quantity: str) -> Array:
        require_unbatched(self.sigma)
        if self.method == "asymptotic":
            raise ValueError(
                f"the published theory has no intervals for the {quantity} of a Tucker model. "
                "Use the default method or, at rank one, infer_cp(..., method='asymptotic')."
            )
        return self.checks.passed

    def _require_iid(self, quantity: str) -> None:
        if self.noise_scales is not None:
            raise ValueError(
                f"{quantity} have intervals only under noise='iid'. Regions, entries, functionals "
                "and the default loadings are available."
            )

    def _format_description(self) -> list[str]:
        iid = self.noise_scales is None
        fit = describe_fit(self.model, self.explained, self.observed_share)
        return [
            fit if iid else f"{fit}, once weighted",
            f"Noise: {'iid' if iid else 'heteroskedastic'}; {self.method} method",
            f"sigma = {self.sigma:.4g}, signal margin = {self.checks.margin:.3g}",
        ]
