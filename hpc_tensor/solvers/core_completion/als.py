"""Alternating least squares for the rows, and for a Tucker core, with given or learnt penalties.

With --reg, the penalty is 2 reg Σw times the product of every part's root-mean-square size, so it does not
depend on how the scale is shared out. For a matrix it is the weighted ridge of `complete --model cp`. A
context's variance about its mean row counts CONTEXT_STIFFNESS times in its size, so that an effect has a cost.

Without it, each mode's rows have a Gaussian prior that is learnt by variational Bayes (Lim and Teh, KDD Cup
2007), with one shortcut: an entry's other rows count as having the mean doubt of their modes.
"""

import math
from collections.abc import Sequence

import numpy as np

from hpc_tensor.kernels.cpu.random import fill_normal, stream
from hpc_tensor.models.tt import TensorTrain, slice_shapes
from hpc_tensor.models.tucker import Tucker, times_matrices
from hpc_tensor.parallel.row_engine import Prior
from hpc_tensor.solvers.completion.penalties import CONTEXT_STIFFNESS
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.core_completion.rows import Rows
from hpc_tensor.solvers.numerics import inverse_root

_CORE_STEPS = 2
_CONTEXT_SPREAD = 0.5
# The noise is let rise slowly. At its true size it would switch off components that have not yet found the signal.
_FIRST_NOISE, _NOISE_GROWTH, _LEAST_NOISE = 0.1, 1.2, 1e-13
# A small --reg is reached from above, since a fit that starts without a ridge often ends in a poor local minimum.
_FIRST_REG, _REG_DECAY = 0.03, 0.6
_TINY = 1e-30


