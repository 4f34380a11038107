"""The conditions under which a method makes a claim."""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.core.validation.arrays import is_traced
from jaxtensor.inference.common.arguments import require_unbatched
from jaxtensor.inference.common.assumptions import AssumptionTests
from jaxtensor.inference.common.calibration import MIN_MARGIN, estimate_rounding_error

# The largest rounding error with a claim, in standard errors.
MAX_ROUNDING_RATIO = 0.7
# The largest squared step of a further sweep with a claim, over the expected squared error.
MAX_SQUARED_STEP_RATIO = 0.01

_WEAK_SIGNAL = (
    "The signal is too weak (margin {checks.margin:.2f}, needs "
    "{checks.required_margin:.2f}): the weakest component could be noise or rounding. "
    "{advice}."
)
_STRUCTURE_LEFT = (
    "The residual holds a component {checks.leftover:.2f} times as strong as the weakest "
    f"fitted one (limit {1 / MIN_MARGIN:.2f}). The rank is too low, it cuts through tied "
    "singular values, or the noise is not iid. Try another rank."
)
_NEEDS_DATA = (
    "The tests of the residual need the data: pass the tensor (for a regression, X and y) after "
    "the fit. A fit loses its reference to the data when it is saved or passes through jit or "
    "vmap, or when the data changes in place. To simulate a known model, pass check_residual=False."
)

_FLOAT32_REMEDY = (
    "Call jax.config.update('jax_enable_x64', True) and pass float64 data, or centre the data"
)
# Whether a check failed, and a `str.format` template of the reason.
Failure = tuple[Array | bool, str]


