"""Synthetic and real problems for the general CP solver, as NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np
from tensorly import cp_to_tensor, datasets


class Problem(NamedTuple):
    """A distribution of noisy CP tensors.

    Attributes
    ----------
    congruence
        The inner product of every pair of vectors in a mode that has room for them.
    noise
        The norm of the noise over that of the signal.
    kind
        "signed", or a non-negative one: "sparse" (35% zeros) or "peaks" (overlapping Gaussians).
    """

    shape: tuple[int, ...]
    weights: tuple[float, ...]
    congruence: float
    noise: float
    missing: float = 0.0
    kind: str = "signed"

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    @property
    def nonnegative(self) -> bool:
        """Whether the truth, and the fit, are non-negative."""
        return self.kind != "signed"

    def draw(self, seed: int) -> tuple[np.ndarray, np.ndarray | None, list[np.ndarray]]:
        """Return a tensor that float32 holds exactly, its mask or None, and the true factors."""
        rng = np.random.default_rng(seed)
        factors = [self._draw_factor(rng, size) for size in self.shape]
        factors = [factor / np.linalg.norm(factor, axis=0) for factor in factors]
        signal = cp_to_tensor((np.array(self.weights, float), factors))
        tensor = signal + rng.normal(0, self.noise * np.sqrt(np.mean(signal**2)), self.shape)
        mask = rng.random(self.shape) >= self.missing if self.missing else None
        return tensor.astype(np.float32).astype(float), mask, factors

    def _draw_factor(self, rng: np.random.Generator, size: int) -> np.ndarray:
        if self.kind == "sparse":
            return rng.random((size, self.rank)) * (rng.random((size, self.rank)) > 0.35)
        if self.kind == "peaks":
            centers = np.linspace(0.3, 0.7, self.rank) + rng.uniform(-0.03, 0.03, self.rank)
            return np.exp(-0.5 * ((np.linspace(0, 1, size)[:, None] - centers) / 0.15) ** 2)
        gaussian = rng.normal(size=(size, self.rank))
        if size < self.rank:
            return gaussian
        gram = self.congruence + (1 - self.congruence) * np.eye(self.rank)
        return np.linalg.qr(gaussian)[0] @ np.linalg.cholesky(gram).T


CUBE = (20, 20, 20)
SOLVER_PROBLEMS = {
    "20^3, rank 3, congruence 0.3": Problem(CUBE, (1,) * 3, 0.3, 0.1),
    "20^3, rank 3, congruence 0.9": Problem(CUBE, (1,) * 3, 0.9, 0.01),
    "20^3, rank 5, congruence 0.9": Problem(CUBE, (1,) * 5, 0.9, 0.003),
    "20^3, weights 100, 20, 5, 1": Problem(CUBE, (100, 20, 5, 1), 0.5, 0.003),
    "10^4, rank 4, congruence 0.9": Problem((10,) * 4, (1,) * 4, 0.9, 0.01),
    "20x20x3, rank 5": Problem((20, 20, 3), (1,) * 5, 0.3, 0.03),
    "6^3, rank 8": Problem((6, 6, 6), (1,) * 8, 0.0, 0.01),
    "15^3, congruence 0.9, 30% missing": Problem((15,) * 3, (1,) * 3, 0.9, 0.01, 0.3),
    "15^3, congruence 0.5, 80% missing": Problem((15,) * 3, (1,) * 3, 0.5, 0.03, 0.8),
    "20^3, rank 4, non-negative, sparse": Problem(CUBE, (1,) * 4, 0.0, 0.1, kind="sparse"),
    "20^3, rank 4, non-negative, peaks": Problem(CUBE, (1,) * 4, 0.0, 0.01, kind="peaks"),
}

# The lowest known relative error for each data set, rank and non-negativity.
BEST_KNOWN_ERRORS = {
    ("COVID-19", 1, False): 0.5708169132,
    ("COVID-19", 2, False): 0.5058982570,
    ("COVID-19", 3, False): 0.469687,
    ("COVID-19", 4, False): 0.4346527689,
    ("IL-2", 2, False): 0.3182452498,
    ("IL-2", 3, False): 0.236303,
    ("IL-2", 3, True): 0.2497894716,
    ("IL-2", 4, True): 0.2276553489,
    ("Kinetic", 2, False): 0.0459140830,
    ("Kinetic", 3, False): 0.0347236647,
    ("Kinetic", 4, False): 0.0286039851,
    ("Kinetic", 4, True): 0.0288407,
    ("Pines", 3, True): 0.1088517714,
}


def load_data(name: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return one of TensorLy's unprocessed data sets, with zeros where its mask is false."""
    if name == "COVID-19":
        return np.asarray(datasets.load_covid19_serology().tensor, float), None
    if name == "Pines":
        return datasets.load_indian_pines().tensor[::4, ::4, ::5].astype(float), None
    data = datasets.load_kinetic() if name == "Kinetic" else datasets.load_IL2data()
    mask = ~data.missing_values_position if name == "Kinetic" else np.isfinite(data.tensor)
    return np.where(mask, data.tensor, 0.0), mask


def compute_relative_error(model: Any, tensor: np.ndarray, mask: np.ndarray | None) -> float:
    """Return a model's residual norm over the tensor's, on the observed entries, in float64."""
    weights, factors = model
    fitted = cp_to_tensor((np.asarray(weights, float), [np.asarray(f, float) for f in factors]))
    flags = 1 if mask is None else mask
    return float(np.linalg.norm(flags * (tensor - fitted)) / np.linalg.norm(flags * tensor))
