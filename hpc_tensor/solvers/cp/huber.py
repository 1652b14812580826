"""Robust CP: the data as low rank plus sparse. Huber, Ann. Math. Statist. 35(1), 1964; Candès et al., JACM 2011.

Huber's loss, e² up to δ and 2δ|e| − δ² past it, is the least of (e − s)² + 2δ|s| over a sparse part s. So each
update takes the best s out of the stored entries and solves least squares. Absent cells keep their squared loss.
The default δ follows the errors down and never goes up, so the loss never rises.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hpc_tensor.io.atomic import check_output
from hpc_tensor.kernels.cpu.reweighted import modelled_copies
from hpc_tensor.models.cp import CP
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.schema.ids import Ids
from hpc_tensor.solvers.base import Score, State
from hpc_tensor.solvers.cp.constrained import Constrained
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.tensor import SparseTensor

# δ is this times the mean error, each cut off at δ: for Gaussian noise, two standard deviations.
_REACH = 2.56
_OUTLYING = 2.0  # times δ
_CUT = 3.0  # times the first δ
_WIDEST = 1e30  # δ in the factors' units, which no error reaches
_NEGLIGIBLE = 3e-4  # of the cut
_START_ROUNDS, _CUT_SWEEPS, _RENEWALS = 8, 12, 3


class Huber(Constrained):
    def __init__(self, tensor: SparseTensor, options: CPOptions, runtime: Runtime) -> None:
        with runtime.group.together():
            if options.outliers is not None and runtime.group.process == 0:
                from hpc_tensor.io.table_writer import table_format

                table_format(Path(options.outliers))
                check_output(Path(options.outliers), [Path(tensor.source)])
        super().__init__(tensor, options, runtime)
        factors, self._axes, self._readers = self.factors, tensor.schema.axes, tensor.schema.readers
        assert factors.block is not None
        self._copies = modelled_copies(factors.block, factors.placement.local_shape, factors.threads)
        self._n_nonzero = sum(factors.group.allgather(np.count_nonzero(factors.block.values)))
        factors.block = None

    def begin(self, seed: int, given: list[np.ndarray] | None) -> None:
        super().begin(seed, given)
        self._n_renewals = _RENEWALS * (given is None)
        self._delta = np.array([math.inf, 0.0])  # δ and its floor
        self._copies[0].evaluate(self.factors.stored, self.scales())
        for _ in range(_START_ROUNDS):
            self._tighten()
        self._cut, fixed = _CUT * self._delta[0], self.options.huber_delta
        self._delta[1] = self._delta[0] * np.finfo(self.factors.dtype).eps ** 0.3
        if fixed is not None:
            self._delta[:] = min(fixed / self.factors.unit, _WIDEST)

    def _warm_up(self) -> None:
        """Ignore the entries far from the model, since a spare component would settle on an outlier for good."""
        self._sweep(_CUT_SWEEPS)
        for turn in range(self._n_renewals):
            self.renew_weakest(turn)
            self._sweep(_CUT_SWEEPS)

    def _tighten(self) -> None:
        delta, floor = self._delta
        sums = self._copies[0].summed(lambda x, m: [np.minimum(np.abs(x - m), delta) @ (x != 0)])
        self._delta[0] = np.clip(_REACH * self.factors.group.allreduce(sums)[0] / self._n_nonzero, floor, delta)

    def products(self, mode: int) -> np.ndarray:
        out = self.spare(mode)
        reach, cap = (self._cut, 0.0) if self._is_free else (self._delta[0], self._delta[0])
        self._copies[mode].clipped(self.factors.stored, self.scales(), reach, cap, out)
        self.factors.modes[mode].reduce(out)
        return out

    def score(self, inner: float) -> Score:
        factors, copy = self.factors, self._copies[0]
        copy.evaluate(factors.stored, self.scales())
        self._tighten()

        def terms(values: np.ndarray, models: np.ndarray) -> tuple[float, ...]:
            errors = np.abs(values - models)
            clipped = np.minimum(errors, self._delta[0])
            return clipped @ (2 * errors - clipped), models @ models, values @ models

        stored, covered, inner = factors.group.allreduce(copy.summed(terms)).tolist()
        absent = max(factors.weights @ factors.cosines.prod(axis=0) @ factors.weights - covered, 0.0)
        score = super().score(inner)
        self.cost = float(stored + absent + self.penalty())
        return replace(score, loss=self.cost * factors.unit * factors.unit)

    def level(self, score: Score) -> float:
        return math.log(max(self.cost, np.finfo(float).tiny))

    def state(self) -> State:
        state = super().state()
        return State(state.rows, state.shared | {"delta": self._delta})

    def restore(self, state: State) -> None:
        super().restore(state)
        self._delta[:] = state.shared["delta"]

    def _outlying(self) -> float:
        """With no noise δ heads for zero, and the fit's own small errors would be listed."""
        return max(_OUTLYING * self._delta[0], _NEGLIGIBLE * self._cut * (self.options.huber_delta is None))

    def summary(self) -> dict[str, Any]:
        factors, reach = self.factors, self._outlying()
        self._copies[0].evaluate(factors.stored, self.scales())
        count = factors.group.allreduce(self._copies[0].summed(lambda x, m: [np.sum(np.abs(x - m) > reach)]))
        return super().summary() | {"huber_delta": float(self._delta[0] * factors.unit), "outliers": int(count[0])}

    def model(self, everywhere: bool) -> CP:
        if self.options.outliers is not None:
            self._write_outliers(Path(self.options.outliers))
        del self._copies
        return super().model(everywhere)

    def _write_outliers(self, path: Path) -> None:
        """List the entries far from the model, the furthest first."""
        factors, group = self.factors, self.factors.group
        self._copies[0].evaluate(factors.stored, self.scales())
        found = self._copies[0].beyond(self._outlying())
        cells = [rows.index[column].astype(np.int64) for rows, column in zip(factors.modes, found.columns, strict=True)]
        numbers = [array.astype(np.float64) * factors.unit for array in (found.values, found.extras["model"])]
        to_first = [len(found)] + [0] * (group.n_procs - 1)
        *cells, values, models = (group.alltoall(array, to_first) for array in (*cells, *numbers))
        with group.together():
            if group.process == 0:
                from hpc_tensor.io.table_writer import table_writer

                order = np.lexsort((*cells[::-1], -np.abs(values - models)))
                table: dict[str, Any] = {
                    axis.name: Ids.of(axis, index[order]) for axis, index in zip(self._axes, cells, strict=True)
                }
                for name, column in {"value": values, "fitted": models, "residual": values - models}.items():
                    table[name + "_" * (name in table)] = column[order]
                with table_writer(path, readers=self._readers) as write:
                    write(table)
