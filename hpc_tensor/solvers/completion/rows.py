"""The rows of a completion, each a factor row followed by any bias, and solving them under a penalty."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpc_tensor.kernels.arrays import on_host
from hpc_tensor.parallel.row_engine import Prior, RowEngine
from hpc_tensor.parallel.rows import OwnedRows
from hpc_tensor.solvers.completion.problem import Problem

_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**15, 2**23


@dataclass(frozen=True)
class Penalty:
    """A mode's penalty: `prior` on each row, and Σ_r ties[r] (x_r − x'_r)² for neighbours in a smoothed mode."""

    prior: Prior
    ties: np.ndarray


class Rows(RowEngine):
    """A row has `n` unknowns. Only `get`, `put`, `counts` and `in_blocks` are not collective."""

    def __init__(self, problem: Problem, rank: int) -> None:
        super().__init__(problem.placement, rank, problem.has_biases)
        self.problem, self.n = problem, rank + problem.has_biases

    def get(self, mode: int, part: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Return a copy of some owned rows, as (n_rows, n)."""
        if self.n == self.rank:
            return self.rows(mode)[part].copy()
        return np.concatenate((self.rows(mode)[part], self.bias(mode)[part, None]), axis=1)

    def put(self, mode: int, rows: np.ndarray, part: slice | np.ndarray = slice(None)) -> None:
        """Change some owned rows. Then `publish`."""
        rows = self.backend.array(rows)
        self.rows(mode)[part] = rows[..., : self.rank]
        if self.n > self.rank:
            self.bias(mode)[part] = rows[..., -1]

    def counts(self, mode: int) -> np.ndarray:
        """Return the problem's counts of the owned rows, where the rows are."""
        return self.backend.constant(self.problem.counts[mode])

    def whole(self, mode: int) -> np.ndarray:
        return self.problem.owned_rows(mode, self.get(mode)).gather(self.problem.group, True).astype(np.float64)

    def in_blocks(self, mode: int, work: Callable[[slice], np.ndarray | None]) -> list:
        """Return `work` of one or more slices that cover the owned rows. NumPy keeps a slice in the cache."""
        step = max(1, (_GPU_BLOCK_ELEMENTS if self.backend.is_gpu else _BLOCK_ELEMENTS) // self.n)
        starts = range(0, max(1, len(self.rows(mode))), step)
        return self._threads.map(work, [slice(start, start + step) for start in starts])

    def summed(self, mode: int, work: Callable[[slice], np.ndarray]) -> np.ndarray:
        """Return the float64 sum of `work` over the blocks of all processes, on the backend's device."""
        return self.problem.group.allreduce(np.stack(self.in_blocks(mode, work)).sum(axis=0, dtype=np.float64))

    def stretch(self, mode: int, before: np.ndarray, factor: float) -> None:
        """Multiply by `factor` the move that the rows have made since they were `before`."""
        self.in_blocks(
            mode, lambda part: self.put(mode, factor * self.get(mode, part) + (1 - factor) * before[part], part)
        )
        self.publish(mode)

    def roughness(self, mode: int) -> np.ndarray:
        """Return Σ (x − x')² over the neighbours of a smoothed mode, for each unknown; else zeros."""
        if mode not in self.problem.chains:
            return self.backend.zeros((self.n,))
        rows = self.whole(mode)
        steps = np.diff(rows, axis=0, append=rows[:1] if self.problem.chains[mode] else rows[-1:])
        return self.backend.array((steps**2).sum(axis=0))

    def named(self, name: str) -> dict[str, OwnedRows]:
        """Return views for a checkpoint. After filling them, `publish_all`."""
        kinds = {"factor": self.rows} | ({"bias": self.bias} if self.n > self.rank else {})
        return {
            f"{name}_{kind}{mode}": self.problem.owned_rows(mode, view(mode))
            for kind, view in kinds.items()
            for mode in self.problem.modes
        }

    def publish_all(self) -> None:
        for mode in self.problem.modes:
            self.publish(mode)

    def squared_error(self) -> float:
        return self.error(0, self.problem.offset)

    def update(self, mode: int, penalty: Penalty, noise: np.ndarray | None = None) -> tuple[float, float] | None:
        """Solve a mode's rows, or with `noise` draw them. Return the squared error and the prior's term, if known."""
        problem, options = self.problem, self.problem.options
        if mode not in problem.chains:
            how = {"method": options.linear_solver, "steps": options.cg_steps or 3, "noise": noise}
            return self.solve(mode, penalty.prior, offset=problem.offset, **how)  # type: ignore[arg-type]
        from hpc_tensor.solvers.completion.chains import solve_chain

        def everywhere(owned: np.ndarray) -> np.ndarray:
            return problem.owned_rows(mode, owned).gather(problem.group, True)

        systems, right = self.normal_equations(mode, problem.offset)
        systems[:, range(self.n), range(self.n)] += everywhere(self.diagonal(mode, penalty.prior))
        if (linear := penalty.prior.linear) is not None:
            right += on_host(linear) if linear.ndim == 1 else everywhere(on_host(linear))
        noise = None if noise is None else everywhere(noise)
        solved = solve_chain(systems, right, on_host(penalty.ties), problem.chains[mode], noise)
        self.put(mode, solved[self.placement.owned[mode]])
        self.publish(mode)
        return None

    def diagonal(self, mode: int, prior: Prior) -> np.ndarray:
        """Return what a prior adds to the diagonal of each owned row's system, as (n_owned, n)."""
        diagonal = np.empty((len(self.rows(mode)), self.n))
        diagonal[:, : self.rank] = np.reshape(on_host(prior.ridge), (-1, 1)) * on_host(prior.columns)
        diagonal[:, self.rank :] = np.reshape(on_host(prior.bias_ridge), (-1, 1))
        return diagonal
