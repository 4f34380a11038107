"""A low-rank truth plus Gaussian noise, as a source that draws the noise only where it is read.

A fit reads only the truth, its start and the rows of a Gaussian matrix, the pool. In the basis that
orthonormalises those in turn, the pool is a small triangular matrix (the Bartlett decomposition),
and the basis is uniformly random and independent of it. Estimators are equivariant under rotations,
so a fit can run in the small coordinates, and only its final factor needs vectors of full length.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.data.source import Reader, ReadLimits, Source
from jaxtensor.core.data.symmetry import count_distinct_entries, symmetrize_leading
from jaxtensor.core.executables import jit
from jaxtensor.core.formats import CP, Tucker
from jaxtensor.core.kernels import compute_inner_products, matmul, mode_product
from jaxtensor.core.linalg.contract import compute_mttkrp, compute_outer_product, project
from jaxtensor.core.linalg.orthogonal import orthonormalize, project_onto_complement
from jaxtensor.core.linalg.scaling import compute_norm, compute_scale
from jaxtensor.core.normal import NORMALS_PER_DRAW, draw_chi_square, draw_normal_arrays
from jaxtensor.core.precision import call_in_float64
from jaxtensor.core.pytree import pytree_dataclass, static_field
from jaxtensor.random.lazy import conditioning
from jaxtensor.random.lazy.conditioning import ReadState, read_block
from jaxtensor.random.models import build_haar_basis

# A gigabyte in float32. Sweeps near this limit take seconds each.
MAX_STATE_ENTRIES = 2**28
# Longer sums put many rounding errors into a factor's first entries, which biases them.
_MAX_FLOAT32_DIMENSION = 2**9
# A unit vector within this many machine epsilons of a span lies in it.
_REPETITION_EPSILONS = 16


class SingleUse:
    """Forbids conversion to an array, and a second fit, which would see other noise."""

    is_lazy: ClassVar[bool] = True

    def register_fit(self, symmetric: bool = False) -> None:
        """Raise on the second call."""
        if vars(self).get("used"):
            raise ValueError(
                "lazy data can be fitted only once, because a second fit would see other noise. "
                "Use jt.random.observe for several fits of one tensor."
            )
        vars(self)["used"] = True

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "lazy data has no entries to read: pass it straight to an estimator, and infer from "
            "the fit alone. For anything else, use jt.random.observe."
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={getattr(self, 'shape', None)})"


def reject_spectral_start() -> NoReturn:
    """Refuse a start that reads all of the data."""
    raise ValueError(
        "a spectral start (init='svd', the default) reads all of the noise, so it cannot be lazy. "
        "Pass a start such as init=truth, or init='random' with a key."
    )


def validate_state_size(shapes: Iterable[tuple[int, ...]], n_sweeps: int) -> None:
    """Refuse a fit whose state of past reads would be too large."""
    if (entries := sum(map(math.prod, shapes))) > MAX_STATE_ENTRIES:
        raise ValueError(
            f"a lazy fit remembers every sweep, and {n_sweeps} sweeps at this rank need "
            f"{entries:.2g} numbers; the limit is {MAX_STATE_ENTRIES:.2g}. Lower n_iter_max: "
            "from the truth, 4 to 10 sweeps usually converge."
        )


class Layout(NamedTuple):
    """The sizes of one mode: its dimension, the given vectors, the pool's rows and the rank."""

    dimension: int
    n_given: int
    n_rows: int
    rank: int

    @property
    def n_fixed(self) -> int:
        """The number of coordinates that span the given vectors."""
        return min(self.n_given, self.dimension)

    @property
    def n_random(self) -> int:
        """The number of further coordinates that span the pool."""
        return min(self.n_rows, self.dimension - self.n_fixed)

    def get_normal_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes of the draws that `draw_coordinate_map` needs."""
        pool = self.n_rows, self.n_fixed + self.n_random
        random_vectors = self.dimension, min(self.rank, self.n_random)
        return [pool, (NORMALS_PER_DRAW, self.n_rows), random_vectors]


class CoordinateMap(NamedTuple):
    """One mode's fixed basis vectors, a few random ones, and the rest in their coordinates."""

    fixed: Array
    random: Array
    pool: Array
    given: Array

    def map_to_data_coordinates(self, factor: Array) -> Array:
        """Return a factor at full length. Any rotation of the random part is equally likely."""
        top, rest = jnp.split(factor, [self.fixed.shape[1]])
        if len(rest) > self.random.shape[1]:
            rest = matmul(orthonormalize(rest).T, rest)
        return matmul(self.fixed, top) + matmul(self.random, rest)


