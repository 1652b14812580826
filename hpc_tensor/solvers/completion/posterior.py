"""Priors and variances for the components of a chain's mean, which are not those that the chain drew.

A model needs them to solve a new user's row, and for the standard deviation of a prediction.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.solvers.completion.penalties import Ridges
from hpc_tensor.solvers.completion.rows import Rows
from hpc_tensor.solvers.completion.variational import ridge_per_entry

_PRIOR_STEPS = 30


class Posterior(NamedTuple):
    """What a model keeps of a chain, in the problem's units."""

    rows: Rows
    ridges: Ridges
    variances: list[np.ndarray]  # (n_owned, n) each, on the host
    unknown_variances: np.ndarray  # (n_modes, n)


def estimate_posterior(
    rows: Rows,
    centres: np.ndarray,
    noise: float,
    bias_priors: tuple[np.ndarray, np.ndarray],
    calibrate: Callable[[Rows, list[np.ndarray]], float],
) -> Posterior:
    """Return the posterior whose means are `rows`, after putting the rows without entries at `centres`. Collective.

    `bias_priors` are the chain's own (n_modes, n − rank) precisions, and its ties as shares of them. `calibrate` gives
    the factor by which to scale the variances of the owned rows.
    """
    problem, biases = rows.problem, slice(rows.rank, None)
    squares, scatters, ties = np.zeros((3, *centres.shape))
    for mode in problem.modes:
        if mode not in problem.chains:
            rows.put(mode, centres[mode], problem.counts[mode] == 0)
        squares[mode], scatters[mode] = _sum_squares(rows, mode, centres[mode])
        if mode in problem.chains:
            ties[mode] = scatters[mode] / (on_host(rows.roughness(mode)) + 1e-6 * scatters[mode] + 1e-300)
    squares /= problem.total
    # The precision that one entry adds to each unknown.
    information = np.array([np.delete(squares, mode, axis=0).prod(axis=0) for mode in problem.modes]) / noise
    priors = np.array(list(map(_estimate_prior_variances, scatters, information, problem.global_counts)))
    information[:, biases], priors[:, biases], ties[:, biases] = 1 / noise, 1 / bias_priors[0], bias_priors[1]
    precisions = (1 + 2 * ties) / priors
    variances = [1 / (np.outer(problem.counts[mode], information[mode]) + precisions[mode]) for mode in problem.modes]
    scale = calibrate(rows, variances)
    for own in variances:
        own *= scale
    mean_variances = problem.group.allreduce(np.array(list(map(np.matmul, problem.counts, variances)))) / problem.total
    ridges = Ridges(centres, noise / priors, ridge_per_entry(squares, mean_variances, rows.rank), ties * noise / priors)
    return Posterior(rows, ridges, variances, scale * priors / np.sqrt(1 + 4 * ties))


def _sum_squares(rows: Rows, mode: int, centre: np.ndarray) -> np.ndarray:
    """Return (2, n): each unknown's squares summed over the entries, and about `centre` summed over the rows."""
    counts, on_device = rows.counts(mode), rows.backend.array(centre)

    def sum_block(part: slice) -> np.ndarray:
        own = rows.get(mode, part).astype(np.float64)
        return np.stack([counts[part] @ own**2, ((own - on_device) ** 2).sum(axis=0)])

    return on_host(rows.summed(mode, sum_block))


def _estimate_prior_variances(scatter: np.ndarray, information: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the prior variances under which rows with `counts` entries have posterior means of this `scatter`.

    With prior variance p, a row whose entries add the precision s has a mean of expected square p · s p / (1 + s p).
    """
    log_counts, row_counts = np.unique(np.round(np.log2(counts[counts > 0]), 1), return_counts=True)
    precisions, scatter = np.outer(2**log_counts, information), scatter + 1e-30
    priors = scatter / row_counts.sum()
    for _ in range(_PRIOR_STEPS):
        gains = row_counts @ (precisions * priors / (1 + precisions * priors))
        priors = np.sqrt(priors * scatter / np.maximum(gains, 1e-6))
    return priors
