"""Dense work on a factor: cuBLAS and cuSOLVER, and two kernels for what those cannot do through CuPy."""

from collections.abc import Iterator

import cupy
import numpy as np

from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.launching import Array, launch
from hpc_tensor.kernels.cuda.programs import WARP

BLOCK_ELEMENTS = 2**24  # of a factor at once, which bounds the temporaries
_HALF_STEP = 256  # rows that tensor cores sum in float32
# cuSOLVER's eigensolver waits for the host. Above this order it is worth that: one block would take far longer.
MOST_JACOBI_ORDER = 64


def _blocks(rows: Array) -> Iterator[Array]:
    step = BLOCK_ELEMENTS // rows.shape[1]
    return (rows[start : start + step] for start in range(0, len(rows), step))


def gram(rows: Array, half: bool) -> Array:
    """Return the float64 Gram matrix of padded rows, or with `half` of those rows rounded to half precision."""
    width = rows.shape[1]
    total, n_tiles = cupy.zeros((width, width)), -(-width // WARP)
    for block in _blocks(rows):
        if half:
            parts = cupy.empty((-(-len(block) // _HALF_STEP), width, width), np.float32)
            grid, sizes = (len(parts), n_tiles, n_tiles), (np.int64(len(block)), np.int32(_HALF_STEP))
            launch(programs.half_gram(width), "half_gram", grid, WARP, block, *sizes, parts)
            total += parts.sum(axis=0, dtype=np.float64)
        else:
            wide = block.astype(np.float64, copy=False)
            total += wide.T @ wide
    return total


def transform_rows(rows: Array, matrix: Array, half: bool) -> Array:
    """Replace padded `rows` by `rows @ matrix`, with `half` rounded to half precision. Return their Gram matrix."""
    rank = len(matrix)
    stored = cupy.zeros((rows.shape[1],) * 2, rows.dtype)
    stored[:rank, :rank] = cupy.asarray(matrix)
    for block in _blocks(rows):
        block[...] = (block @ stored).astype(np.float16 if half else rows.dtype, copy=False)
    return gram(rows, half)[:rank, :rank].copy()


def eigh(matrix: Array) -> tuple[Array, Array]:
    n = len(matrix)
    if n > MOST_JACOBI_ORDER:
        return cupy.linalg.eigh(matrix)
    products, vectors = matrix.copy(), cupy.eye(n)
    launch(programs.eigen(), "diagonalise", (1,), WARP * -(-n // 2), products, vectors, np.int32(n))
    return (products * vectors).sum(axis=1), vectors.T