def draw_coordinate_map(layout: Layout, given: Array, normals: list[Array]) -> CoordinateMap:
    """Return the coordinate map of one mode, whose truth and start are the columns of `given`."""
    entries, chi_square_normals, gaussian = normals
    n_fixed, rows = layout.n_fixed, np.arange(layout.n_rows)
    if n_fixed == layout.dimension:
        return CoordinateMap(jnp.eye(n_fixed, dtype=given.dtype), gaussian, entries, given)
    is_long = layout.dimension > _MAX_FLOAT32_DIMENSION
    columns = given, _replace_repeated_start(given, layout.rank), gaussian
    parts = call_in_float64(_decompose, *columns) if is_long else _decompose(*columns)
    basis, top = (part.astype(given.dtype) for part in parts)
    df = np.maximum(layout.dimension - n_fixed - rows, 0).astype(given.dtype)
    lengths = jnp.sqrt(draw_chi_square(jnp.asarray(df), chi_square_normals))
    offsets = np.arange(entries.shape[1]) - n_fixed - rows[:, None]
    pool = jnp.where(offsets < 0, entries, jnp.where(offsets == 0, lengths[:, None], 0))
    coordinates = jnp.pad(top, ((0, layout.n_random), (0, 0)))
    return CoordinateMap(basis[:, :n_fixed], basis[:, n_fixed:], pool, coordinates)


def _replace_repeated_start(given: Array, rank: int) -> Array:
    """Replace start vectors in the truth's span, for which rounding would choose the basis."""
    truth, start = given[:, :-rank], given[:, -rank:]
    squares = jnp.sum(project_onto_complement(truth, start) ** 2, axis=0)
    is_repeated = squares < (_REPETITION_EPSILONS * jnp.finfo(given.dtype).eps) ** 2
    return jnp.hstack([truth, jnp.where(is_repeated, jnp.roll(start, 1, axis=0), start)])


@jit
def _decompose(given: Array, spanning: Array, gaussian: Array) -> tuple[Array, Array]:
    """Return an orthonormal basis of the last two in turn, and `given` in its first part."""
    basis = build_haar_basis(jnp.hstack([spanning, gaussian]))
    return basis, compute_inner_products(basis[:, : given.shape[1]], given)


