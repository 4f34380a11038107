"""Factorisations, by the LAPACK routines that XLA calls, in the precision of their operands.

A failed factorisation gives NaN in its own batch member.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _get_routine(name: str, equation: Any) -> Any:
    from scipy.linalg import blas, lapack

    prefix = "s" if equation.invars[0].aval.dtype == np.float32 else "d"
    return getattr(blas if name == "trsm" else lapack, prefix + name)


def _map_over_batch(
    equation: Any, function: Callable[..., Sequence[Any]]
) -> Callable[..., Any] | None:
    """Apply `function`, which takes and returns the arrays of one matrix, to each in a batch."""
    operand, results = equation.invars[0].aval, [variable.aval for variable in equation.outvars]
    if operand.dtype.kind != "f" or not all(variable.aval.size for variable in equation.invars):
        return None

    def apply_to_each(*operands: np.ndarray) -> Sequence[np.ndarray]:
        members = (x.reshape(-1, *x.shape[-2:]) for x in operands)
        columns = zip(*map(function, *members), strict=True)
        return [np.array(c).reshape(r.shape) for c, r in zip(columns, results, strict=True)]

    apply = apply_to_each if operand.ndim > 2 else function
    return apply if equation.primitive.multiple_results else lambda *x: apply(*x)[0]


def _flag_failure(status: int, *results: np.ndarray) -> Sequence[np.ndarray]:
    return [np.full_like(result, np.nan) for result in results] if status else results


def _build_cholesky(equation: Any) -> Callable[..., Any] | None:
    potrf = _get_routine("potrf", equation)

    def factorize(matrix: np.ndarray) -> Sequence[np.ndarray]:
        factor, status = potrf(matrix, 1, 1)
        return _flag_failure(status, factor)

    return _map_over_batch(equation, factorize)


def _build_triangular_solve(
    equation: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Callable[..., Any] | None:
    trsm = _get_routine("trsm", equation)

    def solve(matrix: np.ndarray, right: np.ndarray) -> Sequence[np.ndarray]:
        # The transpose of a matrix in C order is in the Fortran order that BLAS reads.
        flip = matrix.flags.c_contiguous
        options = not left_side, lower != flip, transpose_a != flip, unit_diagonal
        return [trsm(1, matrix.T if flip else matrix, right, *options)]

    return _map_over_batch(equation, solve)


def _build_lu(equation: Any) -> Callable[..., Any] | None:
    getrf = _get_routine("getrf", equation)

    def factorize(matrix: np.ndarray) -> Sequence[np.ndarray]:
        factors, pivots, _ = getrf(matrix)
        order = list(range(len(matrix)))
        for row, pivot in enumerate(pivots.tolist()):
            order[row], order[pivot] = order[pivot], order[row]
        return factors, pivots.astype(np.int32), np.array(order, np.int32)

    return _map_over_batch(equation, factorize)


def _build_qr(equation: Any, *, pivoting: bool, full_matrices: bool) -> Callable[..., Any] | None:
    geqrf, orgqr = _get_routine("geqrf", equation), _get_routine("orgqr", equation)
    *_, row_count, column_count = equation.invars[0].aval.shape
    if pivoting:
        return None
    width = equation.outvars[0].aval.shape[-1]
    is_upper = ~np.tri(width, column_count, -1, dtype=bool)

    def factorize(matrix: np.ndarray) -> Sequence[np.ndarray]:
        reflectors, scales = geqrf(matrix)[:2]
        triangle = reflectors[:width]
        if width > column_count:
            reflectors = np.pad(reflectors, ((0, 0), (0, row_count - column_count)))
        return orgqr(reflectors[:, :width], scales)[0], triangle

    if (factorize_all := _map_over_batch(equation, factorize)) is None:
        return None

    def clear_lower_triangle(matrices: np.ndarray) -> Sequence[np.ndarray]:
        basis, triangle = factorize_all(matrices)
        return basis, np.where(is_upper, triangle, 0)

    return clear_lower_triangle


def _build_eigh(equation: Any, *, lower: bool, sort_eigenvalues: bool) -> Callable[..., Any] | None:
    syevd = _get_routine("syevd", equation)

    def decompose(matrix: np.ndarray) -> Sequence[np.ndarray]:
        values, vectors, status = syevd(matrix, 1, lower)
        return _flag_failure(status, vectors, values)

    return _map_over_batch(equation, decompose)


def _build_svd(
    equation: Any, *, full_matrices: bool, compute_uv: bool
) -> Callable[..., Any] | None:
    gesdd, results = _get_routine("gesdd", equation), equation.outvars
    batch_rank = equation.invars[0].aval.ndim - 2
    failure = [np.full(v.aval.shape[batch_rank:], np.nan, v.aval.dtype) for v in results]

    def decompose(matrix: np.ndarray) -> Sequence[np.ndarray]:
        # LAPACK prints an error for NaN, and may not return for inf.
        if not np.isfinite(matrix).all():
            return failure
        left, values, right, status = gesdd(matrix, compute_uv, full_matrices)
        return failure if status else (values, left, right)[: len(results)]

    return _map_over_batch(equation, decompose)


RULES = {
    "cholesky": _build_cholesky,
    "eigh": _build_eigh,
    "lu": _build_lu,
    "qr": _build_qr,
    "svd": _build_svd,
    "triangular_solve": _build_triangular_solve,
}
