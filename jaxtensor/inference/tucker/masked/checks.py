"""The conditions for a claim that a mask adds to those of a Tucker model."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.labels import format_mode
from jaxtensor.inference.common.checks import Failure
from jaxtensor.inference.tucker.error_model import TuckerChecks

# In standard errors: of one loading, whose interval then covers 92%, and the root mean square over
# all parameters. The second is lower, since the bias concentrates in poorly observed directions.
MAX_RIDGE_BIAS, _MAX_RMS_RIDGE_BIAS = 0.5, 0.15
# The largest design effect, over that of a uniform mask, is limited to this over the factors'
# expected squared error, within the range. Beyond it, fits end at wrong local optima.
_MAX_SPURIOUS_INFORMATION, _EFFECT_LIMIT_RANGE = 0.7, (10.0, 100.0)
# The largest product of a design effect and the machine epsilon.
_MAX_INVERSION_ERROR = 2e-3
# A slice is the cause if its own design effect is this fraction of the largest.
_SLICE_SHARE = 0.5

# `reasons` replaces this with the slice's index and the name of its mode.
_WEAKEST_SLICE = "<weakest slice>"
_SPARSE_SLICE = (
    f"A slice is nearly unobserved: {_WEAKEST_SLICE} has {{checks.slice_information:.2g}} of a "
    "complete slice's information about its loadings. Drop such slices."
)
_DISCONNECTED = (
    "The observed entries form disconnected or weakly connected blocks, or leave part of the model "
    "unobserved: the mask multiplies a variance by {checks.max_design_effect:.3g} (limit "
    "{checks.design_effect_limit:.3g}). Fit each block separately, or observe more entries."
)
_RIDGE_BIAS = (
    "The ridge biases the fit by {checks.ridge_bias:.2g} standard errors (limit "
    f"{MAX_RIDGE_BIAS}). A poorly observed slice activates it, and the worst is "
    f"{_WEAKEST_SLICE}. Drop such slices."
)


@pytree_dataclass
class MaskedChecks(TuckerChecks):
    """The checks of a Tucker inference with missing entries.

    Attributes
    ----------
    max_design_effect, design_effect_limit
        The largest factor by which the mask multiplies the variance of a functional, and its limit.
    slice_information, weakest_slice
        The least fraction of a complete slice's information that any slice holds about a
        combination of its loadings, and that slice's position among those of all modes.
    ridge_bias
        The ridge's bias in standard errors: the largest of a loading, or if it is greater, 3.3
        times the root mean square of all parameters.
    """

    # It depends on the number of observed entries, so it is not static.
    required_margin: Array  # type: ignore[assignment]
    max_design_effect: Array
    design_effect_limit: Array
    slice_information: Array
    weakest_slice: Array
    ridge_bias: Array
    shape: tuple[int, ...] = static_field()

    @property
    def identified(self) -> Array:
        """Whether the observed entries determine every direction in which the model can move."""
        return self.max_design_effect <= self.design_effect_limit

    def reasons(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        """Explain each failed check, as `Checks.reasons` does, starting with those of the mask."""
        checks, reasons = self._copy_to_host(), super().reasons(mode_names)
        starts = np.cumsum([0, *self.shape])
        mode = int(np.searchsorted(starts, checks.weakest_slice, side="right")) - 1
        name = f"slice {checks.weakest_slice - starts[mode]} of {format_mode(mode, mode_names)}"
        return [reason.replace(_WEAKEST_SLICE, name) for reason in reasons]

    def _list_failures(self) -> Iterator[Failure]:
        # A singular slice makes the design effect infinite, and rounding makes its information 0.
        effect = self.max_design_effect.clip(max=_get_max_effect(self.margin.dtype))
        is_sparse = self.slice_information * effect * _SLICE_SHARE < 1
        yield ~self.identified & is_sparse, _SPARSE_SLICE
        yield ~self.identified & ~is_sparse, _DISCONNECTED
        yield self.identified & ~(self.ridge_bias <= MAX_RIDGE_BIAS), _RIDGE_BIAS
        yield from super()._list_failures()


def compute_design_effect_limit(distance: Array, observed_share: Array) -> Array:
    """Return the limit, given the factors' expected squared error under a uniform mask.

    Errors of that size in the regressors create information where the mask leaves none.
    """
    limit = jnp.clip(_MAX_SPURIOUS_INFORMATION / distance, *_EFFECT_LIMIT_RANGE) / observed_share
    return jnp.minimum(limit, _get_max_effect(distance.dtype))


def measure_ridge_bias(loading_biases: list[Array], mean_square: Array) -> Array:
    """Return `MaskedChecks.ridge_bias` from biases in standard errors."""
    overall = jnp.sqrt(jnp.maximum(mean_square, 0)) * (MAX_RIDGE_BIAS / _MAX_RMS_RIDGE_BIAS)
    return jnp.max(jnp.hstack([overall, *(jnp.abs(bias).ravel() for bias in loading_biases)]))


def _get_max_effect(dtype: np.dtype) -> float:
    return _MAX_INVERSION_ERROR / float(np.finfo(dtype).eps)
