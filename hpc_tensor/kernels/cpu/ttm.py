"""The TTM chain: a tensor times the factors of every mode but one, a block of that mode's rows at a time.

A fibre's leaf rows are summed before one outer product with its inner row. A node's products are summed in
registers, and each upper level multiplies once for all that lies below it. Smith and Karypis, Euro-Par 2017.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.fibre_tree import MOST_AHEAD, FibreTree, Terms, fibre_tree
from hpc_tensor.kernels.cpu.jit import inline_with_constants, kernel, register_bytes
from hpc_tensor.kernels.cpu.memory import LINE_BYTES, aligned_zeros
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.kernels.cpu.vectors import add_outer, at, load, load_tile, prefetch, put, splat, store, store_tile
from hpc_tensor.limits import LONGEST_SUM, MAX_MODES

Rows = slice | np.ndarray
Blocks = Iterator[tuple[Rows, np.ndarray]]

_AHEAD = 48  # products; a fibre's entries pass faster, so they are fetched from further ahead
_CHUNK = 128  # products whose rows stay in the cache while one tile after another is summed
_BLOCK_BYTES = 2**18
_LEAST_BLOCK_ROWS = 16
_TASK_COST = 2**22  # multiplications
_TASKS_A_THREAD = 8


def whole_lines(n_columns: int, dtype: DTypeLike) -> int:
    """Return `n_columns` rounded up to whole cache lines."""
    per_line = LINE_BYTES // np.dtype(dtype).itemsize
    return -(-n_columns // per_line) * per_line


def factor_storage(n_rows: int, n_columns: int, dtype: DTypeLike) -> np.ndarray:
    """Return zeros for a factor. A tile may read past a row's end, so there is room after the last."""
    return aligned_zeros((n_rows + 2, whole_lines(n_columns, dtype)), dtype)[:n_rows]


class Space(NamedTuple):
    """One thread's working memory."""

    tiles: np.ndarray  # (2, inner rank or more, leaf rank or more): a node's sum, then zeros
    summed: Terms  # lists the rows of `sums` as singles
    sums: np.ndarray  # (_CHUNK, as wide as `tiles`) of fibres' leaf rows
    levels: np.ndarray  # the running sum of each level, the node's first
    bounds: np.ndarray  # of each level in `levels`
    ranks: np.ndarray  # of the leaf mode, the inner mode, and the upper ones outwards


@inline_with_constants
def _add_products(
    space: Any, is_first: bool, terms: Any, begin: int, end: int, inner: Any, leaf: Any, height: int, panel: int
) -> None:
    tiles, width = space.tiles, space.tiles.shape[2]
    source = is_first * tiles.shape[1] * width
    for column in range(0, width, panel):
        for top in range(0, tiles.shape[1], height):
            tile = load_tile(tiles, source + top * width + column, width, height, panel)
            for n in range(begin, end):
                prefetch(inner, at(terms.inner, n + _AHEAD) * inner.shape[1] + top, height)
                prefetch(leaf, at(terms.leaf, n + _AHEAD) * leaf.shape[1] + column, panel)
                row = load(leaf, at(terms.leaf, n) * leaf.shape[1] + column, panel) * at(terms.values, n)
                tile = add_outer(tile, inner, at(terms.inner, n) * inner.shape[1] + top, row)
            store_tile(tiles, top * width + column, width, tile)


@inline_with_constants
def _sum_fibres(tree: Any, begin: int, end: int, inner: Any, leaf: Any, space: Any, panel: int) -> None:
    fibres, width = tree.fibres, space.sums.shape[1]
    ahead = MOST_AHEAD * 16 // max(16, panel)
    for fibre in range(begin, end):
        prefetch(inner, at(fibres.inner, fibre) * inner.shape[1], panel)
        put(space.summed.inner, fibre - begin, at(fibres.inner, fibre))
        for column in range(0, width, panel):
            total = splat(0, leaf, panel)
            for n in range(at(tree.fibre_starts, fibre), at(tree.fibre_starts, fibre + 1)):
                prefetch(leaf, at(fibres.leaf, n + ahead) * leaf.shape[1] + column, panel)
                total += load(leaf, at(fibres.leaf, n) * leaf.shape[1] + column, panel) * at(fibres.values, n)
            store(space.sums, (fibre - begin) * width + column, total)


@inline_with_constants
def _carry_up(space: Any, level: int, factor: Any, index: int, is_first: bool, line: int) -> None:
    """Add to the level above the outer product of a factor row with a level's sum."""
    levels, begin, end = space.levels, space.bounds[level], space.bounds[level + 1]
    for r in range(space.ranks[level + 2]):
        scale, shift = at(factor, index * factor.shape[1] + r), (r + 1) * (end - begin)
        if is_first:
            for n in range(begin, end, line):
                store(levels, n + shift, load(levels, n, line) * scale)
        else:
            for n in range(begin, end, line):
                store(levels, n + shift, load(levels, n, line) * scale + load(levels, n + shift, line))


