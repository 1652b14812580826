from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpc_tensor.entries import Entries
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.parallel import entries as module
from hpc_tensor.parallel.entries import merge_local_repeats, merge_repeats
from tests.helpers import spread

RULES = {"sum": sum, "mean": np.mean, "last": lambda values: values[-1]}


def as_dict(entries):
    cells = list(zip(*(column.tolist() for column in entries.columns), strict=True))
    assert len(set(cells)) == len(cells)
    return dict(zip(cells, entries.values.tolist(), strict=True))


def expected(coords, values, how):
    cells = defaultdict(list)
    for cell, value in zip(coords.tolist(), values, strict=True):
        cells[tuple(cell)].append(value)
    return pytest.approx({cell: RULES[how](found) for cell, found in cells.items()})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=30), st.sampled_from(list(RULES)))
def test_merging_matches_a_dictionary(cells, how):
    coords, values = np.array(cells, np.uint16).reshape(-1, 2), np.arange(len(cells)) / 3
    assert as_dict(merge_local_repeats(Entries(tuple(coords.T.copy()), values), how)) == expected(coords, values, how)


def test_cells_with_equal_hashes_stay_apart(monkeypatch):
    monkeypatch.setattr(module, "cell_hashes", lambda columns, salt: np.zeros(len(columns[0]), np.uint64))
    coords, values = np.random.default_rng(0).integers(3, size=(40, 2), dtype=np.uint16), np.arange(40.0)
    assert as_dict(merge_local_repeats(Entries(tuple(coords.T.copy()), values))) == expected(coords, values, "sum")


@pytest.mark.parametrize(("how", "value", "weight"), [("sum", 14, 1), ("mean", 3.5, 2), ("last", 4, 3)])
def test_weights_and_times_of_a_merged_cell(how, value, weight):
    extras = {"weight": np.array([1.0, 3.0]), "time": np.array([9, 5])}
    merged = merge_local_repeats(Entries((np.zeros(2, np.uint16),) * 2, np.array([2.0, 4.0]), extras), how)
    assert (merged.values.tolist(), merged.extras["weight"].tolist()) == ([value], [weight])
    assert merged.extras["time"].tolist() == [5 if how == "last" else 9]


@pytest.mark.mpi
@pytest.mark.parametrize("how", RULES)
def test_repeats_on_different_processes_are_merged(group, how):
    coords, values = np.random.default_rng(0).integers(4, size=(90, 3)), np.arange(90.0)
    merged, n_merged = merge_repeats(spread(coords, values, (4, 4, 4), group).entries, group, Threads(), how)
    shares = group.allgather(as_dict(merged))
    assert {cell: value for share in shares for cell, value in share.items()} == expected(coords, values, how)
    assert n_merged == 90 - sum(map(len, shares)) == 90 - len(np.unique(coords, axis=0))
