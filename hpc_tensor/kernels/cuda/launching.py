"""Launching kernels, and keeping on the GPU the host arrays that they read again and again."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from hpc_tensor.kernels.cuda.programs import BLOCK, Layout

Array = Any  # a cupy.ndarray


@functools.cache
def _kernel(source: str, name: str) -> Any:
    return cupy.RawKernel(source, name)  # compiled at its first launch on each GPU, and cached on the disk


def launch(source: str, name: str, grid: tuple[int, ...], threads: int, *arguments: Array | np.generic) -> None:
    """Start a kernel, unless the grid is empty. CuPy checks no argument: each scalar must have its C type."""
    assert all(isinstance(item, np.generic) or item.flags.c_contiguous for item in arguments), "strides are ignored"
    if all(grid):
        _kernel(source, name)(grid, (threads,), arguments)


def blocks_for(n_teams: int, layout: Layout) -> int:
    return -(-n_teams * layout.lanes // BLOCK)


def gathered(rows: Array, half: bool) -> Array:
    return rows.astype(np.float16) if half else rows


def in_fours(array: Array | np.ndarray) -> Array:
    """Return a copy on the GPU whose last axis is padded with zeros, so that it can be read four at a time."""
    stored = cupy.zeros((*array.shape[:-1], -(-array.shape[-1] // 4) * 4), array.dtype)
    stored[..., : array.shape[-1]] = cupy.asarray(array)
    return stored


class Mirrors:
    """Copies of host arrays that never change. Each lasts as long as its array."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[weakref.ref, dict[Callable, Array]]] = {}

    def __contains__(self, array: np.ndarray) -> bool:
        return id(array) in self._copies

    def of(self, array: np.ndarray, make: Callable[[np.ndarray], Array] = in_fours) -> Array:
        key = id(array)
        if key not in self._copies:
            self._copies[key] = weakref.ref(array, lambda _: self._copies.pop(key, None)), {}
        made = self._copies[key][1]
        if make not in made:
            made[make] = make(array)
        return made[make]

    def clear(self) -> None:
        self._copies.clear()
