"""Penalties learnt from the data, by variational Bayes (Lim and Teh, KDD Cup 2007; Kim and Choi, AISTATS 2014).

Each unknown of each mode has a Gaussian prior, and each of its values a Gaussian posterior whose mean is the row.
Solving for the means is ALS-WR with a ridge in two parts: noise variance over prior variance, and the variance
of z summed over the row's entries, which grows with their count. Prior and noise variances maximise the bound on
the evidence as the sweeps go, so there is no validation set and no second fit.
"""

import math

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.models.events import ITEM, USER
from hpc_tensor.parallel.row_engine import Prior, RowEngine
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.completion.penalties import Ridges
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT
from hpc_tensor.solvers.completion.rows import Penalty, Rows
from hpc_tensor.solvers.completion.starts import start_prior

# The bound undervalues weak components, and left alone would prune some that predict. So a component's prior
# variance stays above half of what the entries could just detect, or above this share of the noise if that is less.
_MOST_FLOOR = 0.02
_LIVE = 0.01  # a component whose mean has less than this share of its variance is on its way out of the model
_STIFFEST = 100.0  # a prior this much more precise than the data has switched its column off


class Learnt:
    """Arrays by mode and unknown are (n_modes, n). All are on the backend's device, so a sweep never waits."""

    def __init__(self, rows: Rows) -> None:
        self.rows, problem, backend = rows, rows.problem, rows.backend
        self.noise = backend.array([0.5 * problem.deviation * problem.deviation])
        centres, variances = start_prior(problem, rows.rank)
        self.centres, self.precisions = backend.array(centres), backend.array(1 / variances)
        self.tie_precisions = self.precisions * backend.array([[mode in problem.chains] for mode in problem.modes])
        # Means over the entries of a row's square, and of its variance.
        self.squares, self.variances = backend.zeros((2, *variances.shape))
        # E[x²] and then E[x]² for every row. Their products over modes differ by the variance of z.
        self._moments = RowEngine(problem.placement, 2 * rows.rank)
        self._sums = np.empty((0, 0))
        self._doubts, self._divergences = backend.zeros((2, *variances.shape))
        self.live = backend.array(np.ones(rows.rank))
        sizes = [np.count_nonzero(problem.global_counts[mode]) for mode in (USER, ITEM)]
        self._floor = min(_MOST_FLOOR, 0.5 * math.sqrt(math.prod(sizes)) / problem.total)

    def begin(self, wider: "Learnt | None" = None, columns: np.ndarray | None = None) -> None:
        """Take the rows as certain, or else take over these unknowns from a fit of higher rank."""
        rank = self.rows.rank
        if wider is not None and columns is not None:
            self.noise[:] = wider.noise
            for name in ("centres", "precisions", "tie_precisions", "squares", "variances"):
                getattr(self, name)[:] = getattr(wider, name)[:, columns]
        for mode in self.rows.problem.modes:
            moments = self._moments.rows(mode)
            np.square(self.rows.rows(mode), out=moments[:, rank:])
            moments[:, :rank] = moments[:, rank:] if wider is None else wider._moments.rows(mode)[:, columns[:rank]]  # type: ignore[index]
        self.restored()

    def of(self, mode: int) -> Penalty:
        rank, ridge = self.rows.rank, self.noise * self.precisions[mode]
        self._sums = sums = self._moments.sums(mode)
        columns = np.empty((len(sums), rank), sums.dtype, like=sums)

        def fill(part: slice) -> None:
            np.maximum(sums[part, :rank] - sums[part, rank:], 0, out=columns[part])
            columns[part] += ridge[:rank]

        self.rows.in_blocks(mode, fill)
        prior = Prior(1.0, columns, ridge[-1], linear=ridge * self.centres[mode])
        return Penalty(prior, self.noise * self.tie_precisions[mode])

    def departures(
        self, mode: int, part: slice, used: np.ndarray, moved: np.ndarray, variance: np.ndarray, logs: np.ndarray
    ) -> np.ndarray:
        """Sum, over some owned rows that have `moved` from the centre, what their prior is learnt from.

        The sums are of each row's weight, its move, the move's square, its variance and its log precision.
        """
        weights = np.broadcast_to(used.sum(), moved.shape[1])
        return np.stack([weights, used @ moved, used @ (moved * moved), used @ variance, used @ logs])

    def loosen(self, mode: int, part: slice, diagonal: np.ndarray) -> None:
        """Correct the posterior precisions of some owned rows, if their priors are not the mode's."""

    def learn(self, mode: int, term: float | None = None) -> None:
        rows, rank, noise = self.rows, self.rows.rank, self.noise
        counts, moments, is_chain = rows.counts(mode), self._moments.rows(mode), mode in rows.problem.chains
        centre, precision, tie = self.centres[mode], self.precisions[mode], self.tie_precisions[mode]

        def measure(part: slice) -> np.ndarray:
            x, count = rows.get(mode, part).astype(np.float64, copy=False), counts[part]
            used, curvature = np.sign(count + is_chain), np.empty_like(x)
            curvature[:, :rank], curvature[:, rank:] = self._sums[part, :rank], count[:, None]
            diagonal = curvature / noise + precision
            self.loosen(mode, part, diagonal)
            variance, log_diagonal = _chain_terms(diagonal, tie) if is_chain else (1 / diagonal, np.log(diagonal))
            square = x * x
            moments[part, :rank], moments[part, rank:] = (square + variance)[:, :rank], square[:, :rank]
            doubt = np.zeros_like(centre)
            doubt[:rank] = np.einsum("ir,ir->r", curvature[:, :rank] - self._sums[part, rank:], square[:, :rank])
            sums = self.departures(mode, part, used, x - centre, variance, log_diagonal)
            told = np.einsum("ir,ir->r", curvature, variance) / noise
            return np.stack([np.broadcast_to(used.sum(), rows.n), *sums, told, doubt, count @ square, count @ variance])

        size, weight, shift, distance, variance, log_diagonal, told, doubt = (sums := rows.summed(mode, measure))[:-2]
        self._moments.publish(mode)
        self._sums = np.empty((0, 0))
        self.squares[mode], self.variances[mode] = sums[-2:] / rows.problem.total
        roughness, log_prior = rows.roughness(mode), _chain_terms(precision, tie)[1]
        self._doubts[mode] = np.maximum(doubt, 0) + noise * told
        self._divergences[mode] = precision * distance + tie * roughness + log_diagonal - size * log_prior - told

        shift /= weight
        scatter = np.maximum(distance - weight * shift**2, 0)
        # Factors keep their centres, unless there are no biases to hold a user's or an item's level.
        free = rows.backend.array(np.arange(rows.n) >= rank if rows.n > rank else [mode < FIRST_CONTEXT])
        centre += free * shift
        if mode < FIRST_CONTEXT and not is_chain:
            precision[:] = size / (np.where(free, scatter, distance) + variance)
        else:
            # MacKay's rule switches off a useless context in a few sweeps, where the rule above takes hundreds.
            # Ridge and tie are each sized as if alone: sharing the freedom out lets smooth factors overfit.
            freedom, most = np.maximum(told, 1e-9), self._most_precision(mode, size)
            precision[:] = freedom / np.maximum(scatter, freedom / most)
            tie[:] = is_chain * freedom / np.maximum(roughness, freedom / most)
        if mode < FIRST_CONTEXT:
            contexts = np.prod(self.centres[FIRST_CONTEXT:] ** 2 + self.prior_variances()[FIRST_CONTEXT:], axis=0)
            most = np.sqrt(contexts[:rank].clip(1, 1e4) / (self._floor * noise))  # unbounded, the scales could run away
            np.minimum(precision[:rank], most, out=precision[:rank])

    def _most_precision(self, mode: int, size: np.ndarray) -> np.ndarray:
        moments = self.squares + self.variances
        moments[mode] = 1
        others = moments.prod(axis=0)
        others[self.rows.rank :] = 1
        return _STIFFEST * np.maximum(others * self.rows.problem.total / (size * self.noise), 1)

    def loss(self, error: float) -> float:
        """Return the noise variance that, with no parameters to pay for, would give the same bound."""
        problem, rank = self.rows.problem, self.rows.rank
        doubts = self._doubts[-1] / problem.total
        doubts[rank:] = self.variances[:, rank:].sum(axis=0)
        # A dead component is no part of the model, so the doubt about it is not noise.
        energy = np.prod(self.squares[:, :rank], axis=0)
        self.live[:] = energy / np.maximum(energy, _LIVE * doubts[:rank] + 1e-300)
        error = max(error / problem.total, 100 * np.finfo(problem.dtype).eps * problem.deviation * problem.deviation)
        self.noise[:] = error + self.live @ doubts[:rank] + doubts[rank:].sum()
        return (error + float(doubts.sum())) * math.exp(min(float(self._divergences.sum()) / problem.total, 50))

    def prior_variances(self) -> np.ndarray:
        return _chain_terms(self.precisions, self.tie_precisions)[0]

    def posterior_variances(self, mode: int) -> np.ndarray:
        """Return the (n_owned, n) variances that the last sweep left."""
        moments, rank = self._moments.rows(mode), self.rows.rank
        diagonal = self.rows.counts(mode)[:, None] / self.noise + self.precisions[mode, rank:]
        biases = _chain_terms(diagonal, self.tie_precisions[mode, rank:])[0]
        return np.concatenate((moments[:, :rank] - moments[:, rank:], biases), axis=1)

    def ridges(self) -> Ridges:
        per_entry = ridge_per_entry(on_host(self.squares), on_host(self.variances), self.rows.rank)
        ridge, ties = on_host(self.noise * self.precisions), on_host(self.noise * self.tie_precisions)
        return Ridges(on_host(self.centres), ridge, per_entry, ties)

    def state(self) -> State:
        problem = self.rows.problem
        rows = {f"moments{mode}": problem.owned_rows(mode, self._moments.rows(mode)) for mode in problem.modes}
        names = "noise", "centres", "precisions", "tie_precisions", "squares", "variances", "live"
        return State(rows, {name: getattr(self, name) for name in names})

    def restored(self) -> None:
        for mode in self.rows.problem.modes:
            self._moments.publish(mode)


def ridge_per_entry(squares: np.ndarray, variances: np.ndarray, rank: int) -> np.ndarray:
    """Return the variance of z at a typical entry, for each mode."""
    ridge = np.zeros(squares.shape)
    for mode in range(len(squares)):
        moment, square = (np.delete(array, mode, axis=0).prod(axis=0) for array in (squares + variances, squares))
        ridge[mode, :rank] = (moment - square)[:rank]
    return ridge


def _chain_terms(diagonal: np.ndarray, tie: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a row's variance and its share of the log-determinant, deep inside an even chain of precisions."""
    root = np.sqrt(diagonal * (diagonal + 4 * tie))
    return 1 / root, np.log((diagonal + root) / 2 + tie)