@pytree_dataclass
class Checks:
    """Diagnostics of an inference, as arrays that survive jit and vmap.

    Attributes
    ----------
    passed
        Whether every check holds and no assumption is rejected.
    finite
        Whether the fit is free of NaN and inf.
    noise_measurable
        Whether sigma is known, or the model leaves degrees of freedom to estimate it.
    converged
        Whether the fit is at a least-squares optimum.
    rounding_ratio
        A bound on the rounding error of the estimates, in standard errors.
    tests
        The tests of the model's assumptions that ran, by name.
    needs_data
        Whether the tests of the residual were required, but had no data to run on.
    has_data
        Whether the tests of the residual ran on the data.
    is_rank_one
        Whether the rank cannot be lowered.
    """

    passed: Array
    finite: Array
    noise_measurable: Array
    converged: Array
    rounding_ratio: Array
    tests: AssumptionTests
    needs_data: Array | bool
    has_data: bool = static_field()
    is_rank_one: bool = static_field()

    @classmethod
    def evaluate(cls, **fields: Any) -> Self:
        """Return the checks with these fields, and `passed` computed from them."""
        checks = cls(passed=fields["finite"], **fields)
        failures = [failed for failed, _ in checks._list_failures()]
        failures += [checks.needs_data, *(test.rejected for test in checks.tests.values())]
        usable = checks.finite & checks.noise_measurable & checks.converged & checks.precise
        return dataclasses.replace(
            checks, passed=usable & ~functools.reduce(operator.or_, failures)
        )

    @property
    def precise(self) -> Array:
        """Whether rounding errors are small against the standard errors."""
        return self.rounding_ratio <= MAX_ROUNDING_RATIO

    def reasons(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        """Explain each failed check and rejected assumption of one inference, with its remedy.

        Parameters
        ----------
        mode_names : tuple of str, optional
            The names to use in place of mode indices.

        Returns
        -------
        list of str
            One message per failure; empty if `passed`.
        """
        checks = self._copy_to_host()
        if not checks.finite:
            return ["The fit is not finite. Remove NaN and inf from the tensor."]
        advice = "Use more or less noisy data" if self.is_rank_one else "Lower the rank"
        if not checks.noise_measurable:
            return [f"The model fits any data exactly: noise cannot be measured. {advice}."]
        failures = [template for failed, template in checks._list_failures() if failed]
        reasons = [_NEEDS_DATA] if checks.needs_data else []
        reasons += [template.format(checks=checks, advice=advice) for template in failures]
        if not checks.precise:
            ratio = checks.rounding_ratio
            remedy = _FLOAT32_REMEDY if ratio.dtype == np.float32 else "Centre the data"
            reasons.append(
                f"{ratio.dtype} rounding errors reach {ratio:.2g} standard errors (limit "
                f"{MAX_ROUNDING_RATIO}). {remedy}."
            )
        reasons += checks.rejections(mode_names)
        if not checks.converged:
            reasons.append(
                "The fit has not converged to a least-squares optimum of this tensor. Continue it "
                "with init=fit, raising n_iter_max if need be."
            )
        return reasons

    def rejections(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        """Explain each assumption that the residuals reject: a part of `reasons`.

        Parameters
        ----------
        mode_names : tuple of str, optional
            The names to use in place of mode indices.

        Returns
        -------
        list of str
            One message per rejected test.
        """
        checks = self._copy_to_host()
        # The residual of an imprecise fit is rounding error.
        tests = checks.tests.values() if checks.precise else ()
        return [test.describe_rejection(mode_names) for test in tests if test.rejected]

    def cautions(self, mode_names: tuple[str, ...] | None = None) -> list[str]:
        """Return the warnings that do not withhold a claim.

        Parameters
        ----------
        mode_names : tuple of str, optional
            The names to use in place of mode indices.

        Returns
        -------
        list of str
            One message per warning.
        """
        return []

    def format_summary_lines(
        self, method: str, mode_names: tuple[str, ...] | None = None
    ) -> list[str]:
        """Return the reasons, cautions and skipped tests: the first lines of a summary."""
        checks = self._copy_to_host()
        skipped = "The tests of the residual (rank, offsets, noise model) were skipped."
        sections = {
            "Unreliable" if method == "asymptotic" else "No claim": checks.reasons(mode_names),
            "Caution": checks.cautions(mode_names) if checks.finite else [],
            "Not run": [] if checks.has_data or checks.needs_data else [skipped],
        }
        return [f"{label}: {text}" for label, texts in sections.items() for text in texts]

    def _list_failures(self) -> Iterator[Failure]:
        """Yield the model's own checks."""
        yield from ()

    def _copy_to_host(self) -> Self:
        require_unbatched(self.finite)
        return jax.device_get(self)

    def __repr__(self) -> str:
        if is_traced(self.finite):
            return "Checks(traced)"
        if self.finite.ndim:
            return f"Checks({np.sum(self.passed)} of {self.finite.size} passed)"
        return f"Checks({' '.join(self.reasons()) or 'passed'})"


def compute_rounding_ratio(signal_norm: Array, standard_error: Array | float) -> Array:
    """Return the rounding error of a fit of norm `signal_norm`, over a coordinate's error."""
    rounding = estimate_rounding_error(signal_norm)
    return jax.lax.stop_gradient(jnp.where(rounding == 0, 0, rounding / standard_error))


@pytree_dataclass
class SignalChecks(Checks):
    """The checks of a model whose components must be separated from the noise.

    Attributes
    ----------
    margin
        The smallest ratio of a fitted singular value to what pure noise would give it.
    leftover
        The strongest component found in the residual, over the weakest one in the fit. It is 0
        if the tests of the residual did not run.
    required_margin
        The margin needed for a claim: 1.1, or more for a small tensor.
    """

    margin: Array
    leftover: Array
    required_margin: float = static_field()

    @property
    def weak_signal(self) -> Array:
        """Whether `margin` is below `required_margin`."""
        return ~(self.margin >= self.required_margin)

    @property
    def structure_left(self) -> Array:
        """Whether the residual holds a component about as strong as a fitted one, or stronger."""
        return self.leftover * MIN_MARGIN > 1

    def _list_failures(self) -> Iterator[Failure]:
        yield self.weak_signal, _WEAK_SIGNAL
        yield self.structure_left, _STRUCTURE_LEFT