class ALS:
    """`form` is the model without its factors, which are in `rows`. Every method is collective."""

    def __init__(self, problem: Problem, form: Tucker | TensorTrain, widths: list[int]) -> None:
        self._problem, self.form, self.rows = problem, form, Rows(problem, widths)
        self._is_learnt, n_modes = problem.options.reg is None, len(widths)
        self._reg = np.zeros(1)  # of this iteration
        self.noise, self.bias_variances = np.array([_FIRST_NOISE]), np.ones(n_modes)
        self.centres, self.covariances = [np.zeros(n) for n in widths], [np.eye(n) for n in widths]
        # Means over the entries of u uᵀ, of the doubt about u, and of the same two for the bias.
        self.moments, self.doubts = [np.eye(n) for n in widths], [np.zeros((n, n)) for n in widths]
        self._bias_moments = np.zeros((n_modes, 2))
        self._means = [np.zeros(n) for n in widths]  # of a context's rows over the entries; a checkpoint needs none
        self._start(widths)

    def _start(self, widths: list[int]) -> None:
        problem, form, seed = self._problem, self.form, self._problem.options.seed
        if isinstance(form, Tucker):
            form.core[...] = np.random.default_rng(seed).normal(0, form.core.size**-0.5, form.core.shape)
            self._size = float(min(widths[:FIRST_CONTEXT]))
        else:
            self._size = 1.0  # so that contexts of no effect leave the penalty of a matrix
        for mode, (engine, width) in enumerate(zip(self.rows.engines, widths, strict=True)):
            draws = np.empty((len(problem.counts[mode]), width))
            fill_normal(draws, width, problem.placement.owned[mode], stream(seed, "start", mode), problem.threads)
            if mode >= FIRST_CONTEXT:  # a context starts with little effect
                shape = slice_shapes(form.bonds)[mode] if isinstance(form, TensorTrain) else (width, 1)
                self.centres[mode][:] = np.eye(*shape).ravel() * math.sqrt(max(shape))
            engine.rows(mode)[:] = self.centres[mode] + draws * (_CONTEXT_SPREAD if mode >= FIRST_CONTEXT else 1)
            self._measure(mode)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return all that is the same on every process. It is only ever changed in place."""
        lists: dict[str, Sequence[np.ndarray]] = {"centre": self.centres, "covariance": self.covariances}
        lists |= {"moment": self.moments, "doubt": self.doubts}
        named = {f"{name}{mode}": array for name, arrays in lists.items() for mode, array in enumerate(arrays)}
        named |= {"reg": self._reg, "noise": self.noise}
        named |= {"bias_variances": self.bias_variances, "bias_moments": self._bias_moments}
        return named | ({"core": self.form.core} if isinstance(self.form, Tucker) else {})

    def step(self, iteration: int) -> float:
        """Return the loss: the squared error and its penalty, or else the squared error to be expected."""
        problem = self._problem
        if not self._is_learnt:
            self._reg[:] = max(
                problem.options.reg or 0.0, _FIRST_REG * problem.deviation * _REG_DECAY ** (iteration - 1)
            )
        if isinstance(self.form, Tucker) and iteration > 1:
            self._solve_core(self.form.core)
        error = [self._solve(mode) for mode in problem.modes][-1]
        if not self._is_learnt:
            biases = self._reg.item() * self._bias_moments[:, 0].sum() * problem.total
            if problem.options.bias_reg:
                own = sum(float(np.sum(engine.bias(m) ** 2.0)) for m, engine in enumerate(self.rows.engines))
                biases += problem.options.bias_reg * sum(problem.group.allgather(own))
            return error + 2 * self._reg.item() * problem.total * self._product() + biases
        excess = np.vdot(self.form.metric(0, self._seconds), self._seconds(0))
        excess += self._bias_moments[:, 1].sum() - np.vdot(
            self.form.metric(0, self.moments.__getitem__), self.moments[0]
        )
        expected = max(error, 0) + problem.total * max(float(excess), 0)
        least = max(_LEAST_NOISE, 16 * np.finfo(problem.dtype).eps)
        self.noise[:] = np.clip(expected / problem.total, least, _FIRST_NOISE * _NOISE_GROWTH ** min(iteration, 99))
        return expected

    def _seconds(self, mode: int) -> np.ndarray:
        return self.moments[mode] + self.doubts[mode]

    def _product(self) -> float:
        core = np.sum(self.form.core**2) if isinstance(self.form, Tucker) else 1.0
        return math.sqrt(math.prod(map(self._compute_square_size, self._problem.modes)) * core / self._size)

    def _compute_square_size(self, mode: int) -> float:
        """Return the mean ‖row‖² over the entries, in which a context's variance counts CONTEXT_STIFFNESS times."""
        square = float(np.trace(self.moments[mode]))
        if mode < FIRST_CONTEXT:
            return square
        return square + (CONTEXT_STIFFNESS - 1) * max(square - float(self._means[mode] @ self._means[mode]), 0.0)

    def compute_centre_ridge(self, mode: int) -> float:
        """Return the ridge that pulls a row to its mode's mean row, for each unit of its entries' weight."""
        is_pulled = mode >= FIRST_CONTEXT and not self._is_learnt
        return (CONTEXT_STIFFNESS - 1) * float(self.per_entry(mode)[0, 0]) if is_pulled else 0.0

    def measure_mean(self, mode: int) -> None:
        """With --reg, renew a context's mean row."""
        if mode >= FIRST_CONTEXT and not self._is_learnt:
            problem = self._problem
            shares = problem.counts[mode] / problem.total
            self._means[mode][:] = problem.group.allreduce(shares @ self.rows.engines[mode].rows(mode))

    def per_entry(self, mode: int) -> np.ndarray:
        """Return the (width, width) penalty on a row for each unit of its entries' weight."""
        if self._is_learnt:
            return self.form.metric(mode, self._seconds) - self.form.metric(mode, self.moments.__getitem__)
        share = max(self._product(), _TINY) / max(self._compute_square_size(mode), _TINY)
        return self._reg.item() * share * np.eye(self.rows.widths[mode])

    def bias_ridges(self, mode: int) -> tuple[float, float]:
        """Return the ridge on a bias, and what each unit of its entries' weight adds to it."""
        if self._is_learnt:
            return self.noise.item() / self.bias_variances[mode], 0.0
        return self._problem.options.bias_reg or 0.0, self._reg.item()

    def _solve(self, mode: int) -> float:
        problem, engine, width = self._problem, self.rows.engines[mode], self.rows.widths[mode]
        counts, per_entry, (fixed, each) = problem.counts[mode], self.per_entry(mode), self.bias_ridges(mode)
        if not self._is_learnt:
            ridge = self.compute_centre_ridge(mode)
            linear = (
                np.outer(counts * ridge, np.r_[self._means[mode], 0][: width + problem.has_biases]) if ridge else None
            )
            prior = Prior(counts * (per_entry[0, 0] + ridge), bias_ridge=fixed + each * counts, linear=linear)
            error = self.rows.solve(mode, self.form, np.zeros(width), np.eye(width), prior)
            self._measure(mode)
            return error
        # In this basis the prior is white and the penalty diagonal, so the engine's diagonal terms are exact.
        root, centre = np.linalg.cholesky(self.covariances[mode]), self.centres[mode]
        sizes, turn = np.linalg.eigh(root.T @ per_entry @ root)
        basis, n = root @ turn, width + problem.has_biases
        pull = np.r_[-basis.T @ per_entry @ centre, 0][:n]
        columns = self.noise + np.outer(counts, sizes.clip(0))
        prior = Prior(1.0, columns, fixed, linear=np.outer(counts, pull) if pull.any() else None)
        variances = np.zeros((len(counts), n), problem.dtype)
        error = self.rows.solve(mode, self.form, centre, basis, prior, variances=variances)
        engine.rows(mode)[:] = engine.rows(mode) @ basis.T + centre
        self._measure(mode)
        self._learn(mode, basis, variances * self.noise)
        return error

    def _measure(self, mode: int) -> None:
        """Publish a mode's rows, and renew their moments."""
        problem, engine = self._problem, self.rows.engines[mode]
        engine.publish(mode)
        rows, shares = engine.rows(mode), problem.counts[mode] / problem.total
        self.moments[mode][:] = problem.group.allreduce((rows.T * shares) @ rows)
        self.measure_mean(mode)
        if problem.has_biases:
            self._bias_moments[mode, 0] = sum(problem.group.allgather(float(shares @ engine.bias(mode) ** 2)))

    def _learn(self, mode: int, basis: np.ndarray, variances: np.ndarray) -> None:
        problem, engine, width = self._problem, self.rows.engines[mode], len(basis)
        is_seen, n_seen = problem.counts[mode] > 0, np.count_nonzero(problem.global_counts[mode])
        shares = np.stack((problem.counts[mode] / problem.total, is_seen / n_seen))
        by_entry, by_row = problem.group.allreduce(shares @ variances)
        self.doubts[mode][:] = (basis * by_entry[:width]) @ basis.T
        if mode >= FIRST_CONTEXT:
            self.centres[mode][:] = problem.group.allreduce(shares[1] @ engine.rows(mode))
        rows = engine.rows(mode) - self.centres[mode]
        spread = problem.group.allreduce((rows.T * shares[1]) @ rows) + (basis * by_row[:width]) @ basis.T
        # A few rows cannot settle a whole covariance matrix, so it leans towards a round one.
        lean = width / (width + n_seen)
        self.covariances[mode][:] = (1 - lean) * spread + (lean * np.trace(spread) / width + _TINY) * np.eye(width)
        if problem.has_biases:
            squares = sum(problem.group.allgather(float(shares[1] @ engine.bias(mode) ** 2)))
            self.bias_variances[mode], self._bias_moments[mode, 1] = squares + by_row[width] + _TINY, by_entry[width]

    def _solve_core(self, core: np.ndarray) -> None:
        """Take steps of conjugate gradient, preconditioned as if the entries were spread evenly."""
        total, seconds = self._problem.total, list(map(self._seconds, self._problem.modes))
        ridge = 0.0 if self._is_learnt else self._reg.item() * total * self._product() / max(np.sum(core**2), _TINY)

        def penalty(cells: np.ndarray) -> np.ndarray:
            if not self._is_learnt:
                return ridge * cells
            # The core's own prior gives its predictions the variance of the values.
            doubtful = (total + self.noise * core.size) * times_matrices(cells, seconds)
            return doubtful - total * times_matrices(cells, self.moments)

        roots = [inverse_root(second, self._problem.dtype.name) for second in seconds]
        scales = total + ridge * math.prod(np.ix_(*(np.sum(root**2, axis=0) for root in roots)))
        residual = -self.rows.core_gradient(core, with_values=True) - penalty(core)
        direction, last = np.zeros(core.shape), 1.0
        for _ in range(_CORE_STEPS):
            descent = times_matrices(times_matrices(residual, [root.T for root in roots]) / scales, roots)
            size = np.vdot(descent, residual)
            direction = descent + size / last * direction
            image = self.rows.core_gradient(direction, with_values=False) + penalty(direction)
            if not min(size, curvature := np.vdot(direction, image)) > _TINY:
                return
            core += size / curvature * direction
            residual, last = residual - size / curvature * image, size
