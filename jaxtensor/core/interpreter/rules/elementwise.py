"""Elementwise primitives. Every function broadcasts its operands."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxtensor.core.interpreter.values import is_key

# On NumPy scalars, Python's operators are ten times faster than the ufuncs.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": operator.abs,
    "add": operator.add,
    "add_any": operator.add,
    "and": operator.and_,
    "eq": operator.eq,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lt": operator.lt,
    "mul": operator.mul,
    "ne": operator.ne,
    "neg": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "sub": operator.sub,
    "xor": operator.xor,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "cbrt": np.cbrt,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "cos": np.cos,
    "cosh": np.cosh,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "floor": np.floor,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "max": np.maximum,
    "min": np.minimum,
    "nextafter": np.nextafter,
    "real": np.real,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "shift_left": np.left_shift,
    "sin": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "square": lambda x: x * x,
    "tan": np.tan,
    "tanh": np.tanh,
}
_SPECIAL_FUNCTIONS = {
    "erf": "erf",
    "erfc": "erfc",
    "erf_inv": "erfinv",
    "igamma": "gammainc",
    "igammac": "gammaincc",
    "lgamma": "gammaln",
    "regularized_incomplete_beta": "betainc",
}


def _get_function(equation: Any) -> Callable[..., Any]:
    return _FUNCTIONS[equation.primitive.name]


def _get_special_function(equation: Any) -> Callable[..., Any]:
    import scipy.special

    return getattr(scipy.special, _SPECIAL_FUNCTIONS[equation.primitive.name])


def _build_divide(equation: Any) -> Callable[..., Any]:
    dtype = equation.outvars[0].aval.dtype
    if dtype.kind in "fc":
        return operator.truediv
    # XLA truncates, and a division by zero sets every bit.
    return lambda x, y: np.where(y == 0, ~dtype.type(0), (x - np.fmod(x, y)) // y)


def _build_remainder(equation: Any) -> Callable[..., Any]:
    if equation.outvars[0].aval.dtype.kind == "f":
        return np.fmod

    def compute_remainder(x: Any, y: Any) -> Any:
        is_positive_scalar = not x.ndim and not y.ndim and x >= 0 and y > 0
        return x % y if is_positive_scalar else np.where(y == 0, x, np.fmod(x, y))

    return compute_remainder


def _build_power(equation: Any) -> Callable[..., Any]:
    dtype = equation.outvars[0].aval.dtype
    return lambda x, y: np.power(x, y.astype(dtype, copy=False))


def _build_integer_power(equation: Any, *, y: int) -> Callable[..., Any]:
    """Multiply, since `np.power` is a hundred times slower for a negative base."""

    def compute_power(x: Any, exponent: int = abs(y)) -> Any:
        if exponent <= 1:
            return x if exponent else np.ones_like(x)
        half = compute_power(x, exponent // 2)
        return half * half * x if exponent % 2 else half * half

    return compute_power if y >= 0 else lambda x: 1 / compute_power(x)


def _build_polynomial(equation: Any, *, unroll: Any = None) -> Callable[..., Any]:
    def apply_horner(x: Any, *coefficients: Any) -> Any:
        start = np.zeros_like(x) + coefficients[-1]
        return functools.reduce(lambda total, term: total * x + term, coefficients[-2::-1], start)

    return apply_horner


def _build_sign(equation: Any) -> Callable[..., Any]:
    is_float = equation.outvars[0].aval.dtype.kind == "f"
    return (lambda x: np.copysign(np.sign(x), x)) if is_float else np.sign


def _build_round(equation: Any, *, rounding_method: Any) -> Callable[..., Any]:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return np.rint
    return lambda x: np.where(abs(x - np.trunc(x)) == 0.5, np.trunc(x) + np.sign(x), np.rint(x))


def _build_right_shift(equation: Any) -> Callable[..., Any]:
    dtype = equation.outvars[0].aval.dtype
    kind = "u" if equation.primitive.name == "shift_right_logical" else "i"
    if dtype.kind == kind:
        return np.right_shift
    bits = np.dtype(f"{kind}{dtype.itemsize}")
    return lambda x, y: np.right_shift(x.view(bits), y.view(bits)).view(dtype)


def _build_complex(equation: Any) -> Callable[..., Any]:
    dtype = equation.outvars[0].aval.dtype

    def combine_parts(real: Any, imaginary: Any) -> Any:
        result = np.empty(np.broadcast(real, imaginary).shape, dtype)
        result.real, result.imag = real, imaginary
        return result

    return combine_parts


def _build_conversion(equation: Any, *, new_dtype: Any) -> Callable[..., Any] | None:
    old, new = equation.invars[0].aval.dtype, np.dtype(new_dtype)
    if is_key(old) or old.kind == "c" != new.kind:
        return None
    if old.kind != "f" or new.kind not in "iu":
        return operator.methodcaller("astype", new)
    low, high = new.type(np.iinfo(new).min), new.type(np.iinfo(new).max)

    def saturate(x: Any) -> Any:
        integers = np.where(x > old.type(low), x.astype(new), np.where(x == x, low, new.type(0)))
        return np.where(x >= old.type(high), high, integers)

    return saturate


def _build_bitcast(equation: Any, *, new_dtype: Any) -> Callable[..., Any] | None:
    has_equal_width = equation.invars[0].aval.dtype.itemsize == np.dtype(new_dtype).itemsize
    return operator.methodcaller("view", new_dtype) if has_equal_width else None


def _build_select(equation: Any) -> Callable[..., Any]:
    if equation.invars[0].aval.dtype != np.bool_ or len(equation.invars) != 3:

        def select_case(index: Any, *cases: Any) -> Any:
            def overlay(result: Any, k: int) -> Any:
                return np.where(index >= k, cases[k], result)

            return functools.reduce(overlay, range(len(cases)), cases[0])

        return select_case

    def select(is_second: Any, first: Any, second: Any) -> Any:
        if is_second.ndim or first.shape != second.shape:
            return np.where(is_second, second, first)
        return second if is_second else first

    return select


RULES = {
    **dict.fromkeys(_FUNCTIONS, _get_function),
    **dict.fromkeys(_SPECIAL_FUNCTIONS, _get_special_function),
    "bitcast_convert_type": _build_bitcast,
    "complex": _build_complex,
    "convert_element_type": _build_conversion,
    "div": _build_divide,
    "integer_pow": _build_integer_power,
    "polynomial": _build_polynomial,
    "pow": _build_power,
    "rem": _build_remainder,
    "round": _build_round,
    "select_n": _build_select,
    "shift_right_arithmetic": _build_right_shift,
    "shift_right_logical": _build_right_shift,
    "sign": _build_sign,
}
