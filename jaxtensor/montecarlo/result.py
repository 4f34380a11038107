"""The raw outputs of a simulation, and their tables."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxtensor.montecarlo.design import replicate_key, split_condition
from jaxtensor.montecarlo.export import convert_to_dataset, join_columns
from jaxtensor.montecarlo.program import Replicate, clear_mesh, evaluate_replicate
from jaxtensor.montecarlo.summary_statistics import compute_measures, summarize_sample

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

# A boolean output that selects replicates for all outputs, or one for each named output.
Filter = str | Mapping[str, str] | None


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """Every output of every replicate. `result[name]` has shape (condition, replicate, ...).

    Attributes
    ----------
    design
        The conditions, in order.
    compile_seconds, run_seconds
        Wall time spent tracing and compiling, and running. Both are 0 for a loaded study.
    x64
        Whether the study ran with `jax_enable_x64`.
    device
        The number and kind of the devices that the call ran on, or None for a loaded study.
    common_random_numbers
        Whether all conditions had the same keys.
    """

    values: dict[str, np.ndarray]
    design: list[dict[str, Any]]
    seed: int
    compile_seconds: float
    run_seconds: float
    x64: bool = False
    device: str | None = None
    common_random_numbers: bool = False

    def __getitem__(self, name: str) -> np.ndarray:
        if not isinstance(name, str):
            raise TypeError(f"expected the name of one output in {list(self)}, not {name!r}.")
        if name not in self.values:
            raise KeyError(f"no output is named {name!r}; the outputs are {list(self.values)}.")
        return self.values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    @property
    def n_replicates(self) -> int:
        """The number of replicates of each condition."""
        return next(iter(self.values.values())).shape[1]

    @property
    def failed(self) -> np.ndarray:
        """Which (condition, replicate) gave a NaN, or a true output named "failed"."""
        flags = [np.isnan(values) for values in self.values.values()]
        if "failed" in self.values:
            flags.append(self["failed"] != 0)
        return np.any([flag.any(axis=tuple(range(2, flag.ndim))) for flag in flags], axis=0)

    def replay(self, replicate: Replicate, condition: int, index: int) -> dict[str, Array]:
        """Run one replicate again, outside jit, so that it can be printed and debugged.

        `condition` is an index into the design. `replicate` may return more than it did before.
        """
        values, is_common = self.design[condition], self.common_random_numbers
        with clear_mesh(), jax.enable_x64(self.x64 or jax.enable_x64.value):
            static, traced = split_condition(values)
            key = replicate_key(self.seed, values, index, common_random_numbers=is_common)
            return evaluate_replicate(replicate, key, static | traced)

    def summary(self, confidence_level: float = 0.95, *, where: Filter = None) -> "pd.DataFrame":
        """Return each output's mean and Monte Carlo error, in one row per condition and output.

        Parameters
        ----------
        confidence_level
            The level of the interval from `low` to `high`.
        where
            The name of a boolean output: only replicates where it is true count. A dict, such as
            `{"covers": "claim"}`, filters only the outputs that it names.

        Returns
        -------
        pandas.DataFrame
            `n` counts the values in the mean, which omits NaN, and `n_failed` the condition's
            failed replicates.
        """
        masks = {name: self._select_replicates(where, name) for name in self}
        columns = [(label, column, masks[name]) for name, label, column in self._iterate_columns()]
        return self._summarize_columns(columns, confidence_level)

    def compare_outputs(
        self, first: str, second: str, confidence_level: float = 0.95, *, where: Filter = None
    ) -> "pd.DataFrame":
        """Return the mean of `first - second`, paired by replicate, with its Monte Carlo error.

        Parameters
        ----------
        first, second
            The names of two outputs of equal shape, such as the losses of two methods.
        confidence_level, where
            As in `summary`. A pair counts if both outputs pass their filters and are not NaN.

        Returns
        -------
        pandas.DataFrame
            The columns of `summary`, in one row per condition and entry.
        """
        if self[first].shape != self[second].shape:
            raise ValueError(
                f"outputs {first!r} and {second!r} must have one shape, not "
                f"{self[first].shape[2:]} and {self[second].shape[2:]}."
            )
        mask = self._select_replicates(where, first, second)
        with np.errstate(invalid="ignore"):
            differences = self[first].astype(np.float64) - self[second].astype(np.float64)
        columns = [
            (f"{first}{suffix} - {second}{suffix}", differences[:, :, *entry], mask)
            for entry, suffix in _iterate_entries(differences)
        ]
        return self._summarize_columns(columns, confidence_level)

    def compute_performance(
        self,
        estimate: str | Sequence[str],
        *,
        truth: Any,
        standard_error: str | Sequence[str | None] | None = None,
        null: float = 0.0,
        confidence_level: float = 0.95,
        where: Filter = None,
    ) -> "pd.DataFrame":
        """Return an estimator's performance measures, each with its Monte Carlo error.

        The measures are "bias", "empirical_se" and "rmse" and, given `standard_error`, "model_se",
        "coverage" and "rejection_rate" (Morris, White and Crowther, 2019). The last three are among
        the claims: the replicates whose standard error is finite.

        Parameters
        ----------
        estimate, standard_error
            The names of the outputs that hold the estimate and its standard error. For several
            estimates, two lists of equal length.
        truth
            The name of an output or else of a design factor, or a value for all conditions.
        null, confidence_level
            Coverage is that of the normal interval at this level, and the rejection rate is the
            share of those intervals that exclude `null`.
        where
            As in `summary`.

        Returns
        -------
        pandas.DataFrame
            One row per condition, entry and `measure`, with `n`, `value`, `mc_error`, `n_failed`,
            and `n_no_claim`, the count of infinite standard errors.
        """
        rows: list[list[dict[str, Any]]] = [[] for _ in self.design]
        for name, error_name in _pair_outputs(estimate, standard_error):
            estimates = self[name].astype(np.float64)
            truths = _broadcast_entries(self._resolve_truth(truth), estimates, "truth")
            names, scales = [name], None
            if error_name is not None:
                names.append(error_name)
                scales = _broadcast_entries(self[error_name], estimates, "standard_error")
                if np.any(scales < 0):
                    raise ValueError(f"standard_error={error_name!r} has negative values.")
            for index, mask in enumerate(self._select_replicates(where, *names)):
                for entry, suffix in _iterate_entries(estimates):
                    sample = index, mask, *entry
                    scale = None if scales is None else scales[sample]
                    measures = compute_measures(
                        estimates[sample], truths[sample], scale, null, confidence_level
                    )
                    rows[index] += [{"output": name + suffix, **row} for row in measures]
        return self._build_table(rows)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per replicate, and one column per entry of each output."""
        conditions, replicates = np.indices((len(self.design), self.n_replicates)).reshape(2, -1)
        columns = {label: column.ravel() for _, label, column in self._iterate_columns()}
        return self._prepend_design(conditions, join_columns({"replicate": replicates}, columns))

    def to_xarray(self) -> "xr.Dataset":
        """Return a Dataset over (condition, replicate), with the design as coordinates.

        NetCDF and Zarr can store it. A factor of equally shaped arrays or tuples gets further
        dimensions, and one of mixed values becomes JSON text.
        """
        return convert_to_dataset(self.values, self.design, self.seed)

    def _iterate_columns(self) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield the output name, the label and the values of each entry of each output."""
        for name, values in self.values.items():
            for entry, suffix in _iterate_entries(values):
                yield name, name + suffix, values[:, :, *entry]

    def _select_replicates(self, where: Filter, *names: str) -> np.ndarray:
        """Return which (condition, replicate) pass the filters of all the named outputs."""
        if not isinstance(where, Mapping):
            where = {} if where is None else dict.fromkeys(names, where)
        mask = np.ones((len(self.design), self.n_replicates), bool)
        for name, flag in where.items():
            self[name]  # Raises KeyError for an unknown output.
            if not isinstance(flag, str) or self[flag].dtype != bool or self[flag].ndim != 2:
                raise ValueError(
                    f"where={flag!r} must name an output with one boolean per replicate."
                )
            if name in names:
                mask &= self[flag]
        return mask

    def _resolve_truth(self, truth: Any) -> np.ndarray:
        """Return an array whose first two axes broadcast to (condition, replicate)."""
        if not isinstance(truth, str):
            return np.asarray(truth)[None, None]
        if truth in self.values:
            return self[truth]
        if not all(truth in condition for condition in self.design):
            raise KeyError(
                f"truth={truth!r} names no output in {list(self)} and no factor of every condition."
            )
        return np.array([condition[truth] for condition in self.design])[:, None]

    def _summarize_columns(
        self, columns: list[tuple[str, np.ndarray, np.ndarray]], confidence_level: float
    ) -> "pd.DataFrame":
        rows: list[list[dict[str, Any]]] = [[] for _ in self.design]
        for label, column, mask in columns:
            for index, is_kept in enumerate(mask & ~np.isnan(column)):
                statistics = summarize_sample(column[index, is_kept], confidence_level)
                rows[index].append({"output": label, **statistics})
        return self._build_table(rows)

    def _build_table(self, rows: list[list[dict[str, Any]]]) -> "pd.DataFrame":
        """Join each condition's rows with its design values and its count of failures."""
        conditions = np.repeat(np.arange(len(rows)), [len(group) for group in rows])
        groups = zip(rows, self.failed.sum(axis=1), strict=True)
        table = [row | {"n_failed": n_failed} for group, n_failed in groups for row in group]
        return self._prepend_design(conditions, table)

    def _prepend_design(self, conditions: np.ndarray, table: Any) -> "pd.DataFrame":
        import pandas as pd

        right = pd.DataFrame(table)
        left = pd.DataFrame(self.design).iloc[conditions].reset_index(drop=True)
        return pd.DataFrame(join_columns(dict(left.items()), dict(right.items())))

    def __repr__(self) -> str:
        return (
            f"Result({len(self.design)} conditions x {self.n_replicates} replicates, "
            f"outputs={list(self.values)}, failed={self.failed.sum()})"
        )


