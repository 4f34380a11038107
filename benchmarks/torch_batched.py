"""The headline job hand-batched in PyTorch, written for speed alone.

It has jaxtensor's stopping rule and float32 sweeps, a TF32 start, and none of the safeguards
against extreme scales, dependent columns or weak signals. Factors are stored as (batch, rank, p).
"""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers import EXPONENT, RANK

_START_STEPS, _PRODUCTS_PER_STEP, _MAX_SWEEPS = 3, 3, 200


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Multiply batches of small matrices, in the form that the current mode runs fastest."""
    if torch.compiler.is_compiling():
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return left @ right


def orthonormalize(rows: Tensor) -> Tensor:
    """Apply one round of modified Gram-Schmidt."""
    basis: list[Tensor] = []
    for row in rows.unbind(-2):
        for unit in basis:
            row = torch.addcmul(row, unit, (unit * row).sum(-1, keepdim=True), value=-1)
        basis.append(row / torch.linalg.vector_norm(row, dim=-1, keepdim=True))
    return torch.stack(basis, -2)


def scale_core(core: Tensor, strength: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the scaled core, and the sums of its first mode's singular values^-2 and ^-4."""
    unfoldings = torch.stack([core.movedim(mode, 1).flatten(2) for mode in (1, 2, 3)], 1)
    gram = multiply(unfoldings, unfoldings.mT)
    # The eigenvalues of a symmetric 3 x 3 matrix in closed form.
    mean = gram.diagonal(dim1=-2, dim2=-1).mean(-1)
    centered = gram - mean[..., None, None] * torch.eye(RANK, device=core.device)
    spread = (centered.square().sum((-2, -1)) / 6).sqrt()
    determinant = (multiply(centered, centered) * centered).sum((-2, -1)) / 3
    angle = torch.acos((determinant / (2 * spread**3)).clamp(-1, 1)) / 3
    phases = torch.arange(RANK, device=core.device) * (2 * math.pi / 3)
    values = mean[..., None] + 2 * spread[..., None] * torch.cos(angle[..., None] + phases)
    gain = strength**2 / values.amin((1, 2))
    inverses = 1 / (values[:, 0] * gain[:, None])
    return core * gain.sqrt()[:, None, None, None], inverses.sum(1), inverses.square().sum(1)


def apply_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Take one step of block power iteration."""
    for _ in range(_PRODUCTS_PER_STEP):
        rows = multiply(rows, gram)
    return orthonormalize(rows)


def update_factor(projected: Tensor, old: Tensor) -> tuple[Tensor, Tensor]:
    """Take a power step on a (batch, rank^2, p) projection; also return the squared change."""
    new = orthonormalize(multiply(multiply(old, projected.mT), projected))
    return new, compute_distance(old, new)


def compute_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared Frobenius sin-theta."""
    return (second - multiply(multiply(second, first.mT), first)).square().sum((-2, -1))


def project_on_others(slab: Tensor, factor: Tensor) -> Tensor:
    """Contract the last mode of a (batch, rank, p, p) slab, giving (batch, rank^2, p)."""
    return multiply(factor[:, None], slab.mT).flatten(1, 2)


def build_job(size: int, batch_size: int, compiled: bool) -> Callable[[], Tensor]:
    """Return a function that runs one batch and returns its statistics on the host."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sample = functools.partial(torch.randn, device=device)
    steps = orthonormalize, scale_core, apply_gram, update_factor, project_on_others
    compile_step = functools.partial(torch.compile, dynamic=False) if compiled else lambda f: f
    make_basis, scale, iterate_gram, update, project = map(compile_step, steps)
    tolerance = torch.finfo(torch.float32).eps

    def compute_start(matrix: Tensor) -> Tensor:
        torch.set_float32_matmul_precision("high")
        gram = matrix @ matrix.mT
        torch.set_float32_matmul_precision("highest")
        diagonal = gram.diagonal(dim1=-2, dim2=-1)
        level = diagonal.median(-1, keepdim=True).values
        diagonal -= 0.8 * level
        gram /= level[..., None]
        rows = sample(batch_size, RANK, size)
        for _ in range(_START_STEPS):
            rows = iterate_gram(gram, rows)
        return rows

    def run_sweep(tensor: Tensor, factors: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        first, second, third = factors
        slab = (third @ tensor.flatten(1, 2).mT).unflatten(2, (size, size))
        first, change_1 = update(project(slab, second), first)
        slab = (first @ tensor.flatten(2)).unflatten(2, (size, size))
        second, change_2 = update(project(slab, third), second)
        third, change_3 = update(project(slab.mT, second), third)
        return [first, second, third], change_1.maximum(change_2).maximum(change_3) > tolerance

    def fit(tensor: Tensor, factors: list[Tensor], can_shrink: bool) -> Tensor:
        for _ in range(_MAX_SWEEPS):
            factors, is_unfinished = run_sweep(tensor, factors)
            count = int(is_unfinished.sum())
            if count == 0:
                break
            # One fixed smaller size, so that the compiled steps have two shapes.
            if can_shrink and count <= batch_size // 8:
                slow = is_unfinished.float().topk(batch_size // 8).indices
                factors[0][slow] = fit(tensor[slow], [f[slow] for f in factors], False)
                break
        return factors[0]

    def run_batch() -> Tensor:
        truth = make_basis(sample(3, batch_size, RANK, size))
        core, mean, variance = scale(sample(batch_size, RANK, RANK, RANK), size**EXPONENT)
        slices = truth[1, :, None].mT @ (core @ truth[2, :, None])
        rows = sample(batch_size, size, size * size).baddbmm_(truth[0].mT, slices.flatten(2))
        first = compute_start(rows)
        slab = (first @ rows).unflatten(2, (size, size))
        second = compute_start(slab.transpose(1, 2).flatten(2))
        third = compute_start(project(slab.mT, second).mT)
        estimate = fit(rows.unflatten(2, (size, size)), [first, second, third], True)
        error = compute_distance(estimate, truth[0])
        return ((error - size * mean) / (2 * size * variance).sqrt()).cpu()

    return run_batch
