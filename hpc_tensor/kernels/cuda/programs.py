"""The CUDA sources, specialised on rank, mode count and precision."""

import functools
from importlib import resources
from typing import NamedTuple

import numpy as np

from hpc_tensor.kernels.cpu.memory import padded_width

WARP = 32
BLOCK = 256  # threads, unless a kernel says otherwise
PACK_BYTES = 16
SPAN = 128  # entries that a team sums in an MTTKRP
_PANEL_BYTES, _SHARED_BYTES = 12 * 1024, 47 * 1024  # every GPU gives a block 48 KB of shared memory


class Layout(NamedTuple):
    """How rows are stored and gathered."""

    width: int
    dtype: np.dtype
    half: bool

    @classmethod
    def of(cls, rank: int, dtype: np.dtype, half: bool = False) -> "Layout":
        return cls(padded_width(rank, dtype), dtype, half)

    @property
    def n_packs(self) -> int:
        return self.width * self.dtype.itemsize // PACK_BYTES

    @property
    def lanes(self) -> int:
        """The threads of a team, which read one row together."""
        return min(WARP, 1 << (self.n_packs - 1).bit_length())


class RowShape(NamedTuple):
    """What the kernels of the row problem are specialised on."""

    layout: Layout
    rank: int
    n_others: int
    biased: bool

    @property
    def n_elements(self) -> int:
        """The length of a packed system."""
        n = self.rank + self.biased
        return (n + 1) * (n + 2) // 2

    @property
    def threads(self) -> int:
        """Of a block that solves exactly: one for each 4 x 4 tile, if there are that many."""
        tiles = self._side // 4
        return min(BLOCK, -(-tiles * (tiles + 1) // 2 // WARP) * WARP)

    @property
    def batch(self) -> int:
        return min(max(_PANEL_BYTES // (2 * self._side * self.layout.dtype.itemsize), 2), 32)

    @property
    def in_shared(self) -> bool:
        return (self.n_elements + (2 * self.batch + 3) * self._side) * self.layout.dtype.itemsize <= _SHARED_BYTES

    @property
    def _side(self) -> int:
        return -(-(self.rank + self.biased + 2) // 4) * 4


@functools.cache
def _source(layout: Layout, *files: str, **constants: int) -> str:
    real = "double" if layout.dtype == np.float64 else "float"
    constants |= {"half": layout.half, "width": layout.width, "lanes": layout.lanes}
    defines = [f"#define REAL {real}", *(f"#define {name.upper()} {int(value)}" for name, value in constants.items())]
    folder = resources.files(__package__) / "sources"
    # Only comments hold more than ASCII, and CuPy writes a source out in the locale's encoding.
    texts = [(folder / name).read_bytes().decode("ascii", "ignore") for name in ("common.cuh", *files)]
    return "\n".join(defines + texts)


def _row_source(shape: RowShape, file: str, **constants: int) -> str:
    layout, rank, n_others, biased = shape
    return _source(layout, "row_terms.cuh", file, rank=rank, n_others=n_others, biased=biased, **constants)


def mttkrp(layout: Layout, n_others: int) -> str:
    return _source(layout, "mttkrp.cu", n_others=n_others, span=SPAN)


def row_cg(shape: RowShape, dense: bool) -> str:
    return _row_source(shape, "row_cg.cu", dense=dense)


def row_exact(shape: RowShape) -> str:
    return _row_source(shape, "row_exact.cu", threads=shape.threads, batch=shape.batch, in_shared=shape.in_shared)


def predict(layout: Layout, n_modes: int) -> str:
    return _source(layout, "predict.cu", n_modes=n_modes)


def top_k(dtype: np.dtype, half: bool) -> str:
    return _source(Layout.of(1, dtype, half), "top_k.cu", threads=BLOCK)


def half_gram(width: int) -> str:
    return _source(Layout(width, np.dtype(np.float32), True), "half_gram.cu")


def eigen() -> str:
    return _source(Layout.of(1, np.dtype(np.float64)), "eigen.cu")
