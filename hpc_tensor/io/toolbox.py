"""Tensor Toolbox text (MATLAB, pyttb, GenTen) and Matrix Market: a header of sizes, then entries or values."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Literal

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.io.frostt import check_count, whole_numbers
from hpc_tensor.io.indexed import Indexed, even_share, extent, nonzero_cells
from hpc_tensor.io.number_lines import NumberLines, filled_lines, value_fault
from hpc_tensor.io.text import Line, Text
from hpc_tensor.limits import check_modes, require_memory
from hpc_tensor.models.cp import sum_of_products
from hpc_tensor.parallel.group import Group

TYPES = ("sptensor", "tensor", "matrix", "facmatrix", "ktensor")
_STATED_BASES = {"indices-start-at-zero": 0, "indices-start-at-one": 1}
_SAMPLE_LINES = 100
_MIRRORS = {"general": 0, "symmetric": 1, "skew-symmetric": -1}


class _Header:
    """The lines of a file, taken one at a time."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self._lines: Iterator[tuple[Line, list[str]]] = filled_lines(text)
        self.line = Line(1, 0, 0, "")

    def words(self, what: str) -> list[str]:
        if (found := next(self._lines, None)) is None:
            raise InputError(f"{self.text.path}:{self.line.number}: the file ends before {what}. Copy it again.")
        self.line = found[0]
        return found[1]

    def integers(self, count: int, what: str) -> list[int]:
        fields = self.words(what)
        return whole_numbers(self.text, self.line, fields, count, what)

    def shape(self) -> list[int]:
        (n_modes,) = self.integers(1, "the number of modes")
        check_modes(n_modes, f"{self.text.path}:{self.line.number}")
        return self.integers(n_modes, "the size of each mode")

    def values(self, count: int) -> np.ndarray:
        values: list[float] = []
        while len(values) < count:
            fields = self.words(f"all of its {count:,} values")
            if fault := next(filter(None, map(value_fault, fields)), None):
                raise InputError(f"{self.text.path}:{self.line.number}: {fault}")
            values += map(float, fields)
        self.expect(len(values) == count, f"{count:,} values in all")
        return np.array(values)

    def expect(self, holds: bool, what: str) -> None:
        if not holds:
            raise InputError(f"{self.text.path}:{self.line.number}: {what} should be here. Correct the line.")

    def end(self) -> None:
        self.line, rest = next(self._lines, (self.line, []))
        self.expect(not rest, "the end of the file")


def read_toolbox(text: Text, group: Group, n_threads: int) -> Indexed:
    """Collective."""
    header = _Header(text)
    kind, *remarks = map(str.lower, header.words("its type"))
    shape = header.shape()
    if kind == "sptensor":
        return _sparse(header, shape, _STATED_BASES.get(" ".join(remarks)), group, n_threads)
    if kind == "ktensor":
        return _expanded(header, shape, group)
    sizes, n_cells = header.line, math.prod(shape)
    first_fields = next((fields for line, fields in filled_lines(text) if line.number > sizes.number), [])
    if len(first_fields) > 1:
        first, stop = even_share(n_cells, group)
        values = header.values(n_cells)[first:stop]
        header.end()
    else:
        first, values = _value_lines(header, n_cells, group, n_threads)
    order: Literal["C", "F"] = "F" if kind == "tensor" else "C"
    if kind != "tensor" and len(first_fields) == 1 and min(shape) > 1:
        order = _infer_matrix_order(text, sizes)
    return nonzero_cells(str(text.path), kind, values, first, shape, order)


def _infer_matrix_order(text: Text, sizes: Line) -> Literal["C", "F"]:
    """Return the order of a matrix with one value a line: MATLAB writes by columns, and pyttb by rows.

    MATLAB ends the line of `sizes` with a blank, and no line of a value. Both print values as %.16e by default.
    """
    lines = [line.text for line, _ in itertools.islice(filled_lines(text), _SAMPLE_LINES) if line.number > sizes.number]
    if sizes.text.endswith(" ") and not any(line.endswith(" ") for line in lines):
        return "F"
    if all(re.fullmatch(r"-?\d\.\d{16}e[+-]\d{2,3} ?", line) for line in lines):
        return "C"
    raise InputError(
        f"{text.path}:{sizes.number + 1}: the matrix has one value a line, and nothing shows their order. If they run "
        "by columns, as in MATLAB, change the word matrix to tensor; if by rows, put each row on one line."
    )


