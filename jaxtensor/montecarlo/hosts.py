"""Sharing a study between the processes of `jax.distributed`.

Each process runs its share on its own devices, so the compiled code holds no collective. Between
rounds the processes gather each other's outputs, as chunks.
"""

import builtins
import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxtensor.montecarlo.schedule import Runner
from jaxtensor.montecarlo.table import Span, Table, count_replicates, read_chunk, split_spans

_SECONDS_PER_ROUND = 4.0
# What all processes together send in a round. Every device holds that much while it is gathered.
_ROUND_BYTES = 32 << 20


class Hosts:
    """The processes that own `devices`. With one, nothing is communicated."""

    def __init__(self, devices: Sequence[Any]) -> None:
        owners = {device.process_index for device in devices}
        self.local_devices = [d for d in devices if d.process_index == jax.process_index()]
        if not self.local_devices or len(owners) not in (1, jax.process_count()):
            raise ValueError(
                "devices must belong to this process alone or cover every process, but process "
                f"{jax.process_index()} was given devices of processes {sorted(owners)}."
            )
        self.count = len(owners)
        self.index = jax.process_index() if self.count > 1 else 0
        self._is_synchronized = True

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise an error of one process in all of them, which would otherwise wait for it."""
        try:
            yield
        except BaseException as error:
            if self.count > 1 and self._is_synchronized:
                kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
                self._gather(f"{kind.__name__} {error}".encode(), failed=True)
            raise
        self.exchange(b"")

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every process's message."""
        if self.count == 1:
            return [message]
        self._is_synchronized = False
        messages, failures = self._gather(message, failed=False)
        for process in np.flatnonzero(failures):
            kind, _, text = messages[process].decode().partition(" ")
            raise getattr(builtins, kind)(f"in process {process}: {text}")
        self._is_synchronized = True
        return messages

    def share_stored(self, table: Table) -> None:
        """Copy what the first process has read to the others, which need not see its disk."""
        if self.count > 1:
            chunks = table.pack_filled(_ROUND_BYTES // self.count) if self.index == 0 else iter(())
            while chunk := self.exchange(next(chunks, b""))[0]:
                if self.index:
                    table.unpack(read_chunk(chunk))

    def fill(self, table: Table, runner: Runner, spans: list[Span]) -> Iterator[list[Span]]:
        """Fill these rows of every process's table, and yield them as they arrive."""
        if self.count == 1:
            for span, outputs in runner.run(spans):
                table.put(span, outputs)
                yield [span]
            return
        row_limit = table.count_rows(_ROUND_BYTES // self.count)
        while spans:
            # Faster processes take more, so that all end the round together.
            offer = min(
                runner.estimate_capacity(_SECONDS_PER_ROUND),
                max(row_limit, runner.estimate_capacity(0)),
            )
            offers = [int(message) for message in self.exchange(b"%d" % offer)]
            fraction, shares = min(1, count_replicates(spans) / sum(offers)), []
            for offer in offers:
                share, spans = split_spans(spans, math.ceil(offer * fraction))
                shares.append(share)
            for span, outputs in runner.run(shares[self.index]):
                table.put(span, outputs)
            chunks = self.exchange(table.pack(shares[self.index]))
            yield [span for chunk in chunks for span in table.unpack(read_chunk(chunk))]

    def _gather(self, message: bytes, failed: bool) -> tuple[list[bytes], np.ndarray]:
        lengths, failures = process_allgather(np.array([len(message), failed], np.uint32)).T
        # Powers of two, so that few sizes are compiled.
        size = 1 << max(int(lengths.max()).bit_length(), 12)
        rows = process_allgather(np.frombuffer(message.ljust(size, b"\0"), np.uint8))
        return [row[:n].tobytes() for row, n in zip(rows, lengths, strict=True)], failures
