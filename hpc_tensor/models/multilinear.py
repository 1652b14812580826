"""The completion model whose rows combine through a Tucker core, or as a tensor train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hpc_tensor.entries import Entries
from hpc_tensor.models.protocols import lengthened
from hpc_tensor.models.ratings import Ratings
from hpc_tensor.models.tt import TensorTrain
from hpc_tensor.models.tucker import Tucker


@dataclass(kw_only=True)
class CoreRatings(Ratings):
    """mean + Σ_mode biases[mode][index] + the value of `form`, clipped to [low, high].

    A *row* is a factor row, zeros up to the width of the widest factor, and then its bias.
    """

    kind: ClassVar[str] = "multilinear_ratings"
    separable: ClassVar[bool] = False
    links: np.ndarray | list[int]  # a Tucker core, or a train's ranks
    precisions: list[np.ndarray]  # (row width, row width) each: they pull a row towards the centre

    @property
    def form(self) -> Tucker | TensorTrain:
        links = self.links
        return Tucker(self.factors, links) if isinstance(links, np.ndarray) else TensorTrain(self.factors, links)

    @property
    def weights(self) -> np.ndarray:
        raise AttributeError("This model has a core, or cores, in place of weights.")

    def predict(self, indices: Sequence[np.ndarray]) -> np.ndarray:
        values = np.empty(len(indices[0]))
        for block in self._blocks(len(values)):
            first, *others = (
                np.where(index[block, None] < 0, self.centres[mode], self.rows(mode, index[block]))
                for mode, index in enumerate(indices)
            )
            z, offsets = self.query(0, others)
            values[block] = np.einsum("nr,nr->n", first, z) + offsets
        return self.clip(values)

    def rows(self, mode: int, index: np.ndarray | slice) -> np.ndarray:
        return self._padded(self.factors[mode][index], self.biases[mode][index])

    def query(self, mode: int, others: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        widths = [factor.shape[1] for other, factor in enumerate(self.factors) if other != mode]
        z, _ = self.form.query(mode, [rows[:, :width] for rows, width in zip(others, widths, strict=True)])
        return self._padded(z, self.has_biases), sum((rows[:, -1] for rows in others), np.array([self.mean]))

    def metric(self, mode: int, gram: Callable[[int], np.ndarray]) -> np.ndarray:
        widths = [factor.shape[1] for factor in self.factors]
        return self.form.metric(mode, lambda other: gram(other)[: widths[other], : widths[other]])

    def grow(self, shape: tuple[int, ...], entries: Entries) -> None:
        self._widen_range(entries)
        for mode, size in enumerate(shape):
            self.factors[mode] = lengthened(self.factors[mode], size, self.centres[mode, : self.factors[mode].shape[1]])
            self.biases[mode] = lengthened(self.biases[mode], size)

    def background(self, mode: int, gram: Callable[[int], np.ndarray]) -> np.ndarray:  # type: ignore[override]
        return self.precisions[mode]

    def prior(self, mode: int, index: np.ndarray, counts: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        diagonal, pull = super().prior(mode, index, counts, weights)
        diagonal[:, self.factors[mode].shape[1] : -1] = 1.0
        return diagonal, pull + self.precisions[mode] @ self.centres[mode]

    def set_rows(self, mode: int, index: np.ndarray, rows: np.ndarray) -> None:
        self.factors[mode][index], self.biases[mode][index] = rows[:, : self.factors[mode].shape[1]], rows[:, -1]

    def _padded(self, rows: np.ndarray, last: np.ndarray | float) -> np.ndarray:
        padded = np.zeros((len(rows), self.centres.shape[1]), rows.dtype)
        padded[:, : rows.shape[1]], padded[:, -1] = rows, last
        return padded
