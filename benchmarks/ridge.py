"""Ridge regression with few samples, beside TensorLy: python -m benchmarks.ridge

Each library is scored on 1,000 new samples at its best penalty for each draw, and timed there.
"""

import warnings

import jax
import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from tensorly.regression.tucker_regression import TuckerRegressor

import jaxtensor as jt
from benchmarks.timing import interleaved

N_SAMPLES, SHAPE, RANK, N_DRAWS = 80, (45, 50), 2, 6
# The widths of the filters that correlate the covariates and smooth the coefficients.
DESIGNS = {"independent": (0, 0), "correlated": (3, 0), "correlated, smooth truth": (3, 4)}
# The penalties mean different things, so each library has its own range, in steps of sqrt(10).
PENALTIES = {"jaxtensor": np.logspace(1, 3.5, 6), "TensorLy": np.logspace(0, 2.5, 6)}


def draw_problem(seed: int, x_width: float, truth_width: float) -> tuple[np.ndarray, np.ndarray]:
    """Return training and test samples together. The signal has variance 1, and the noise 0.09."""
    rng = np.random.default_rng(seed)
    X = gaussian_filter(rng.normal(size=(N_SAMPLES + 1000, *SHAPE)), (0, x_width, x_width))
    X = X / X.std() + 0.3 * rng.normal(size=X.shape)
    left, right = (gaussian_filter(rng.normal(size=(p, RANK)), (truth_width, 0)) for p in SHAPE)
    mean = np.tensordot(X, left @ right.T, 2)
    y = mean / mean.std() + 0.3 * rng.normal(size=len(X))
    return X.astype(np.float32), y.astype(np.float32)


def fit_model(library: str, X: np.ndarray, y: np.ndarray, penalty: float) -> object:
    """Fit the training samples, without an intercept."""
    X, y = X[:N_SAMPLES], y[:N_SAMPLES]
    if library == "TensorLy":
        return TuckerRegressor([RANK] * 2, reg_W=penalty, random_state=0, verbose=0).fit(X, y)
    return jax.block_until_ready(jt.tucker_regression(X, y, RANK, ridge=penalty, intercept=False))


def compare_libraries(X: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """Return each library's lowest test error, and its milliseconds at that penalty."""
    row, calls = {}, []
    for library, penalties in PENALTIES.items():
        predictions = [fit_model(library, X, y, p).predict(X[N_SAMPLES:]) for p in penalties]
        errors = np.sqrt(np.mean((np.array(predictions) - y[N_SAMPLES:]) ** 2, axis=1))
        row[f"{library} error"], best = np.nanmin(errors), penalties[np.nanargmin(errors)]
        calls.append(lambda library=library, best=best: fit_model(library, X, y, best))
    return row | dict(
        zip((f"{name} ms" for name in PENALTIES), interleaved(calls, 0.1), strict=True)
    )


def main() -> None:
    """Print the means over the draws of each design."""
    warnings.simplefilter("ignore", RuntimeWarning)
    rows = {
        name: pd.DataFrame(
            [compare_libraries(*draw_problem(seed, *widths)) for seed in range(N_DRAWS)]
        ).mean()
        for name, widths in DESIGNS.items()
    }
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
