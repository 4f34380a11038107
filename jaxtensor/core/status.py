"""How an iteration ended: `Status` and `Info`."""

import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxtensor.core.pytree import pytree_dataclass

_NO_FAILURES = np.int32(0)


class Status(enum.IntEnum):
    """How an iteration ended.

    Attributes
    ----------
    CONVERGED
        The change fell within `tol`.
    MAX_ITERATIONS
        `n_iter_max` sweeps ran without convergence.
    NON_FINITE
        The data or the estimate contains NaN or inf.
    NOT_SYMMETRIC
        `symmetric_cp` was given an asymmetric tensor.
    TOO_FEW_ENTRIES
        The mask leaves too few observed entries for the rank.
    DEGENERATE
        The data do not determine the model that `fit_cp` returns. Either components grow and cancel
        each other, or a part of the model lies where no entry is observed. Lower the rank.

    Notes
    -----
    `NON_FINITE`, `NOT_SYMMETRIC` and `TOO_FEW_ENTRIES` appear only under a JAX transformation; an
    eager call raises instead.
    """

    CONVERGED = 0
    MAX_ITERATIONS = 1
    NON_FINITE = 2
    NOT_SYMMETRIC = 3
    TOO_FEW_ENTRIES = 4
    DEGENERATE = 5


@pytree_dataclass
class Info:
    """Diagnostics of a fit.

    Attributes
    ----------
    status
        A `Status` code.
    n_iter
        The number of sweeps run; for `fit_cp`, of iterations after the starts.
    residual
        The largest change of a subspace (Frobenius sin-theta) in the last sweep. For a symmetric
        fit, the relative residual of the first-order (KKT) conditions. In a slow iteration either
        is scaled up by the contraction rate, to follow the distance from the limit. For `fit_cp`,
        the relative decrease of the rss that the last step predicted, scaled likewise.
    n_failed_solves
        1 if the fit is being differentiated and a linear system of its derivative has no solution,
        as where a kept singular value ties with a discarded one. Otherwise 0.
    """

    status: Array
    n_iter: Array
    residual: Array
    n_failed_solves: Any = _NO_FAILURES

    @property
    def converged(self) -> Array:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    @property
    def has_exact_derivative(self) -> Array:
        """Whether the derivative is that of an optimum, so that a loss can use the fit."""
        return self.converged & (self.n_failed_solves == 0)

    def __repr__(self) -> str:
        if isinstance(self.status, jax.core.Tracer):
            return "Info(traced)"
        status = np.asarray(self.status)
        if status.ndim == 0:
            return f"Info({Status(int(status)).name}, n_iter={self.n_iter})"
        counts = [f"{np.sum(status == code)} {code.name}" for code in Status if code in status]
        return f"Info({', '.join(counts)})"
