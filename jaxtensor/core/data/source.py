"""The interfaces through which estimators read tensors and regression covariates."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxtensor.core.formats import CP, Tucker, expand_trailing_modes
from jaxtensor.core.kernels import compute_inner_products, contract_mode, mode_product
from jaxtensor.core.linalg.contract import (
    compute_mttkrp,
    multiply_grams,
    project,
    unfold_or_transpose,
)
from jaxtensor.core.linalg.scaling import compute_distance, compute_scale
from jaxtensor.core.linalg.subspace import compute_leading_subspace, is_subspace_tied
from jaxtensor.core.pytree import pytree_dataclass

_MAX_OVERSAMPLING = 8


class ReadLimits(NamedTuple):
    """Upper bounds on the reads of one fit, from which a lazy source sizes its state.

    Attributes
    ----------
    n_updates
        The maximum number of updates of each factor.
    n_reads
        The maximum number of contractions that leave out each mode.
    columnwise
        Whether they are `compute_mttkrp` rather than projections.
    """

    n_updates: int
    n_reads: int
    columnwise: bool = False


class NormalEquations(NamedTuple):
    """The least-squares system for the rows of one CP factor.

    Attributes
    ----------
    gram
        One (rank, rank) matrix for all rows or, with a mask, shape (rank, rank, dimension).
    mttkrp
        The right-hand sides, of shape (dimension, rank).
    """

    gram: Array
    mttkrp: Array


class Data(abc.ABC):
    """Data that an estimator accepts instead of an array. Subclasses are pytrees."""

    is_differentiable: ClassVar[bool] = False
    is_lazy: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor, or of one sample's."""

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """The float type of the entries."""

    def register_fit(self, symmetric: bool = False) -> None:
        """Raise if this cannot serve one more fit, of a general or a symmetric model."""
        return


