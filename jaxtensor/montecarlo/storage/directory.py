"""A study's directory: a manifest, chunks of replicates, and a lock for the run that writes."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxtensor.core.validation.options import as_integer, require_choice
from jaxtensor.montecarlo.design import Condition, as_design
from jaxtensor.montecarlo.result import Result
from jaxtensor.montecarlo.storage.manifest import Manifest, parse_manifest
from jaxtensor.montecarlo.storage.writer import CHUNK_PATTERN, Writer, write_atomically
from jaxtensor.montecarlo.table import Span, Table, count_replicates, read_chunk

MANIFEST = "jaxtensor-study.json"
# Not the ".lock" of format 1, an empty file that outlives its run and would never expire.
LOCK = "jaxtensor-study.lease"

# The lock is a lease, since flock is missing on some cluster file systems, and a killed run's
# process cannot be queried from another host.
_LEASE_SECONDS = 10.0


class StudyMismatchError(ValueError):
    """A directory's replicates cannot be combined with those of the requested study."""


def load(
    directory: str | os.PathLike,
    n_replicates: int | None = None,
    *,
    design: Sequence[Condition] | Condition | str | None = None,
) -> Result:
    """Return the study that `simulate(..., out=directory)` stored, without needing its code.

    Parameters
    ----------
    directory
        The study's directory, which is only read.
    n_replicates
        Load only the first replicates of each condition, for instance of an unfinished study.
    design
        The stored conditions to load, or "all". By default, with as many replicates as each of
        them has. None is the design of the latest call to `simulate`.
    """
    storage = StudyDirectory(directory)
    if (stored := storage.manifest) is None:
        raise FileNotFoundError(f"{storage.path} holds no study: it has no {MANIFEST}.")
    study = stored if design is None else _select_conditions(storage, stored, design)
    n_replicates = study.n_replicates if n_replicates is None else n_replicates
    table = study.build_table(as_integer(n_replicates, "n_replicates", 1))
    storage.read_chunks(table, stored)
    if missing := table.get_missing_spans():
        raise ValueError(_describe_unfinished(storage, table, missing))
    return Result(
        table.values, study.design, study.seed, 0, 0, study.x64, None, study.common_random_numbers
    )


def _describe_unfinished(directory: "StudyDirectory", table: Table, missing: list[Span]) -> str:
    total = table.n_conditions * table.n_replicates
    names = ", ".join(path.name for path in directory.damaged_paths)
    remedies = ["Run it again with the same `out` to resume"]
    if complete_count := table.count_complete():
        remedies.append(f"load the complete replicates with n_replicates={complete_count}")
    if indices := sorted({*range(table.n_conditions)} - {span.condition for span in missing}):
        remedies.append(f"pass the complete conditions {indices} as `design`")
    return (
        f"the study in {directory.path} is unfinished: it holds "
        f"{total - count_replicates(missing):,} of {total:,} replicates"
        f"{f' ({names} damaged)' if names else ''}. {', or '.join(remedies)}."
    )


def _select_conditions(directory: "StudyDirectory", stored: Manifest, design: object) -> Manifest:
    available = stored.get_conditions()
    if isinstance(design, str):
        require_choice(design, ["all"], "design")
        design = list(available.values())
    study = dataclasses.replace(stored, design=as_design(design))
    for condition, identifier in zip(study.design, study.condition_ids, strict=True):
        if identifier not in available:
            raise ValueError(f"{directory.path} holds no condition {condition}.")
    # A table without rows records only which replicates are stored.
    directory.read_chunks(index := study.build_table(0), stored)
    conditions = [available[identifier] for identifier in study.condition_ids]
    n_replicates = index.count_complete() or stored.n_replicates
    return dataclasses.replace(stored, design=conditions, n_replicates=n_replicates)


