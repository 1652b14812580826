"""Bayesian CP by Gibbs sampling (Salakhutdinov and Mnih, ICML 2008; Xiong et al., SDM 2010).

The chain starts from the variational fit. It keeps no samples, only a `ChainMean`, whose size does not depend on the
length of the run. Sample t has weight t, which forgets the start without knowing when the run will end.
"""

from collections.abc import Callable

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.kernels.cpu.random import fill_normal, stream
from hpc_tensor.models.ratings import prediction_variances, predictions
from hpc_tensor.parallel.row_engine import Prior
from hpc_tensor.solvers.base import State
from hpc_tensor.solvers.completion.als import ALS
from hpc_tensor.solvers.completion.chain_mean import ChainMean
from hpc_tensor.solvers.completion.posterior import Posterior, estimate_posterior
from hpc_tensor.solvers.completion.problem import FIRST_CONTEXT, Problem
from hpc_tensor.solvers.completion.rows import Penalty, Rows
from hpc_tensor.solvers.completion.variational import Learnt

WARM_UP = 20  # variational sweeps before the first sample
_WARM_UP_WEIGHT = 50.0  # of their result in the means, so that a few samples do not replace it with their noise
# A draw has this correlation with the last one (Adler, Physical Review D 23, 1981), so their errors mostly cancel.
_CORRELATION = -0.7
# Rows with one or two entries can imitate noise. A chain that lets them fits those entries exactly, and then
# hardly moves. So the noise's prior is cut off at this share of the variational estimate.
_LEAST_NOISE = 0.6
_N_PROBES = 1024
_PROBE_INTERVAL = 3  # samples


