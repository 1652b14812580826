"""The events that an implicit fit learns from: each cell once, with a positive value."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.io.decay import limit_decay
from hpc_tensor.kernels.cpu.sorting import count_keys
from hpc_tensor.limits import MAX_VALUE
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.models.implicit import LEAST_VALUE, Usage
from hpc_tensor.parallel.entries import merge_repeats
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.tensor import SparseTensor

_BLOCK = 2**16  # temporaries of this length stay in the cache


def summed_cells(tensor: SparseTensor, runtime: Runtime) -> Entries:
    """Return the sum of each cell's values times their weights, such as time decay. A 0 is no event. Collective."""
    entries = tensor.entries
    with runtime.group.together():
        if len(entries) and not 0 <= entries.values.min() <= entries.values.max() <= MAX_VALUE:
            n = int(np.argmax((entries.values < 0) | (entries.values > MAX_VALUE)))
            cell = (
                axis.ids(column[n : n + 1])[0] for axis, column in zip(tensor.schema.axes, entries.columns, strict=True)
            )
            raise InputError(
                f"{tensor.source}: the value at {', '.join(map(str, cell))} is {entries.values[n]:g}, but implicit "
                f"feedback counts from 0 to {MAX_VALUE:g}. Remove such entries, or fit ratings with `complete`."
            )
    if not entries.values.all():
        entries = entries.take(entries.values > 0)
    weights = {name: array for name, array in limit_decay(entries.extras, tensor.schema).items() if name == "weight"}
    return merged_cells(entries.columns, entries.values, weights, runtime)


def merged_cells(
    columns: tuple[np.ndarray, ...], values: np.ndarray, extras: dict[str, np.ndarray], runtime: Runtime
) -> Entries:
    merged, _ = merge_repeats(Entries(columns, values, extras), runtime.group, runtime.threads)
    return Entries(merged.columns, merged.values)


@dataclass(frozen=True)
class Feedback:
    """A process's share of the events. Every property and method is collective."""

    entries: Entries
    shape: tuple[int, ...]
    runtime: Runtime

    @classmethod
    def of(cls, cells: Entries, shape: tuple[int, ...], runtime: Runtime) -> "Feedback":
        """Keep the summed cells that are events: one of a vanishing value is as good as absent."""
        real = cells.values > LEAST_VALUE
        return cls(cells if real.all() else cells.take(real), shape, runtime)

    @functools.cached_property
    def nnz(self) -> int:
        return sum(self.runtime.group.allgather(len(self.entries)))

    @property
    def absent(self) -> float:
        return 1 / math.prod(self.shape[ITEM + 1 :])

    def with_contexts(self, contexts: Sequence[int]) -> "Feedback":
        """Return the events of the users, the items and these ascending contexts, summed over the others."""
        modes = (USER, ITEM, *contexts)
        if len(modes) == len(self.shape):
            return self
        cells = merged_cells(tuple(self.entries.columns[mode] for mode in modes), self.entries.values, {}, self.runtime)
        return Feedback(cells, tuple(self.shape[mode] for mode in modes), self.runtime)

    def counts(self, mode: int) -> np.ndarray:
        """Return the events of each row of a mode."""
        column, runtime = self.entries.columns[mode], self.runtime
        return runtime.group.allreduce(count_keys(column, self.shape[mode], runtime.threads))

    @functools.cached_property
    def usage(self) -> Usage:
        totals, users = np.zeros(self.shape[USER]), self.entries.columns[USER]
        for start in range(0, len(users), _BLOCK):
            np.add.at(totals, users[start : start + _BLOCK], self.entries.values[start : start + _BLOCK].astype(float))
        n_users = int(np.count_nonzero(self.runtime.group.allreduce(totals)))
        return {"totals": totals, "counts": self.counts(ITEM), "n_users": n_users, "n_cells": self.nnz}
