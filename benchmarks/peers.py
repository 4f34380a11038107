"""The headline job in other libraries, each written to be as fast as that library allows."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

RANK, EXPONENT = 3, 0.9
Draw = tuple[Any, Any, np.ndarray]
# One dimension of a cube, or a shape.
Size = int | tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Peer:
    """One way to run a replicate. `fit` returns the first mode's factor."""

    packages: tuple[str, ...]
    fit: Callable[[Any], Any]
    dtype: type = np.float32
    on_accelerator: bool = False

    @property
    def installed(self) -> bool:
        """Whether the packages can be imported."""
        return all(map(importlib.util.find_spec, self.packages))


def as_shape(size: Size) -> tuple[int, ...]:
    """Return the shape of the tensor."""
    return (size,) * 3 if isinstance(size, int) else size


def unfold(tensor: np.ndarray, mode: int) -> np.ndarray:
    """Return the unfolding of one mode."""
    return np.moveaxis(tensor, mode, 0).reshape(tensor.shape[mode], -1)


def draw_truth(rng: np.random.Generator, size: Size) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first factor, the rest of the first unfolding, and its singular values."""
    shape = as_shape(size)
    # Zero rows pad the factors for one batched QR.
    is_used = np.arange(max(shape))[:, None] < np.reshape(shape, (3, 1, 1))
    bases = np.linalg.qr(rng.standard_normal((3, max(shape), RANK)) * is_used)[0]
    first, second, third = (basis[:length] for basis, length in zip(bases, shape, strict=True))
    core = rng.standard_normal((RANK,) * 3)
    values = np.linalg.svd([unfold(core, mode) for mode in range(3)], compute_uv=False)
    scale = max(shape) ** EXPONENT / values.min()
    return first, (second @ (scale * core) @ third.T).reshape(RANK, -1), scale * values[0]


def draw(rng: np.random.Generator, size: Size, dtype: type) -> Draw:
    """Return a noisy tensor, and the truth's first factor and singular values."""
    first, rest, values = draw_truth(rng, size)
    tensor = rng.standard_normal((len(first), rest.shape[1]), dtype)
    tensor += first.astype(dtype) @ rest.astype(dtype)
    return tensor.reshape(as_shape(size)), first, values


def distance(estimate: np.ndarray, truth: np.ndarray) -> float:
    """Return the squared Frobenius sin-theta between orthonormal bases."""
    return float(np.sum((truth - estimate @ (estimate.T @ truth)) ** 2))


def statistic(error: Any, values: Any, size: int) -> Any:
    """Standardise a distance as in Theorem 1, in NumPy or JAX."""
    return (error - size * (values**-2).sum()) / (2 * size * (values**-4).sum()) ** 0.5


def replicate(peer: Peer, rng: np.random.Generator, size: Size) -> float:
    """Draw, fit, and return the subspace statistic."""
    tensor, truth, values = (_draw_torch if peer.on_accelerator else draw)(rng, size, peer.dtype)
    return statistic(distance(peer.fit(tensor), truth), values, len(truth))


def _tensorly_default(tensor: np.ndarray) -> np.ndarray:
    from tensorly.decomposition import tucker

    return tucker(tensor, [RANK] * 3).factors[0]


def _tensorly_randomized(tensor: np.ndarray) -> np.ndarray:
    from tensorly.decomposition import tucker

    return tucker(tensor, [RANK] * 3, svd="randomized_svd").factors[0]


def _pyttb(tensor: np.ndarray) -> np.ndarray:
    import pyttb

    # pyttb stores Fortran order, which the transpose has without a copy.
    data = pyttb.tensor(tensor.T, copy=False)
    with contextlib.redirect_stdout(None):
        return pyttb.tucker_als(data, RANK, init="nvecs", printitn=0)[0].factor_matrices[2]


def _tuned_numpy(tensor: np.ndarray) -> np.ndarray:
    """One large Gram matrix, two passes a sweep, and jaxtensor's stopping rule."""
    size, *slice_shape = tensor.shape

    def top(matrix: np.ndarray) -> np.ndarray:
        if len(matrix) <= matrix.shape[1]:
            return np.linalg.eigh(matrix @ matrix.T)[1][:, -RANK:]
        image = matrix @ top(matrix.T)
        return image / np.linalg.norm(image, axis=0)

    def update_others(first: np.ndarray, third: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        slab = (first.T @ tensor.reshape(size, -1)).reshape(RANK, *slice_shape)
        second = top(unfold(slab if third is None else slab @ third, 1))
        return second, top(unfold(second.T @ slab, 2))

    first = top(tensor.reshape(size, -1))
    second, third = update_others(first, None)
    for _ in range(200):
        slab = (tensor.reshape(-1, len(third)) @ third).reshape(size, -1, RANK)
        previous, first = first, top(unfold(second.T @ slab, 0))
        if distance(previous, first) < np.finfo(tensor.dtype).eps:
            break
        second, third = update_others(first, third)
    return first


def _torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def _draw_torch(rng: np.random.Generator, size: Size, dtype: type) -> Draw:
    import torch

    first, rest, values = draw_truth(rng, size)
    left, right = (torch.as_tensor(m.astype(dtype), device=_torch_device()) for m in (first, rest))
    tensor = torch.randn(len(first), rest.shape[1], device=left.device, dtype=left.dtype)
    return tensor.addmm_(left, right).reshape(as_shape(size)), first, values


def _tensorly_torch(tensor: Any) -> np.ndarray:
    import tensorly
    import torch

    with tensorly.backend_context("pytorch"):
        return _tensorly_randomized(torch.as_tensor(tensor, device=_torch_device())).cpu().numpy()


PEERS = {
    "TensorLy, defaults": Peer(("tensorly",), _tensorly_default, np.float64),
    "TensorLy, randomized SVD": Peer(("tensorly",), _tensorly_randomized),
    "pyttb, nvecs": Peer(("pyttb",), _pyttb, np.float64),
    "TensorLy on PyTorch": Peer(("tensorly", "torch"), _tensorly_torch, on_accelerator=True),
    "tuned NumPy": Peer(("numpy",), _tuned_numpy),
}