def _pair_outputs(estimate: Any, standard_error: Any) -> list[tuple[str, str | None]]:
    """Return the name of each estimate with that of its standard error, or with None."""
    names, errors = (
        list(x) if isinstance(x, list | tuple) else [x] for x in (estimate, standard_error)
    )
    errors = [None] * len(names) if standard_error is None else errors
    if not names or len(errors) != len(names):
        raise ValueError(
            f"estimate={estimate!r} must name one or more outputs, and "
            f"standard_error={standard_error!r} one for each of them."
        )
    return list(zip(names, errors, strict=True))


def _iterate_entries(values: np.ndarray) -> Iterator[tuple[Any, str]]:
    """Yield the index and the label suffix of each entry of one replicate's output."""
    for entry in np.ndindex(values.shape[2:]):
        yield entry, str(list(entry)) if entry else ""


def _broadcast_entries(values: np.ndarray, estimates: np.ndarray, parameter: str) -> np.ndarray:
    """Broadcast one number, or one for each entry, to the shape of the estimates."""
    if values.dtype.kind in "OSUc" or values.shape[2:] not in ((), estimates.shape[2:]):
        raise ValueError(
            f"{parameter} must be a real number or have the estimate's shape, "
            f"{estimates.shape[2:]}, but it has dtype {values.dtype} and shape {values.shape[2:]}."
        )
    expanded = np.expand_dims(values, tuple(range(values.ndim, estimates.ndim)))
    return np.broadcast_to(expanded.astype(np.float64), estimates.shape)