class Reader(abc.ABC):
    """The view of a source during one fit.

    A reader is immutable. State between reads, such as noise drawn on demand, has a fixed shape and
    is part of the estimator's loop carry. A reader may use its own coordinates, which differ from
    the data's by a rotation of each mode.
    """

    def project(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        """Contract every mode but `skip` with its factor; return that and the next state."""
        raise TypeError("symmetric data is for symmetric_cp.")

    @abc.abstractmethod
    def compute_mttkrp(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        """Contract every mode but `skip` with the factors' k-th columns, giving column k."""

    def compute_normal_equations(
        self, state: Any, factors: Sequence[Array], mode: int
    ) -> tuple[NormalEquations, Any]:
        """Return the system for the CP factor of `mode`, and the next state."""
        mttkrp, state = self.compute_mttkrp(state, factors, mode)
        return NormalEquations(self.compute_regressor_gram(factors, mode), mttkrp), state

    def compute_regressor_gram(self, factors: Sequence[Array], mode: int) -> Array:
        """Return `NormalEquations.gram` for the CP factor of `mode`."""
        return multiply_grams(factors, mode)

    @abc.abstractmethod
    def compute_residual_norm(self, state: Any, model: Tucker | CP) -> Array:
        """Return the Frobenius distance to a model made of the latest factors."""

    def register_factor(self, state: Any, mode: int, factor: Array) -> Any:
        """Return the state in which reads may use this new factor."""
        return state

    def map_to_data_coordinates(self, factors: Sequence[Array]) -> list[Array]:
        """Return the final factors in the data's coordinates."""
        return list(factors)


class Source(Data):
    """A tensor that is read only through contractions."""

    # Whether all rows of a factor share one Gram matrix. If not, each row needs its own solve.
    has_shared_gram: ClassVar[bool] = True
    # 1 at the observed entries and 0 elsewhere, or None for complete data.
    observed: Array | None = None

    def open_reader(self, start: Sequence[Array], limits: ReadLimits) -> tuple[Reader, list, Any]:
        """Begin a fit: return a reader, the start in its coordinates, and its first state.

        By default a source is its own reader, and has no state.
        """
        return cast(Reader, self), list(start), None

    def compute_spectral_factors(
        self, rank: tuple[int, ...], sequential: bool, exact: bool
    ) -> list[Array]:
        """Return the leading subspace of each unfolding.

        If `sequential`, each mode is compressed before the next is unfolded.
        """
        raise TypeError("symmetric data is for symmetric_cp.")

    def compute_symmetric_start(self, rank: int) -> tuple[Array, Array | None]:
        """Return the unit vectors of a spectral start and, if it is known, their MTTKRP."""
        return self.compute_spectral_factors((rank,), sequential=True, exact=False)[0], None


@pytree_dataclass
class Dense(Source, Reader):
    """A tensor held in memory."""

    tensor: Array

    is_differentiable = True
    _contract_mode = staticmethod(contract_mode)
    _unfold = staticmethod(unfold_or_transpose)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def project(self, state: None, factors: Sequence[Array], skip: int) -> tuple[Array, None]:
        return project(self.tensor, factors, skip), state

    def compute_mttkrp(
        self, state: None, factors: Sequence[Array], skip: int
    ) -> tuple[Array, None]:
        return compute_mttkrp(self.tensor, factors, skip), state

    def compute_residual_norm(self, state: None, model: Tucker | CP) -> Array:
        slices, scale = expand_trailing_modes(model), compute_scale(model[0])
        return compute_distance(self.tensor, model.factors[0], slices, scale)

    def compute_residual(self, model: Tucker | CP) -> Array:
        """Return the data minus the model's tensor, with zeros at the unobserved entries."""
        return self.tensor - model.to_tensor()

    def compute_inner_product(self, model: Tucker | CP) -> Array:
        """Return the inner product with a model's tensor."""
        factors, last = model.factors, len(model.factors) - 1
        if isinstance(model, CP):
            mttkrp = self.compute_mttkrp(None, factors, last)[0]
            return jnp.sum(mttkrp * factors[last] * model.weights)
        projected = self.project(None, factors, last)[0]
        return jnp.sum(mode_product(projected, factors[last].T, last) * model.core)

    def compute_squared_norm(self, model: Tucker | CP) -> Array:
        """Return the sum of squares of a model's tensor, over the observed entries."""
        grams = [compute_inner_products(factor, factor) for factor in model.factors]
        if isinstance(model, CP):
            weight_products = model.weights * model.weights[:, None]
            return jnp.sum(functools.reduce(jnp.multiply, grams, weight_products))
        return jnp.sum(model.core * project(model.core, grams))

    def compute_observed_fractions(self) -> list[Any]:
        """Return, for each mode, the observed fraction of each slice: a number or a column."""
        return [1.0] * len(self.shape)

    def compute_spectral_factors(
        self, rank: tuple[int, ...], sequential: bool, exact: bool
    ) -> list[Array]:
        tensor, factors = self.tensor, []
        for mode, mode_rank in enumerate(rank):
            # A weak signal spreads over several leading vectors. Compressing onto extra ones too
            # lets a rough sequential start find it as often as the classical HOSVD does.
            is_early = not exact and mode < len(rank) - 2
            oversampling = min(2 + self.shape[mode] // 40, _MAX_OVERSAMPLING) if is_early else 0
            matrix, transposed = self._unfold(tensor, mode)
            basis = compute_leading_subspace(matrix, mode_rank, exact, oversampling, transposed)
            factors.append(basis[:, :mode_rank])
            if sequential:
                tensor = self._contract_mode(tensor, basis, mode)
        return factors

    def has_spectral_tie(self, rank: tuple[int, ...], sequential: bool) -> Array:
        """Return whether a tie leaves one of the exact spectral factors without a derivative."""
        tensor, is_tied = self.tensor, jnp.zeros((), bool)
        for mode, basis in enumerate(self.compute_spectral_factors(rank, sequential, exact=True)):
            matrix, transposed = self._unfold(tensor, mode)
            is_tied |= is_subspace_tied(matrix, basis, transposed)
            if sequential:
                tensor = self._contract_mode(tensor, basis, mode)
        return is_tied


class Design(Data):
    """One covariate tensor per sample, read only through contractions.

    Like a `Source`, a design is immutable, and keeps its state in the loop carry.
    """

    # Whether the entries are known to be iid standard Gaussian, so that inference needs no data.
    standard_gaussian: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def n_samples(self) -> int:
        """The number of samples."""

    @abc.abstractmethod
    def create_state(self, rank: tuple[int, ...], n_sweeps: int) -> Any:
        """Return the state for at most `n_sweeps` reads of each mode at this rank."""

    @abc.abstractmethod
    def project(self, state: Any, factors: Sequence[Array], skip: int) -> tuple[Array, Any]:
        """Contract every mode but `skip` with its factor; return that and the next state.

        The result has the samples along a leading axis, and then the modes in order.
        """

    @abc.abstractmethod
    def compute_moments(self, y: Array, centred: bool) -> tuple[Array, Array]:
        """Return the inputs of a spectral start, about the mean sample if `centred`.

        They are the sum of the samples weighted by `y`, up to a positive factor, and a subsample
        that is large enough to estimate each mode's covariance.
        """