class StudyDirectory:
    """Reads without a lock, and changes nothing before `open_writer`."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._content, self.chunk_paths = self._read_manifest(), self._list_chunks()
        self.manifest = (
            None if self._content is None else parse_manifest(self._content, self.path / MANIFEST)
        )
        self.damaged_paths: list[Path] = []

    def build_mismatch_error(self, reason: str) -> StudyMismatchError:
        """Return the error for a directory that belongs to another study."""
        return StudyMismatchError(
            f"{self.path} holds another study: {reason}. The directory is unchanged. Choose "
            'another `out`, or pass on_mismatch="recompute" to archive that study and start again.'
        )

    def read_chunks(self, table: Table, stored: Manifest) -> None:
        """Fill `table` from every intact chunk, and list the others in `damaged_paths`."""
        self.damaged_paths = []
        outputs = {f"output_{index}" for index in range(len(table.values))}
        for path in self.chunk_paths:
            content = path.read_bytes()
            try:
                chunk = read_chunk(content)
                study_id = chunk["study"].item()
            except MemoryError:
                raise
            except Exception:  # A damaged zip file raises any of ten types.
                self.damaged_paths.append(path)
                continue
            if stored.format_1 and study_id == stored.format_1["study"]:
                chunk["conditions"] = stored.format_1["conditions"]
            elif study_id != table.study_id:
                raise self.build_mismatch_error(f"{path.name} has another seed, design or outputs")
            if chunk.keys() == {"study", "conditions", "spans", *outputs}:
                table.unpack(chunk)
            else:
                self.damaged_paths.append(path)

    @contextlib.contextmanager
    def open_writer(self, study: Manifest, table: Table, archive: bool) -> Iterator[Writer]:
        """Lock the directory and store the manifest. On any exit, save the rows that were added."""
        from filelock import SoftFileLease, Timeout

        content = study.to_json().encode()
        busy_error = BlockingIOError(
            f"{self.path} is in use by another run. Start this one again when that has ended, "
            f"or delete {LOCK} if no run is active."
        )

        def require_ownership() -> None:
            # A suspended run loses its lease, and the next one may store other code.
            if self._read_manifest() != self._content:
                raise busy_error

        writer = Writer(self.path, table, require_ownership)
        if content == self._content and not table.get_missing_spans():
            yield writer
            return

        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            lease = SoftFileLease(self.path / LOCK, lease_duration=_LEASE_SECONDS)
            try:
                stack.enter_context(lease.acquire(timeout=1.5 * _LEASE_SECONDS))
            except Timeout:
                raise busy_error from None
            require_ownership()
            if self._list_chunks() != self.chunk_paths:
                raise busy_error
            if archive:
                self._archive_study()
            if content != self._content:
                write_atomically(self.path / MANIFEST, content)
                self._content = content
            self._clean_up_chunks()
            stack.callback(writer.save)
            yield writer

    def _read_manifest(self) -> bytes | None:
        try:
            return (self.path / MANIFEST).read_bytes()
        except FileNotFoundError:
            return None

    def _list_chunks(self) -> list[Path]:
        return sorted(self.path.glob(CHUNK_PATTERN))

    def _archive_study(self) -> None:
        """Copy before deleting, so that a complete study exists at every moment."""
        candidates = (self.path / f"jaxtensor-archive-{number}" for number in itertools.count(1))
        archive = next(path for path in candidates if not path.exists())
        archive.mkdir()
        for path in [*self.chunk_paths, *self.path.glob(MANIFEST)]:
            write_atomically(archive / path.name, path.read_bytes())
        for path in self.chunk_paths:
            path.unlink()
        self.damaged_paths = []
        logging.getLogger("jaxtensor").warning("The previous study was moved to %s.", archive)

    def _clean_up_chunks(self) -> None:
        for path in self.path.glob(f"{CHUNK_PATTERN}.partial"):
            path.unlink()
        for path in self.damaged_paths:
            logging.getLogger("jaxtensor").warning(
                "%s is damaged, so it is renamed and its replicates will run again.", path
            )
            path.replace(f"{path}.damaged")


def resume_study(
    directory: StudyDirectory, study: Manifest, table: Table, on_mismatch: str
) -> tuple[Manifest, bool]:
    """Fill `table` from `directory`, which is only read.

    Returns the manifest to store, and whether the stored study must be archived first.
    """
    # Without a manifest the code is unknown, and chunks of format 1 must match the present design.
    stored = directory.manifest or dataclasses.replace(study, code={}).index_format_1()
    try:
        if difference := stored.describe_difference(study):
            raise directory.build_mismatch_error(difference)
        directory.read_chunks(table, stored)
        if on_mismatch != "keep":
            _require_equal_code(directory, stored, study, table)
    except StudyMismatchError:
        if on_mismatch != "recompute":
            raise
        table.spans.clear()
        return study, True
    if directory.manifest is None and not directory.chunk_paths:
        return study, False
    # Requesting fewer replicates must not hide finished ones from `load`.
    n_replicates = max(study.n_replicates, table.count_complete())
    return dataclasses.replace(study.merge_stored(stored), n_replicates=n_replicates), False


def _require_equal_code(
    directory: StudyDirectory, stored: Manifest, study: Manifest, table: Table
) -> None:
    for index in sorted({span.condition for span in table.spans}):
        old, new = (manifest.code.get(study.condition_ids[index]) for manifest in (stored, study))
        if old is None or new is None:
            cause = "the manifest is missing, or is of format 1"
        elif old["versions"] != new["versions"]:
            cause = f"it ran under {old['versions']}, not {new['versions']}"
        elif None in (old["fingerprint"], new["fingerprint"]):
            cause = "the replicate function uses a Python callback, which a trace does not show"
        elif old["fingerprint"] != new["fingerprint"]:
            cause = "the replicate function has other code or constants, or a value another type"
        else:
            continue
        raise StudyMismatchError(
            f"{directory.path} holds replicates of condition {index} whose code is not known to "
            f'equal this call\'s: {cause}. The directory is unchanged. Pass on_mismatch="keep" if '
            'the results are equal, or on_mismatch="recompute" to archive them and start again. '
            "jt.montecarlo.load reads a stored study without its code."
        )