@cache
def _chain(height: int, panel: int, line: int) -> kernel:
    @kernel
    def ttm(tree: FibreTree, span: tuple, factors: tuple, space: Space, out: np.ndarray) -> None:
        """Write the rows from `first` on, as far as they lie between two nodes. `factors` are as `space.ranks`."""
        first, low, high = span
        leaf, inner, levels, width = factors[0], factors[1], space.levels, space.tiles.shape[2]
        n_upper, size = tree.uppers.shape[1], space.ranks[0] * space.ranks[1]
        for row in range(len(out)):
            begin, end = max(at(tree.rows, first + row), low), min(at(tree.rows, first + row + 1), high)
            if begin >= end:
                out[row] = 0
                continue
            filled = 0  # a bit for each upper level that has a sum under way
            for node in range(begin, end):
                is_first = n_upper > 0 or node == begin
                stop = at(tree.nodes, 2 * node + 2)
                for n in range(at(tree.nodes, 2 * node), stop, _CHUNK):
                    _add_products(space, is_first, tree.singles, n, min(stop, n + _CHUNK), inner, leaf, height, panel)
                    is_first = False
                stop = at(tree.nodes, 2 * node + 3)
                for n in range(at(tree.nodes, 2 * node + 1), stop, _CHUNK):
                    count = min(stop - n, _CHUNK)
                    _sum_fibres(tree, n, n + count, inner, leaf, space, panel)
                    _add_products(space, is_first, space.summed, 0, count, inner, space.sums, height, panel)
                    is_first = False
                if n_upper or node == end - 1:
                    for r in range(space.ranks[1]):  # each row overwrites the padding of the one before
                        for column in range(0, space.ranks[0], line):
                            store(levels, r * space.ranks[0] + column, load(space.tiles, r * width + column, line))
                n_ended = n_upper
                while n_ended > 1 and node + 1 < end:
                    if tree.uppers[node, n_upper - n_ended] != tree.uppers[node + 1, n_upper - n_ended]:
                        break
                    n_ended -= 1
                for level in range(n_ended):
                    factor, place = factors[level + 2], (node + 1) * n_upper - 1 - level
                    prefetch(factor, at(tree.uppers, place + 4 * n_upper) * factor.shape[1], line)
                    _carry_up(space, level, factor, at(tree.uppers, place), filled >> level & 1 == 0, line)
                    filled = (filled >> level | 1) << level
            for part in range(out.shape[1] // size):
                source, target = space.bounds[n_upper] + part * space.bounds[1], row * out.shape[1] + part * size
                for n in range(size):
                    put(out, target + n, at(levels, source + n))

    return ttm


def _tile(n_rows: int, n_columns: int, dtype: np.dtype) -> tuple[int, int]:
    """Return the height and width of the tile that covers a matrix with least waste, within the registers."""
    line, n_lines = LINE_BYTES // dtype.itemsize, whole_lines(n_columns, dtype) * dtype.itemsize // LINE_BYTES
    room = register_bytes() * 7 // 8 // LINE_BYTES
    lines = min(range(min(n_lines, 2, room // 7), min(4, room // 7) + 1), key=lambda n: (-(-n_lines // n) * n, -n))
    n_tiles = -(-n_rows // min(16, room // lines - 1))
    height = -(-n_rows // n_tiles)
    return max(4, height + (height % 2 if lines == 1 else 0)), lines * line  # fewer variants to compile


class TTMChain:
    """Y = X_(root) (⊗ of the other factors), which has a row for each local row of the root.

    Its columns run over the ranks of the modes `order`, the last fastest. Factors come from `factor_storage`.
    """

    def __init__(self, entries: Entries, shape: tuple[int, ...], root: int, order: list[int], threads: Threads) -> None:
        self.order, self.n_rows, self._threads = order, shape[root], threads
        self._tree = fibre_tree(entries, shape, root, order, 3, threads)
        self._plans: dict[tuple[int, ...], list[tuple[int, int, int, int]]] = {}

    def _tasks(self, ranks: tuple[int, ...], dtype: np.dtype) -> list[tuple[int, int, int, int]]:
        """Return ranges of even cost: the first and last rows, which others may share, and the bounds of the nodes."""
        if ranks not in self._plans:
            tree, size, count = self._tree, ranks[0] * ranks[1], self._threads.count
            singles, fibres = tree.nodes.T
            nodes = np.arange(len(singles))
            costs = (singles + fibres) * (size + 32) + tree.fibre_starts[fibres] * (ranks[0] + 32)
            costs += nodes * 2 * math.prod(ranks[:3]) + np.searchsorted(tree.rows, nodes) * 8 * math.prod(ranks)
            most = min(_TASKS_A_THREAD * count, max(count, 2**24 // math.prod(ranks)))
            n_tasks = int(np.clip(costs[-1] // _TASK_COST, 1, most)) if count > 1 else 1
            terms = singles + fibres if len(ranks) == 2 else nodes  # of a row's sum
            if dtype == np.float32 and np.diff(terms[tree.rows]).max(initial=0) > LONGEST_SUM:
                n_tasks = max(n_tasks, min(terms[-1] // LONGEST_SUM + 1, 2**24 // math.prod(ranks)))
            cuts = np.searchsorted(costs, costs[-1] / n_tasks * np.arange(1, n_tasks))
            rows = np.minimum(np.searchsorted(tree.rows, cuts, "right") - 1, self.n_rows - 1)
            marks = zip([0, *rows.tolist(), self.n_rows - 1], [0, *cuts.tolist(), len(nodes) - 1], strict=True)
            self._plans[ranks] = [(a[0], b[0], a[1], b[1]) for a, b in pairwise(marks)] if self.n_rows else []
        return self._plans[ranks]

    def map(
        self, work: Callable[[Blocks], Any], factors: list[np.ndarray], ranks: list[int], out: np.ndarray | None = None
    ) -> list[Any]:
        """Return `work(blocks)` of each thread's tasks, in a fixed order. Between them the blocks hold each row once.

        A block is (rows, Y[rows]), and lasts until the next one; or it is written to its place in `out`.
        """
        dtype, n_columns = factors[0].dtype, math.prod(ranks[mode] for mode in self.order)
        levels = [(factors[mode], ranks[mode]) for mode in reversed(self.order)]
        if len(levels) == 1:
            levels.append((factor_storage(1, 1, dtype), 1))
            levels[1][0][0, 0] = 1
        inputs, sizes = zip(*levels, strict=True)
        inputs += inputs[:1] * (MAX_MODES - 1 - len(inputs))  # one compiled kernel serves any number of modes
        height, panel = _tile(sizes[1], sizes[0], dtype)
        run, tasks = _chain(height, panel, LINE_BYTES // dtype.itemsize), self._tasks(sizes, dtype)
        step = max(_BLOCK_BYTES // (n_columns * dtype.itemsize), min(_LEAST_BLOCK_ROWS, 2**22 // n_columns), 1)
        ends = np.zeros((len(tasks), 2, n_columns), dtype)

        def blocks(task: int) -> Blocks:
            first, last, low, high = tasks[task]
            space = self._space(sizes, height, panel, dtype)
            for side, row in enumerate(sorted({first, last})):
                run(self._tree, (row, low, high), inputs, space, ends[task, side : side + 1])
            buffer = np.empty((max(0, min(step, last - first - 1)), n_columns), dtype)
            for start in range(first + 1, last, step):
                rows = slice(start, min(last, start + step))
                block = buffer[: rows.stop - start] if out is None else out[rows]
                run(self._tree, (start, low, high), inputs, space, block)
                yield rows, block

        results = self._threads.map(lambda task: work(blocks(task)), range(len(tasks)))
        rows, which = np.unique(np.array([task[:2] for task in tasks], np.int64).ravel(), return_inverse=True)
        shared = np.zeros((len(rows), n_columns), dtype)
        for row, part in zip(which, ends.reshape(-1, n_columns), strict=True):
            shared[row] += part
        if out is not None:
            out[rows] = shared
        return [*results, work(iter([(rows, shared)]))]

    def _space(self, ranks: tuple[int, ...], height: int, panel: int, dtype: np.dtype) -> Space:
        n_rows, width = -(-ranks[1] // height) * height, -(-ranks[0] // panel) * panel
        packed = whole_lines(ranks[0] * (ranks[1] - 1) + whole_lines(ranks[0], dtype), dtype)
        bounds = np.r_[0, np.cumsum(np.cumprod([packed, *ranks[2:]]))]
        like = self._tree.singles
        places = np.arange(_CHUNK + _AHEAD, dtype=like.leaf.dtype)
        summed = Terms(np.zeros_like(places), places, np.ones(_CHUNK, like.values.dtype))
        tiles, sums = aligned_zeros((2, n_rows, width), dtype), aligned_zeros((_CHUNK, width), dtype)
        return Space(tiles, summed, sums, aligned_zeros((bounds[-1],), dtype), bounds, np.array(ranks))
