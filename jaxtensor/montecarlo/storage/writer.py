"""Saving a table's new rows as chunk files, each of which is replaced atomically."""

import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from jaxtensor.montecarlo.table import Span, Table, count_replicates, merge_spans, split_spans

CHUNK_PATTERN = f"jaxtensor-{'[0-9a-f]' * 32}.npz"

# A chunk holds a quarter of what the run has saved before it, within these limits.
_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 1 << 20, 32 << 20
# It also ends at this age, so that a damaged file costs a slow study little.
_CHUNK_SECONDS = 3600
# Seconds between saves: a hundredth of the elapsed time, within these limits.
_MIN_SAVE_INTERVAL, _MAX_SAVE_INTERVAL = 1.0, 60.0


class Writer:
    """Saves new rows periodically, by replacing the newest chunk with a longer one.

    `require_ownership` is called before each write, and raises if another run has the directory.
    """

    def __init__(self, path: Path, table: Table, require_ownership: Callable[[], None]) -> None:
        self._path, self._table, self._require_ownership = path, table, require_ownership
        self._start_time = self._save_time = time.monotonic()
        self._unsaved: list[Span] = []
        self._unsaved_count = self._saved_count = 0
        self._start_chunk()

    def add(self, spans: list[Span]) -> None:
        """Queue filled rows, and save them if they fill a chunk or the interval has elapsed."""
        self._unsaved += spans
        self._unsaved_count += count_replicates(spans)
        while self._unsaved_count >= self._remaining_row_count:
            self._extend_chunk()
        now = time.monotonic()
        interval = min(max((now - self._start_time) / 100, _MIN_SAVE_INTERVAL), _MAX_SAVE_INTERVAL)
        if now - self._save_time >= interval:
            self.save()

    def save(self) -> None:
        """Write all queued rows."""
        while self._unsaved:
            self._extend_chunk()
        self._save_time = time.monotonic()

    def _start_chunk(self) -> None:
        self._chunk_path = self._path / f"jaxtensor-{uuid.uuid4().hex}.npz"
        self._spans: list[Span] = []
        self._chunk_time = time.monotonic()
        n_bytes = max(self._saved_count * self._table.row_bytes // 4, _MIN_CHUNK_BYTES)
        self._remaining_row_count = self._table.count_rows(min(n_bytes, _MAX_CHUNK_BYTES))

    def _extend_chunk(self) -> None:
        self._require_ownership()
        head, rest = split_spans(self._unsaved, self._remaining_row_count)
        write_atomically(self._chunk_path, self._table.pack(self._spans + head))
        # In this order, Ctrl-C can make rows be saved twice, but never drops them.
        self._spans, size = merge_spans(self._spans + head), count_replicates(head)
        self._unsaved, self._unsaved_count = rest, self._unsaved_count - size
        self._saved_count += size
        is_expired = time.monotonic() - self._chunk_time > _CHUNK_SECONDS
        if size == self._remaining_row_count or is_expired:
            self._start_chunk()
        else:
            self._remaining_row_count -= size


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file's content, or leave the file unchanged."""
    partial = Path(f"{path}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot save to {path.parent}: {error.strerror}. What was saved before is intact, and "
            "the same call resumes from it.",
        ) from error
    finally:
        partial.unlink(missing_ok=True)