def _value_lines(header: _Header, count: int, group: Group, n_threads: int) -> tuple[int, np.ndarray]:
    """Return this process's part of `count` lines of one value, and the place of its first. Collective."""
    _, values = NumberLines(header.text, header.line.end, 0).read(group, n_threads)
    check_count(header.text, header.line, count, len(values), group)
    return sum(group.allgather(len(values))[: group.process]), values


def _entry_lines(
    header: _Header, kind: str, shape: list[int], nnz: int, has_values: bool, group: Group, n_threads: int
) -> Indexed:
    lines = NumberLines(header.text, header.line.end, len(shape), has_values)
    columns, values = lines.read(group, n_threads)
    check_count(header.text, header.line, nnz, len(values), group)
    return Indexed(str(header.text.path), kind, columns, values, shape, place=lines.place)


def _sparse(header: _Header, shape: list[int], base: int | None, group: Group, n_threads: int) -> Indexed:
    (nnz,) = header.integers(1, "the number of entries")
    found = _entry_lines(header, "sptensor", shape, nnz, True, group, n_threads)
    lows, highs = zip(*(extent(column, group) for column in found.columns), strict=True)
    if base is None:
        base = 0 if 0 in lows else 1 if any(high == size for high, size in zip(highs, shape, strict=True)) else None
    found.base = base
    if base is None:
        found.notices.append("No index shows where the file counts from. For GenTen's files, give --index-base 0.")
    return found


def _expanded(header: _Header, shape: list[int], group: Group) -> Indexed:
    """Return the cells of a CP model."""
    (rank,) = header.integers(1, "the rank")
    header.expect(rank > 0, "a rank of 1 or more")
    weights, factors = header.values(rank), []
    for size in shape:
        header.expect(header.words("a factor")[0].lower() in ("matrix", "facmatrix"), "the word matrix")
        header.expect(header.shape() == [size, rank], f"the sizes {size} {rank}")
        factors.append(header.values(size * rank).reshape(size, rank))
    header.end()
    cell_bytes = (16 * len(shape) + 24) * max(group.allgather(group.node.n_procs)) / group.n_procs
    require_memory(math.prod(shape) * cell_bytes, f"{header.text.path}: this model's cells", "Give a sparse tensor.")
    first, stop = even_share(math.prod(shape), group)
    values = sum_of_products(factors, np.unravel_index(np.arange(first, stop), shape), weights)
    return nonzero_cells(str(header.text.path), "ktensor", values, first, shape, "C")


def read_matrix_market(text: Text, group: Group, n_threads: int) -> Indexed:
    """Collective."""
    banner = next(line for line in text.lines() if line.text.strip())
    _, _, form, field, symmetry, *_ = *banner.text.lower().split(), *[""] * 4
    if (
        form not in ("coordinate", "array")
        or field not in ("real", "double", "integer", "pattern")
        or symmetry not in _MIRRORS
    ):
        raise InputError(
            f"{text.path}:{banner.number}: {banner.text[:80]!r} is not a matrix that can be read. Give a coordinate "
            "or array matrix of real, integer or pattern values that is general, symmetric or skew-symmetric."
        )
    header, sign = _Header(text), _MIRRORS[symmetry]
    sizes = header.integers(2 + (form == "coordinate"), "the sizes")
    n_rows, n_columns = shape = sizes[:2]
    header.expect(not sign or n_rows == n_columns, "the sizes of a square matrix")
    if form == "coordinate":
        found = _entry_lines(header, "mtx", shape, sizes[2], field != "pattern", group, n_threads)
        found.base = 1
    elif not sign:
        first, values = _value_lines(header, n_rows * n_columns, group, n_threads)
        found = nonzero_cells(str(text.path), "mtx", values, first, shape, "F")
    else:  # the lower triangle by columns, which is the upper one by rows
        first, values = _value_lines(header, n_rows * (n_rows + sign) // 2, group, n_threads)
        held = np.flatnonzero(values)
        starts = np.array([0, *itertools.accumulate(range(n_rows - (sign < 0), 0, -1))])
        rows = np.searchsorted(starts, first + held, side="right") - 1
        found = Indexed(
            str(text.path), "mtx", [first + held - starts[rows] + rows + (sign < 0), rows], values[held], shape, 0
        )
    if sign:  # each mirror image follows its entry, so that the order is the same at any process count
        (rows, columns), place = found.columns, found.place
        kept = np.column_stack((np.ones(len(rows), bool), rows != columns))
        pairs = (rows, columns), (columns, rows), (found.values, sign * found.values)
        *found.columns, found.values = (np.column_stack(pair)[kept] for pair in pairs)
        found.place = place and (lambda row: place(int(np.flatnonzero(kept)[row]) // 2))
    return found
