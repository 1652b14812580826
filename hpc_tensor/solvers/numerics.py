"""Keeping a decomposition's arithmetic in range, and its singular systems finite."""

import math
from dataclasses import replace

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.errors import InputError
from hpc_tensor.kernels.backend import CPU, Backend
from hpc_tensor.tensor import SparseTensor


def in_units(entries: Entries, tensor: SparseTensor) -> tuple[Entries, float, float]:
    """Return the entries divided by a unit that keeps their squares in range, that unit, and their norm in it."""
    values = entries.values
    largest = max(tensor.group.allgather(float(max(values.max(initial=0), -values.min(initial=0)))))
    if largest == 0:
        raise InputError(f"{tensor.source}: every value is zero, so there is nothing to fit. Check the value column.")
    unit = 1.0 if 2**-20 < largest < 2**20 else 2.0 ** (math.frexp(largest)[1] - 1)
    if unit != 1:
        values = np.divide(values, unit, dtype=np.float64).astype(values.dtype)
    squares = sum(tensor.group.allgather(float(np.einsum("i,i", values, values, dtype=np.float64))))
    return replace(entries, values=values, extras={}), unit, math.sqrt(squares)


def reciprocal(values: np.ndarray) -> np.ndarray:
    is_positive = values > 0
    return is_positive / np.where(is_positive, values, np.float64(1))


def inverse_root(system: np.ndarray, dtype: str, backend: Backend = CPU) -> np.ndarray:
    """Return W such that W Wᵀ is the pseudo-inverse, leaving out directions that are only rounding."""
    values, vectors = backend.eigh(np.nan_to_num(system))
    noise = values.max() * np.finfo(dtype).eps * (100 if dtype == "float64" else 2)
    return vectors * np.sqrt(reciprocal(np.where(values > noise, values, 0)))
