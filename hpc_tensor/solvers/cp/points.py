"""Copies of the factors that a sweep starts from, to return to or to extrapolate."""

import numpy as np

from hpc_tensor.kernels.cpu.memory import aligned_zeros
from hpc_tensor.parallel.rows import OwnedRows
from hpc_tensor.solvers.cp_als import ALS
from hpc_tensor.solvers.numerics import reciprocal


class Points:
    """A point is the owned rows of a method's carried modes, end to end, in columns of length 1.

    If the first mode is carried, it has the weights in it. Memory is not touched until a point is written.
    """

    def __init__(self, method: ALS, count: int) -> None:
        self._method, self._factors = method, (factors := method.factors)
        self._stored = {
            mode: factors.stored[mode][factors.modes[mode].owned, : factors.rank] for mode in method.carried
        }
        self._parts, end = {}, 0
        for mode, rows in self._stored.items():
            self._parts[mode] = slice(end, end := end + len(rows))
        self.array = aligned_zeros((count, end, self._factors.rank), self._factors.dtype)

    def take(self, point: np.ndarray) -> None:
        """Copy the factors into `point`."""
        factors = self._factors
        scales = reciprocal(factors.lengths)
        if 0 in self._parts:
            scales[0] *= factors.weights / factors.norm
        for mode, part in self._parts.items():
            np.multiply(self._stored[mode], scales[mode].astype(factors.dtype), out=point[part])

    def admit(self, point: np.ndarray, last: np.ndarray) -> None:
        for mode, part in self._parts.items():
            self._method.admit(mode, point[part], last[part])

    def put(self, point: np.ndarray) -> None:
        """Make `point` the factors. Collective."""
        factors = self._factors
        factors.plan.forget()
        # The sweep that follows renews every Gram matrix, so these need not be summed with care.
        grams = np.array([point[part].T @ point[part] for part in self._parts.values()], np.float64)
        for (mode, part), gram in zip(self._parts.items(), factors.group.allreduce(grams), strict=True):
            self._stored[mode][...] = point[part]
            factors.set_gram(mode, gram)
            factors.modes[mode].spread(factors.stored[mode])
        if 0 in self._parts:
            factors.weights = factors.norm * factors.lengths.prod(axis=0)

    def named(self, name: str, count: int) -> dict[str, OwnedRows]:
        """Return views of the first `count` points, for a checkpoint."""
        rows, modes = self.array[:count].transpose(1, 0, 2), self._factors.modes
        return {
            f"{name}{mode}": OwnedRows(modes[mode].index[modes[mode].owned], rows[part], modes[mode].n_rows)
            for mode, part in self._parts.items()
        }
