"""The mean of a Gibbs chain's predictions, as a sum of a bounded number of outer products.

A chain rotates, rescales and swaps its components without changing a prediction, so the mean of its rows decays to
nothing. Rows are therefore averaged only within a short window of samples. Each window's components join a buffer,
and a full buffer is compressed to the sum of `width` components that is near it, by alternating least squares in
which a row counts by its entries.
"""

import math
from functools import reduce

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.limits import MAX_RANK
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, GIBBS_TENSOR_WIDTH
from hpc_tensor.solvers.completion.rows import Rows

# A window that is short beside the chain's rotation averages out Monte Carlo error, and a long one saves compressions,
# whose cost grows with the rows. Its length is (rows / _WINDOW_ROWS) ** _WINDOW_EXPONENT samples.
_WINDOW_ROWS, _WINDOW_EXPONENT = 200, 1.5
_MIN_MATRIX_WINDOW, _MAX_WINDOW = 4, 200
_MIN_SAMPLES_PER_COMPRESSION = 8
_DAMPING = 1e-3  # towards the last coefficients; keeps components from growing to cancel one another


class ChainMean:
    """`window` has the mean factor rows of the open window, and the mean biases of the whole chain. Collective."""

    def __init__(self, window: Rows) -> None:
        problem, rank, backend = window.problem, window.rank, window.backend
        self.window, is_matrix = window, len(problem.shape) == FIRST_CONTEXT
        self._width = rank if is_matrix else min(GIBBS_TENSOR_WIDTH * rank, MAX_RANK)
        length = math.ceil((sum(map(np.count_nonzero, problem.global_counts)) / _WINDOW_ROWS) ** _WINDOW_EXPONENT)
        self._window_length = min(max(length, _MIN_MATRIX_WINDOW if is_matrix else 1), _MAX_WINDOW)
        self._capacity = self._width + rank * math.ceil(_MIN_SAMPLES_PER_COMPRESSION / self._window_length)
        # The closed windows' components. The users' columns are multiplied by their window's weight.
        self._buffers = [backend.zeros((len(counts), self._capacity), problem.dtype) for counts in problem.counts]
        self._centres = np.zeros((len(problem.shape), self._capacity))  # the same columns, for an unknown id
        self._counts = np.zeros(2, np.int64)  # of the columns in use, and of the open window's samples
        self._closed_weight = np.zeros(1)
        self._probed: tuple[int, np.ndarray | float] = 0, 0.0  # leading columns, and their sum at the probes
        self._scratch = None if problem.test is None else Rows(problem, rank)

    @property
    def engines(self) -> list[Rows]:
        """The rows that refer to the problem's sorted entries."""
        return [self.window] if self._scratch is None else [self.window, self._scratch]

    def add_sample(self, sample: Rows, weight: float, total_weight: float) -> np.ndarray:
        """Average a sample into the open window. Return its share of each unknown, on the device."""
        window = self.window
        shares = np.full(window.n, weight / total_weight)
        shares[: window.rank] = weight / (total_weight - self._closed_weight.item())
        for mode in window.problem.modes:

            def blend(part: slice, mode: int = mode) -> None:
                factors, biases = window.rows(mode)[part], window.bias(mode)[part]
                factors += shares[0].item() * (sample.rows(mode)[part] - factors)
                if window.n > window.rank:
                    biases += shares[-1].item() * (sample.bias(mode)[part] - biases)

            window.in_blocks(mode, blend)
        self._counts[1] += 1
        return window.backend.array(shares)

    def close_window_if_full(self, centres: np.ndarray, total_weight: float) -> None:
        """`centres` are the window's mean rows for an unknown id. This may read device values."""
        if self._counts[1] < self._window_length:
            return
        column_count = self._append_window(centres, total_weight)
        if column_count + self.window.rank > self._capacity:
            for mode, coefficients in enumerate(self._compress(column_count)):
                self._transform(mode, coefficients, self._buffers[mode])
                self._centres[mode, : self._width] = self._centres[mode, :column_count] @ coefficients
            column_count, self._probed = self._width, (0, 0.0)
        self._counts[:], self._closed_weight[:] = (column_count, 0), total_weight

    def build_rows(self, centres: np.ndarray, total_weight: float) -> tuple[Rows, np.ndarray]:
        """Return the mean so far, and its (n_modes, n) rows for an unknown id. The chain can go on unchanged."""
        window, problem = self.window, self.window.problem
        is_open = total_weight > self._closed_weight.item()
        column_count = self._append_window(centres, total_weight) if is_open else int(self._counts[0])
        all_coefficients = self._compress(column_count)
        # Users and items take half of each component's size.
        all_coefficients[USER] /= total_weight
        sizes = np.sqrt(np.sum(all_coefficients[USER] * self._correlate(USER, all_coefficients[USER]), axis=0).clip(0))
        roots = np.sqrt(np.where(sizes > 0, sizes, 1.0))
        all_coefficients[USER] /= roots
        all_coefficients[ITEM] *= roots
        rows = Rows(problem, len(roots))
        new_centres = np.empty((len(problem.shape), rows.n))
        new_centres[:, rows.rank :] = on_host(centres)[:, window.rank :]
        for mode, coefficients in enumerate(all_coefficients):
            self._transform(mode, coefficients, rows.rows(mode))
            new_centres[mode, : rows.rank] = self._centres[mode, :column_count] @ coefficients
            rows.bias(mode)[:] = window.bias(mode)
        return rows, new_centres

    def predict(self, total_weight: float) -> np.ndarray:
        """Return what the chain's mean adds to the mean rating at this process's probes."""
        window, (first, closed), column_count = self.window, self._probed, int(self._counts[0])
        closed = closed + self.predict_columns([buffer[:, first:column_count] for buffer in self._buffers])
        self._probed = column_count, closed
        factors = [window.rows(mode) for mode in window.problem.modes]
        factors[USER] = factors[USER] * (1 - self._closed_weight.item() / total_weight)
        return closed / total_weight + self.predict_columns(factors, with_biases=True)

    def predict_columns(self, factors: list[np.ndarray], with_biases: bool = False) -> np.ndarray:
        """Return the sum at the probes of any number of components, by the kernel for the chain's own rank."""
        scratch = self._scratch
        assert scratch is not None and scratch.problem.test is not None
        total = np.zeros(len(scratch.problem.test.entries))
        for first in range(0, factors[USER].shape[1], scratch.rank):
            for mode, factor in enumerate(factors):
                own = factor[:, first : first + scratch.rank]
                scratch.rows(mode)[:, own.shape[1] :] = 0
                scratch.rows(mode)[:, : own.shape[1]] = own
                scratch.bias(mode)[:] = self.window.bias(mode) if with_biases and first == 0 else 0
            scratch.publish_all()
            total += scratch.predict()
        return total

    def _append_window(self, centres: np.ndarray, total_weight: float) -> int:
        """Copy the open window behind the columns in use, and return the number of both."""
        window, weight = self.window, total_weight - self._closed_weight.item()
        slot = slice(int(self._counts[0]), int(self._counts[0]) + window.rank)
        for mode, buffer in enumerate(self._buffers):
            buffer[:, slot] = window.rows(mode)
        self._centres[:, slot] = on_host(centres)[:, : window.rank]
        self._buffers[USER][:, slot] *= weight
        self._centres[USER, slot] *= weight
        return slot.stop

    def _correlate(self, mode: int, coefficients: np.ndarray) -> np.ndarray:
        """Return Aᵀ D A `coefficients`, for a mode's leading buffer columns A and its rows' shares D of the entries."""
        window, columns = self.window, self._buffers[mode][:, : len(coefficients)]
        on_device, counts = window.backend.array(coefficients, window.dtype), window.counts(mode)

        def multiply(part: slice) -> np.ndarray:
            combined = columns[part] @ on_device
            combined *= (counts[part, None] / window.problem.total).astype(window.dtype)
            return columns[part].T @ combined

        return on_host(window.summed(mode, multiply))

    def _transform(self, mode: int, coefficients: np.ndarray, out: np.ndarray) -> None:
        """Write a mode's leading buffer columns times `coefficients` to the leading columns of `out`."""
        on_device = self.window.backend.array(coefficients, self.window.dtype)

        def multiply(part: slice) -> None:
            out[part, : coefficients.shape[1]] = self._buffers[mode][part, : len(coefficients)] @ on_device

        self.window.in_blocks(mode, multiply)

    def _compress(self, column_count: int) -> list[np.ndarray]:
        """Return, for each mode, the coefficients of the new columns. Only the users' columns do not have size 1."""
        modes, width = self.window.problem.modes, min(self._width, column_count)
        coefficients = [np.eye(column_count, width) for _ in modes]
        # The first solve is the users', which needs only the other modes' products.
        crosses = {mode: self._correlate(mode, coefficients[mode]) for mode in modes[ITEM:]}
        grams = {mode: cross[:width] for mode, cross in crosses.items()}
        for mode in modes if column_count > width else ():  # one sweep, since it starts from the last compression
            gram, cross = (reduce(np.multiply, (own[m] for m in modes if m != mode)) for own in (grams, crosses))
            damping = _DAMPING * np.diagonal(gram) + np.finfo(np.float64).tiny
            coefficients[mode] = (cross + damping * coefficients[mode]) @ np.linalg.inv(gram + np.diag(damping))
            crosses[mode] = self._correlate(mode, coefficients[mode])
            grams[mode] = coefficients[mode].T @ crosses[mode]
        for mode in modes[ITEM:]:
            squares = np.diagonal(grams[mode])
            sizes = np.sqrt(np.where(squares > 0, squares, 1.0))
            coefficients[mode], coefficients[USER] = coefficients[mode] / sizes, coefficients[USER] * sizes
        return coefficients

    def state(self) -> State:
        """Without these arrays, a checkpoint's mean rows are one open window."""
        owned_rows = self.window.problem.owned_rows
        rows = {f"optional_windows{mode}": owned_rows(mode, buffer) for mode, buffer in enumerate(self._buffers)}
        shared = {"centres": self._centres, "counts": self._counts, "weight": self._closed_weight}
        return State(
            self.window.named("mean") | rows, {f"optional_windows_{name}": array for name, array in shared.items()}
        )