class Gibbs(ALS):
    learnt: Learnt

    def __init__(self, problem: Problem, rank: int) -> None:
        super().__init__(problem, rank)
        self.mean, self._total_weight = ChainMean(Rows(problem, rank)), _WARM_UP_WEIGHT
        # The chain's own values, and their running means, by window for the factors' centres. The variational ones
        # stay, as weak priors for them.
        self._drawn, self._averages = (
            {name: np.zeros_like(getattr(self.learnt, name)) for name in ("noise", "centres", "precisions")}
            for _ in range(2)
        )
        # Random cells, busy rows the likelier, at which the running mean and variance of the prediction are kept.
        generator = np.random.default_rng(stream(problem.options.seed, "probes"))
        self._probes = []
        for counts, owned in zip(problem.global_counts, problem.placement.owned, strict=True):
            positions = np.full(len(counts), -1)
            positions[owned] = np.arange(len(owned))
            positions = positions[generator.choice(len(counts), _N_PROBES, p=counts / counts.sum())]
            owned_probes = np.flatnonzero(positions >= 0)
            self._probes.append(
                (self.rows.backend.array(owned_probes), self.rows.backend.array(positions[owned_probes]))
            )
        self._probed = self.rows.backend.zeros((2, _N_PROBES))
        self._used_row_counts = [
            len(counts) if mode in problem.chains else np.count_nonzero(counts)
            for mode, counts in enumerate(problem.global_counts)
        ]

    @property
    def noise(self) -> float:
        return self._averages["noise"].item()

    def step(self, iteration: int) -> float:
        if iteration <= WARM_UP:
            loss = super().step(iteration)
            for mode in self.problem.modes:
                self.mean.window.put(mode, self.rows.get(mode))
            means = self._at_probes(self.rows.get, self.rows.rank)
            variances = self._at_probes(lambda mode, own: self.learnt.posterior_variances(mode)[own], self.rows.rank)
            self._probed[0], self._probed[1] = predictions(means), prediction_variances(means, variances)
            for name, drawn in self._drawn.items():
                drawn[:] = self._averages[name][:] = getattr(self.learnt, name)
            return loss
        problem, sample = self.problem, iteration - WARM_UP
        self.resume_after(iteration)
        share = sample / self._total_weight
        generator = np.random.default_rng(stream(problem.options.seed, "priors", iteration))
        for mode in problem.modes:
            # The means of the warm-up are no sample, and mirroring them would only slow the chain's spread.
            self._draw_rows(mode, iteration, _CORRELATION if sample > 3 else 0.0)
            self._draw_prior(mode, generator)
        shares = self.mean.add_sample(self.rows, sample, self._total_weight)
        if sample % _PROBE_INTERVAL == 0:
            predicted = predictions(self._at_probes(self.rows.get, self.rows.rank))
            _blend(self._probed[0], self._probed[1], predicted, _PROBE_INTERVAL * share)
        error = max(self.rows.squared_error(), 0.0)
        noise = (error + self.learnt.noise) / generator.chisquare(problem.total + 1)
        self._drawn["noise"][:] = np.maximum(noise, _LEAST_NOISE * self.learnt.noise)
        for name, drawn in self._drawn.items():
            self._averages[name] += (shares if name == "centres" else share) * (drawn - self._averages[name])
        self.mean.close_window_if_full(self._averages["centres"], self._total_weight)
        return error / problem.total

    def resume_after(self, iteration: int) -> None:
        sample_count = max(0, iteration - WARM_UP)
        self._total_weight = _WARM_UP_WEIGHT + sample_count * (sample_count + 1) / 2

    def predict_probes(self) -> np.ndarray:
        """Return what the chain's mean adds to the mean rating at this process's held-out entries."""
        return self.mean.predict(self._total_weight)

    def _tie_ratios(self) -> np.ndarray:
        return self.learnt.tie_precisions / self.learnt.precisions

    def _draw_rows(self, mode: int, iteration: int, correlation: float) -> None:
        problem, rows, noise = self.problem, self.rows, self._drawn["noise"]
        ridge, before = noise * self._drawn["precisions"][mode], rows.get(mode)
        normals = np.empty_like(before)
        key = stream(problem.options.seed, "rows", iteration, mode)
        fill_normal(normals, rows.n, problem.placement.owned[mode], key, problem.threads)
        normals *= np.sqrt(noise * (1 + correlation) / (1 - correlation))
        prior = Prior(1.0, ridge[: rows.rank], ridge[-1], linear=ridge * self._drawn["centres"][mode])
        rows.update(mode, Penalty(prior, ridge * self._tie_ratios()[mode]), normals)
        rows.stretch(mode, before, 1 - correlation)

    def _draw_prior(self, mode: int, generator: np.random.Generator) -> None:
        rows, centre, precision = self.rows, self._drawn["centres"][mode], self._drawn["precisions"][mode]
        used = np.sign(rows.counts(mode) + (mode in self.problem.chains))

        def measure(part: slice) -> np.ndarray:
            moved = rows.get(mode, part) - centre
            return np.stack([used[part] @ moved, used[part] @ (moved * moved)])

        (shift, distance), size = rows.summed(mode, measure), self._used_row_counts[mode]
        normals, chi_squares = map(
            rows.backend.array, (generator.normal(size=rows.n), generator.chisquare(size + 3, rows.n))
        )
        # The centre's prior is one more row, at the variational centre. Without it a lone row's would drift off.
        anchor = self.learnt.centres[mode] - centre
        move = (shift + anchor + normals * np.sqrt((size + 1) / precision)) / (size + 1)
        if mode >= FIRST_CONTEXT:
            move[: rows.rank] = 0  # this centre fixes the scale, and a drifting scale would blur the means
        scatter = np.maximum(distance - 2 * move * shift + size * move**2, 0) + (anchor - move) ** 2
        scatter += self._tie_ratios()[mode] * rows.roughness(mode) + 2 / self.learnt.precisions[mode]
        centre += move
        precision[:] = chi_squares / scatter

    def _at_probes(self, owned: Callable[[int, np.ndarray], np.ndarray], rank: int) -> np.ndarray:
        """Return (n_modes, n_probes, rank + 1) rows, given a way to get a mode's owned ones by position."""
        rows = self.rows.backend.zeros((len(self._probes), _N_PROBES, rank + 1))
        for mode, (owned_probes, positions) in enumerate(self._probes):
            rows[mode, owned_probes, : rank + self.problem.has_biases] = owned(mode, positions)
        return self.problem.group.allreduce(rows)

    def build_posterior(self) -> Posterior:
        rows, centres = self.mean.build_rows(self._averages["centres"], self._total_weight)
        precisions, ties = (
            on_host(own)[:, self.rows.rank :] for own in (self._averages["precisions"], self._tie_ratios())
        )
        return estimate_posterior(rows, centres, self.noise, (precisions, ties), self._calibrate_variances)

    def _calibrate_variances(self, rows: Rows, variances: list[np.ndarray]) -> float:
        """Return the factor by which independent rows give the variance of the chain's predictions at the probes."""
        means = on_host(self._at_probes(rows.get, rows.rank))
        probed = on_host(
            self._at_probes(lambda mode, own: rows.backend.array(variances[mode][on_host(own)]), rows.rank)
        )
        scale, seen = 1.0, on_host(self._probed)[1].sum()
        for _ in range(20):  # the variance of a prediction is a polynomial in the scale, of degree n_modes
            scale *= (seen / max(prediction_variances(means, scale * probed).sum(), 1e-300)) ** (1 / len(means))
        return scale

    def state(self) -> State:
        state, mean = super().state(), self.mean.state()
        shared = {f"drawn_{name}": array for name, array in self._drawn.items()}
        shared |= {f"average_{name}": array for name, array in self._averages.items()}
        shared |= state.shared | mean.shared | {"probed": self._probed}
        return State(state.rows | mean.rows, shared, unused=("variances", "best_"))


def _blend(means: np.ndarray, variances: np.ndarray, sample: np.ndarray, share: float) -> None:
    """Give a sample its `share` of running means and variances, in place."""
    moved = sample - means
    means += share * moved
    variances += share * moved * moved
    variances *= 1 - share
