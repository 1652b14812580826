"""Orthonormal bases whose rows are spread over the processes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hpc_tensor.kernels.cpu.dense import transform_rows
from hpc_tensor.kernels.cpu.random import fill_uniform
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.parallel.collectives import Collectives
from hpc_tensor.parallel.group import Group

_MOST_ROUNDS = 5
_MOST_DENSE = 512  # rows of a Gram matrix that is formed


def descending_eigh(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(gram)
    return values[::-1], vectors[:, ::-1]


def leading_signs(columns: np.ndarray) -> np.ndarray:
    """Return the ±1 that make each column's largest element positive."""
    return np.where(columns.max(axis=0) < -columns.min(axis=0) * (1 + 1e-6), -1.0, 1.0)


@dataclass(frozen=True)
class Bases:
    """Operations on the padded rows that this process owns. All are collective."""

    threads: Threads
    everyone: Collectives

    def transform(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Replace `rows` by `rows @ matrix`, which may be oblong, and return their Gram matrix."""
        square = np.zeros((max(matrix.shape),) * 2)
        square[: matrix.shape[0], : matrix.shape[1]] = matrix
        sums = transform_rows(rows, square, self.threads)
        self.everyone.allreduce(sums)
        return sums[: matrix.shape[1], : matrix.shape[1]]

    def orthonormalise(self, rows: np.ndarray, matrix: np.ndarray, index: np.ndarray, key: np.uint64) -> np.ndarray:
        """Replace `rows` by `rows @ matrix`, which is orthonormal but for rounding and lost directions, and mend both.

        A lost direction gets random numbers, keyed on the global `index`. Return M such that the columns are
        `rows @ matrix @ M` apart from those.
        """
        gram, eye = self.transform(rows, matrix), np.eye(matrix.shape[1])
        values, vectors = np.linalg.eigh(gram)
        lost = vectors[:, values < 0.25] @ vectors[:, values < 0.25].T
        if lost.any():
            fresh = np.zeros_like(rows)
            fill_uniform(fresh, len(eye), index, key, self.threads)
            size = np.sqrt(self.transform(fresh, lost).diagonal().max())
            self.transform(rows, eye - lost)
            fresh /= size
            rows += fresh
            gram = self.transform(rows, eye)
        change, eps, errors = eye - lost, np.finfo(rows.dtype).eps, [np.inf]
        for _ in range(_MOST_ROUNDS):
            errors.append(np.abs(gram - eye).max())
            if errors[-1] < min(256 * eps, 2e-7) or errors[-2] < 64 * eps:
                break
            apart = eye - (eye - lost) @ gram @ lost  # the new directions give way to the others
            values, vectors = np.linalg.eigh(apart.T @ gram @ apart)
            step = apart @ (vectors / np.sqrt(np.maximum(values, eps))) @ vectors.T
            gram, change = self.transform(rows, step), change @ step
        return change @ (eye - lost)


def leading_vectors(columns: Any, diagonal: np.ndarray, rank: int, group: Group) -> np.ndarray:
    """Return the leading eigenvectors of the sum over processes of AᵀA + diag(diagonal). Collective.

    `columns` is A, a SciPy sparse matrix with a row for each of this process's columns of an unfolding.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    size = len(diagonal)
    if size <= max(_MOST_DENSE, 2 * rank):
        gram = np.ascontiguousarray((columns.T @ columns).toarray() + np.diag(diagonal))
        vectors = descending_eigh(group.allreduce(gram))[1][:, :rank]
        return vectors * leading_signs(vectors)

    def apply(vector: np.ndarray) -> np.ndarray:
        return group.allreduce(columns.T @ (columns @ vector) + diagonal * vector)

    # One process leads, since the number of Lanczos steps could differ among them.
    if group.process > 0:
        while (message := group.broadcast(np.empty(0))).ndim == 1:
            apply(message)
        return message
    operator = LinearOperator((size, size), lambda vector: apply(group.broadcast(vector.ravel())), dtype=np.float64)
    values, vectors = eigsh(operator, rank, which="LA", v0=np.random.default_rng(0).random(size), tol=1e-9)
    vectors = vectors[:, np.argsort(-values)]
    return group.broadcast(vectors * leading_signs(vectors))