@pytree_dataclass
class LazyTensor(SingleUse, Source):
    """The input that `lazy_fit` gives an estimator. It can be fitted only once."""

    key: Array
    truth: Tucker
    sigma: Array
    symmetric: bool = static_field()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.truth.shape

    @property
    def dtype(self) -> np.dtype:
        return self.truth.core.dtype

    def register_fit(self, symmetric: bool = False) -> None:
        if symmetric != self.symmetric:
            raise ValueError("lazy_fit needs symmetric=True for symmetric_cp, and only for it.")
        super().register_fit()

    def compute_spectral_factors(
        self, rank: tuple[int, ...], sequential: bool, exact: bool
    ) -> list[Array]:
        reject_spectral_start()

    def open_reader(self, start: Sequence[Array], limits: ReadLimits) -> tuple[Reader, list, Any]:
        order, rank = len(self.shape), [factor.shape[1] for factor in start]
        modes = range(1 if self.symmetric else order)
        widths = [rank[j] if limits.columnwise else math.prod(rank) // rank[j] for j in modes]
        capacity = conditioning.compute_capacity(
            self.shape,
            [r0 + r * (limits.n_updates + 1) for r0, r in zip(self.truth.rank, rank, strict=True)],
            [width * limits.n_reads for width in widths],
        )
        given = [jnp.hstack([self.truth.factors[j], start[j]]) for j in modes]
        layouts = [
            Layout(self.shape[j], given[j].shape[1], capacity.n_queries[j], rank[j]) for j in modes
        ]
        shapes = [shape for layout in layouts for shape in layout.get_normal_shapes()]
        state_shapes = [capacity.n_vectors, *capacity.get_query_shapes(), *shapes[::3]]
        validate_state_size(state_shapes, limits.n_updates)

        # Full-length draws have their own key, so XLA removes them if no factor is used.
        small_key, long_key = jax.random.split(self.key)
        small_shapes = [capacity.n_vectors, (NORMALS_PER_DRAW,), *shapes[::3], *shapes[1::3]]
        core, normals, *draws = draw_normal_arrays(small_key, small_shapes, self.dtype)
        draws += draw_normal_arrays(long_key, shapes[2::3], self.dtype)
        maps = [draw_coordinate_map(layouts[j], given[j], draws[j :: len(modes)]) for j in modes]
        if self.symmetric:
            core, maps = symmetrize_leading(core, order), maps * order
        factors = [m.given[:, :r] for m, r in zip(maps, self.truth.rank, strict=True)]
        reader = _LazyReader(self, Tucker(self.truth.core, factors), maps, normals)

        start = [m.given[:, r:] for m, r in zip(maps, self.truth.rank, strict=True)]
        state = conditioning.create_empty_state(core, [maps[j].pool for j in modes], capacity)
        bases = [conditioning.build_first_basis(state.bases[j], maps[j].given) for j in modes]
        return reader, start, state._replace(bases=bases)


@dataclasses.dataclass(frozen=True)
class _LazyReader(Reader):
    source: LazyTensor
    truth: Tucker
    maps: list[CoordinateMap]
    chi_square_normals: Array

    def project(self, state: ReadState, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        noise, state = read_block(state, self._get_pool(skip), factors, skip, columnwise=False)
        projected_core = project(self.truth.core, self._compute_overlaps(factors), skip)
        others = [size for mode, size in enumerate(projected_core.shape) if mode != skip]
        noise = jnp.moveaxis(noise.reshape(*others, -1), -1, skip)
        signal = mode_product(projected_core, self.truth.factors[skip], skip)
        return signal + self.source.sigma * noise, state

    def compute_mttkrp(
        self, state: ReadState, factors: Sequence[Array], skip: int
    ) -> tuple[Array, Any]:
        noise, state = read_block(state, self._get_pool(skip), factors, skip, columnwise=True)
        projected_core = compute_mttkrp(self.truth.core, self._compute_overlaps(factors), skip)
        return matmul(self.truth.factors[skip], projected_core) + self.source.sigma * noise.T, state

    def register_factor(self, state: ReadState, mode: int, factor: Array) -> ReadState:
        return conditioning.register_factor(state, self._get_pool(mode), mode, factor)

    def map_to_data_coordinates(self, factors: Sequence[Array]) -> list[Array]:
        return list(map(CoordinateMap.map_to_data_coordinates, self.maps, factors))

    def compute_residual_norm(self, state: ReadState, model: Tucker | CP) -> Array:
        """Sum three orthogonal parts: the core, reads outside the bases, and unread noise."""
        sigma, order = self.source.sigma, state.core.ndim
        bases = state.bases * (order // len(state.bases))
        used = list(map(conditioning.get_used_flags, bases))
        noise = state.core * compute_outer_product(used)
        truth, fitted = (
            m._replace(factors=list(map(matmul, bases, m.factors))).to_tensor()
            for m in (self.truth, model)
        )
        residual = truth - fitted + sigma * noise

        sizes = [jnp.sum(mask) for mask in used]
        if self.source.symmetric:
            read_count = jnp.round(math.prod((sizes[0] + k) / (k + 1) for k in range(order)))
            unread_df = float(count_distinct_entries(self.source.shape[0], order)) - read_count
        else:
            unread_df = float(math.prod(self.source.shape)) - jnp.prod(jnp.stack(sizes))
        squares = jnp.zeros_like(sigma)
        for mode, queries in enumerate(state.queries):
            query_flags = conditioning.get_used_flags(queries)
            responses = self.maps[mode].pool.T * query_flags
            squares += jnp.sum(project_onto_complement(bases[mode].T, responses) ** 2)
            unread_df -= (float(self.source.shape[mode]) - sizes[mode]) * jnp.sum(query_flags)
        squares += draw_chi_square(unread_df, self.chi_square_normals)
        return jnp.hypot(compute_norm(residual, compute_scale(residual)), sigma * jnp.sqrt(squares))

    def _get_pool(self, mode: int) -> Array:
        # Averaging over the d positions of the free index divides the variance by d.
        return self.maps[mode].pool / math.sqrt(len(self.maps) if self.source.symmetric else 1)

    def _compute_overlaps(self, factors: Sequence[Array]) -> list[Array]:
        return list(map(compute_inner_products, self.truth.factors, factors))
