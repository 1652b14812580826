"""One mode's step of HOOI: the leading left singular vectors of Y, the tensor times the other modes' factors.

Y has a row for each index of the mode, and K columns, the product of the other ranks. A process makes the rows
that it owns; or, where rows are *shared*, a term of each row that it holds. A step leaves the new factor in place
and returns Uᵀ Y, the core.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from typing import Any

import numpy as np

from hpc_tensor.kernels.cpu.memory import Scratch
from hpc_tensor.kernels.cpu.ttm import Blocks, TTMChain
from hpc_tensor.parallel.exchange import SlabExchange
from hpc_tensor.solvers.bases import Bases, descending_eigh, leading_signs
from hpc_tensor.solvers.numerics import inverse_root

STORED_BYTES = 2**26  # a larger Y is made again, block by block, for each pass
_BLOCK_BYTES = 2**18


class Unfolding:
    """Every method is collective. Call `begin` first, and again whenever another factor has changed."""

    def __init__(
        self, mode: int, chain: TTMChain, rows: SlabExchange, is_shared: bool, bases: Bases, scratch: Scratch
    ) -> None:
        self.mode, self.chain = mode, chain
        self._rows, self._bases, self._scratch = rows, bases, scratch
        self._is_shared, self._made = is_shared, slice(None) if is_shared else rows.owned

    def begin(self, factors: list[np.ndarray], ranks: list[int], key: np.uint64) -> None:
        self._factors, self._ranks, self._key = factors, ranks, key
        self._factor, self._rank = factors[self.mode], ranks[self.mode]
        self._dtype, self._n_columns = self._factor.dtype, math.prod(ranks) // self._rank
        self._y: np.ndarray | None = None

    def exactly(self, is_short: bool) -> np.ndarray:
        """Take the vectors from the Gram matrix of Y's rows if the mode `is_short`, or else of its columns."""
        if is_short:
            numbers, size = self._numbers
            whole = np.zeros((size, self._n_columns))
            self._map(lambda blocks: [whole.__setitem__(numbers[self._made][rows], y) for rows, y in blocks])
            self._bases.everyone.allreduce(whole)
            vectors = descending_eigh(whole @ whole.T)[1][:, : self._rank]
            core = vectors.T @ whole
            signs = leading_signs(core.T)
            self._factor[:, : self._rank] = (vectors * signs)[numbers]
            return core * signs[:, None]
        if self._is_shared:
            self._map(list, must_store=True)
            assert self._y is not None
            self._rows.reduce(self._y)
            self._y = self._y[self._rows.owned]
        gram = self._sum(lambda _, y: y.T @ y, (self._n_columns, self._n_columns))
        right = descending_eigh(gram)[1][:, : self._rank]
        matrix, owned = self._padded(right), self._factor[self._rows.owned]
        self._map(lambda blocks: [owned.__setitem__(rows, y @ matrix) for rows, y in blocks])
        return self._best_within(right, gram @ right)

    def by_subspace(self, core: np.ndarray, n_refinements: int) -> np.ndarray:
        """Take them from a block Krylov space that starts with the last core's rows and some random ones.

        It holds the last factor's own step, so the fit never falls. Musco and Musco, NeurIPS 2015.
        """
        width = min(self._factor.shape[1], self._n_columns)
        # Drawn in the order of the modes, since that of Y's columns depends on the process count.
        order = self.chain.order
        draws = np.random.default_rng(int(self._key)).standard_normal([*(self._ranks[m] for m in sorted(order)), width])
        right = draws.transpose(*np.argsort(np.argsort(order)), -1).reshape(-1, width)
        lengths = np.linalg.norm(core, axis=1)
        known = np.flatnonzero(lengths > 1e-7 * lengths.max())
        right[:, known] = core[known].T
        right = np.linalg.qr(right)[0]
        basis, images = right[:, :0], right[:, :0]
        for _ in range(n_refinements):
            image = self._multiply(right)
            basis, images = np.hstack((basis, right)), np.hstack((images, image))
            right = _new_directions(image, basis, np.finfo(self._dtype).eps ** 0.45 * np.linalg.norm(images))
            if right.shape[1] == 0:
                break
        if n_refinements:
            right = np.linalg.qr(images @ descending_eigh(basis.T @ images)[1][:, :width])[0]
        return self._best_within(right, self._multiply(right))

    def nearest_to(self, core: np.ndarray) -> np.ndarray:
        """Take the orthonormal factor that suits a given (rank, K) core best: the polar factor of Y coreᵀ."""
        left, values, right = np.linalg.svd(core, full_matrices=False)
        image = self._multiply(right.T)
        root = inverse_root(right @ image, self._dtype.name)
        # Y coreᵀ = Q B for an orthonormal Q, so its polar factor is Q times that of the small B.
        q, sizes, p = np.linalg.svd(root.T @ (right @ image) @ (left * values).T, full_matrices=False)
        return self._finish(root @ (q * (sizes > 1e-12 * sizes[0])) @ p, image)

    def _best_within(self, right: np.ndarray, image: np.ndarray) -> np.ndarray:
        """Finish with the best vectors in the span of Z = Y right, which the factor holds, given Yᵀ Z."""
        root = inverse_root(right.T @ image, self._dtype.name)
        projected = image @ root
        best = descending_eigh(projected.T @ projected)[1][:, : self._rank]
        return self._finish(root @ best * leading_signs(projected @ best), image)

    def _finish(self, matrix: np.ndarray, image: np.ndarray) -> np.ndarray:
        rows = self._rows
        change = self._bases.orthonormalise(self._factor[rows.owned], matrix, rows.index[rows.owned], self._key)
        rows.spread(self._factor)
        return (image @ (matrix @ change)).T

    def _multiply(self, right: np.ndarray) -> np.ndarray:
        """Put Z = Y right in the factor, and return Yᵀ Z."""
        matrix, z = self._padded(right), self._factor[self._made]
        if self._is_shared:
            self._map(lambda blocks: [z.__setitem__(rows, y @ matrix) for rows, y in blocks])
            self._rows.reduce(z)
            self._rows.spread(z)

        def term(rows: Any, y: np.ndarray) -> np.ndarray:
            if not self._is_shared:
                z[rows] = y @ matrix
            return z[rows].T @ y

        return self._sum(term, matrix.T.shape)[: right.shape[1]].T

    def _padded(self, right: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(right), self._factor.shape[1]), self._dtype)
        matrix[:, : right.shape[1]] = right
        return matrix

    def _sum(self, term: Callable[[Any, np.ndarray], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        """Return the float64 sum of `term(rows, Y[rows])` over the blocks of all processes."""

        def add_up(blocks: Blocks) -> np.ndarray:
            total = np.zeros(shape)
            for rows, y in blocks:
                total += term(rows, y)
            return total

        total = reduce(np.add, self._map(add_up))
        self._bases.everyone.allreduce(total)
        return total

    def _map(self, work: Callable[[Blocks], Any], must_store: bool = False) -> list[Any]:
        y, row_bytes = self._y, self._n_columns * self._dtype.itemsize
        if y is None:
            if must_store or self.chain.n_rows * row_bytes <= STORED_BYTES:
                self._y = self._scratch.array((self.chain.n_rows, self._n_columns), self._dtype)
            return self.chain.map(work, self._factors, self._ranks, self._y)
        step = max(16, _BLOCK_BYTES // row_bytes)

        def blocks(start: int, stop: int) -> Blocks:
            spans = (slice(first, min(stop, first + step)) for first in range(start, stop, step))
            return ((rows, y[rows]) for rows in spans)

        return self._bases.threads.map_ranges(lambda *span: work(blocks(*span)), len(y), least=2 * step)

    @cached_property
    def _numbers(self) -> tuple[np.ndarray, int]:
        """The place of each local row among the rows that have entries, and how many those are."""
        rows = self._rows
        used = np.sort(np.concatenate(self._bases.everyone.group.allgather(rows.index[rows.owned])))
        return np.searchsorted(used, rows.index), len(used)


def _new_directions(vectors: np.ndarray, basis: np.ndarray, least: float) -> np.ndarray:
    """Return an orthonormal basis of what `vectors` have outside the orthonormal `basis`, where that passes `least`."""
    for floor in least, 0.5:
        vectors = vectors - basis @ (basis.T @ vectors)
        values, turn = np.linalg.eigh(vectors.T @ vectors)
        kept = values > max(floor**2, 1e-13 * values.max(initial=0))
        vectors = vectors @ (turn[:, kept] / np.sqrt(values[kept]))
    return vectors
