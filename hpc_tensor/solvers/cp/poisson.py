"""CP for counts, by Poisson likelihood: CP-APR. Chi and Kolda, SIAM J. Matrix Anal. Appl. 33(4), 2012.

The loss is the generalised Kullback-Leibler divergence Σ x log(x / m) − x + m over all cells. It differs from
minus the log-likelihood by a constant, and is zero for a perfect model.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.cpu.coordinates import FLOOR
from hpc_tensor.kernels.cpu.reweighted import modelled_copies
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Score
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp.warm import WarmALS
from hpc_tensor.solvers.cp_factors import Factors
from hpc_tensor.solvers.numerics import reciprocal
from hpc_tensor.tensor import SparseTensor

_FEW_ENTRIES = 10**5  # for which CP-APR's usual ten passes a mode cost next to nothing
# An element near zero would take hundreds of updates to come back. If it is rising, it is lifted at once to a
# small share of its row's mean count.
_RISING, _REVIVED = 1.02, 0.02
_BLOCK_ROWS = 2**11


class Poisson(WarmALS):
    def __init__(self, tensor: SparseTensor, options: CPOptions, runtime: Runtime) -> None:
        factors = Factors(tensor, options, runtime, keep_block=True, planned=False)
        super().__init__(factors, options, np.ones(len(tensor.shape), bool))
        assert factors.block is not None
        if (lowest := min(factors.group.allgather(float(factors.block.values.min(initial=0))))) < 0:
            raise InputError(
                f"{tensor.source}: has the value {lowest * factors.unit:g}, and --loss poisson is for counts, which "
                "are never negative. Check the value column, or choose another --loss."
            )
        self._copies = modelled_copies(factors.block, factors.placement.local_shape, factors.threads)
        factors.block = None
        self._least = float(np.finfo(factors.dtype).tiny) ** 0.6  # of a model's value: a ratio cannot overflow
        self._passes = options.inner_iters or (10 if tensor.nnz <= _FEW_ENTRIES else 4)
        sums = self._copies[0].summed(lambda x, _: (x.sum(), x @ np.log(x + (x == 0))))
        self._total, self._entropy = factors.group.allreduce(sums).tolist()

    def begin(self, seed: int, given: list[np.ndarray] | None) -> None:
        super().begin(seed, given)
        self.factors.weights[:] = self.factors.norm  # any number will do, since an update sets the total

    def update(self, mode: int) -> float:
        factors, exchange, rank = self.factors, self.factors.modes[mode], self.factors.rank
        owned, ratios = self.owned(mode), self.spare(mode)
        sums, scales = np.prod([self.column_sums(n) for n in self.modes if n != mode], axis=0), self.scales()
        counts = sums * scales  # that an element of 1 stands for
        step, least = reciprocal(sums).astype(factors.dtype), _REVIVED / rank * reciprocal(counts)

        def multiply(first: int, may_revive: bool) -> None:
            part = slice(first, first + _BLOCK_ROWS), slice(rank)
            rows, factor = owned[part], ratios[exchange.owned][part] * step
            rows *= factor
            np.maximum(rows, FLOOR, out=rows)
            if may_revive:
                np.maximum(rows, np.outer(rows @ counts, least), out=rows, where=factor > _RISING)

        for done in range(self._passes):
            if done:
                exchange.spread(factors.stored[mode])
            self._copies[mode].ratios(factors.stored, scales, self._least, ratios)
            exchange.reduce(ratios)
            factors.threads.map(partial(multiply, may_revive=done == 0), range(0, len(owned), _BLOCK_ROWS))
        self.settle(mode, factors.weights * reciprocal(factors.lengths[mode]))
        return math.nan  # `score` makes a pass of its own

    def _sums(self) -> tuple[float, float]:
        """Return the divergence and ⟨X, M⟩."""
        factors, copy, scales = self.factors, self._copies[0], self.scales()
        copy.evaluate(factors.stored, scales)
        sums = copy.summed(lambda x, m: (x @ np.log(np.maximum(m, self._least)), x @ m))
        logs, inner = factors.group.allreduce(sums).tolist()
        mass = float(scales @ math.prod(map(self.column_sums, self.modes)))
        return max(self._entropy - logs - self._total + mass, 0.0), inner

    def score(self, inner: float) -> Score:
        divergence, inner = self._sums()
        score = super().score(inner)
        self.cost = divergence
        return replace(score, loss=divergence * self.factors.unit)

    def level(self, score: Score) -> float:
        """Multiplicative updates creep at the end, so a tenth of `tol` bounds the loss's relative change."""
        return 10 * math.log(self.cost + 1e-6 * self._total)

    def summary(self) -> dict[str, Any]:
        """The log-likelihood leaves out Σ log x!, as is usual."""
        unit = self.factors.unit
        perfect = self._entropy + self._total * (math.log(unit) - 1)
        return super().summary() | {"log_likelihood": (perfect - self._sums()[0]) * unit}
