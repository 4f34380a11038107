"""The outputs of a study in memory, and their serialisation as chunks."""

import io
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtensor.montecarlo import hardware

# The shape and type of each output of one replicate.
Outputs = Mapping[str, tuple[tuple[int, ...], np.dtype]]


class Span(NamedTuple):
    """Consecutive replicates of one condition."""

    condition: int
    first: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.first


def count_replicates(spans: Iterable[Span]) -> int:
    """Return the number of replicates in the spans."""
    return sum(span.size for span in spans)


def split_spans(spans: Sequence[Span], n_replicates: int) -> tuple[list[Span], list[Span]]:
    """Return the first `n_replicates` replicates of the spans, and the rest."""
    for index, span in enumerate(spans):
        if n_replicates < span.size:
            cut = span.first + n_replicates
            head = [span._replace(stop=cut)] if n_replicates else []
            return [*spans[:index], *head], [span._replace(first=cut), *spans[index + 1 :]]
        n_replicates -= span.size
    return list(spans), []


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the same replicates in order, in as few spans as possible."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and merged[-1].condition == span.condition and span.first <= merged[-1].stop:
            merged[-1] = merged[-1]._replace(stop=max(span.stop, merged[-1].stop))
        else:
            merged.append(span)
    return merged


def count_row_bytes(outputs: Outputs) -> int:
    """Return the size of one replicate's outputs."""
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in outputs.values())


class Table:
    """Arrays of shape (condition, replicate, ...), and which of their rows are filled.

    `study_id` identifies the seed and the outputs, so that a chunk cannot enter the wrong table.
    Replicates past `n_replicates` are recorded in `spans`, but not kept.
    """

    def __init__(
        self, study_id: str, outputs: Outputs, condition_ids: Sequence[str], n_replicates: int
    ) -> None:
        self.study_id, self.n_replicates = study_id, n_replicates
        self._condition_ids, self.n_conditions = condition_ids, len(condition_ids)
        self._indices = {identifier: index for index, identifier in enumerate(condition_ids)}
        self.row_bytes = count_row_bytes(outputs)
        hardware.require_output_memory(self.row_bytes * self.n_conditions * n_replicates)
        self.values = {
            name: np.empty((self.n_conditions, n_replicates, *shape), dtype)
            for name, (shape, dtype) in outputs.items()
        }
        self.spans: list[Span] = []

    def put(self, span: Span, outputs: Mapping[str, np.ndarray]) -> None:
        """Fill in the rows of a span."""
        for name, values in self.values.items():
            rows = values[span.condition, span.first : span.stop]
            rows[:] = outputs[name][: len(rows)]
        self.spans.append(span)

    def get_filled_spans(self) -> list[Span]:
        """Return the rows that hold outputs."""
        spans = [span for span in merge_spans(self.spans) if span.first < self.n_replicates]
        return [span._replace(stop=min(span.stop, self.n_replicates)) for span in spans]

    def get_missing_spans(self) -> list[Span]:
        """Return the rows that hold no outputs."""
        gaps, reached = [], [0] * self.n_conditions
        for condition, first, stop in self.get_filled_spans():
            gaps.append(Span(condition, reached[condition], first))
            reached[condition] = stop
        gaps += [Span(index, stop, self.n_replicates) for index, stop in enumerate(reached)]
        return sorted(gap for gap in gaps if gap.size)

    def count_complete(self) -> int:
        """Return how many replicates, from the first on, are recorded for every condition."""
        stops = [span.stop for span in merge_spans(self.spans) if span.first == 0]
        return min(stops) if len(stops) == self.n_conditions else 0

    def pack(self, spans: Sequence[Span]) -> bytes:
        """Return filled rows as a chunk, which is the content of an .npz file."""
        spans, buffer = merge_spans(spans), io.BytesIO()
        columns: dict = {}
        for index, values in enumerate(self.values.values()):
            parts = [values[condition, first:stop] for condition, first, stop in spans]
            columns[f"output_{index}"] = np.concatenate([values[0, :0], *parts])
        rows = np.array(spans, "<i8").reshape(-1, 3)
        used, rows[:, 0] = np.unique(rows[:, 0], return_inverse=True)
        conditions = np.array([self._condition_ids[index] for index in used], "S")
        np.savez(buffer, study=self.study_id, conditions=conditions, spans=rows, **columns)
        return buffer.getvalue()

    def unpack(self, chunk: Mapping[str, Any]) -> list[Span]:
        """Fill in a chunk's rows of this table's conditions, and return their spans."""
        # A view, because .npy files have no name for types such as bfloat16.
        columns = {
            name: chunk[f"output_{index}"].view(values.dtype)
            for index, (name, values) in enumerate(self.values.items())
        }
        identifiers = np.array(chunk["conditions"], str).tolist()
        spans, end = [], 0
        for condition, first, stop in chunk["spans"].tolist():
            start, end = end, end + stop - first
            if (index := self._indices.get(identifiers[condition])) is not None:
                spans.append(Span(index, first, stop))
                self.put(spans[-1], {name: rows[start:end] for name, rows in columns.items()})
        return spans

    def pack_filled(self, max_bytes: int) -> Iterator[bytes]:
        """Yield all filled rows, in chunks of about `max_bytes` at most."""
        spans = self.get_filled_spans()
        while spans:
            head, spans = split_spans(spans, self.count_rows(max_bytes))
            yield self.pack(head)

    def count_rows(self, n_bytes: int) -> int:
        """Return how many replicates fit in `n_bytes`, but at least one."""
        return max(1, n_bytes // max(self.row_bytes, 1))


def read_chunk(content: bytes) -> dict[str, Any]:
    """Return the arrays of a chunk. Unlike `np.load`, this tests each checksum before parsing."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(io.BytesIO(archive.read(name)))
            for name in archive.namelist()
        }
