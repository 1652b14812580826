"""Each kernel, through its own launch code, against a dense oracle."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.kernels.cuda import programs
from hpc_tensor.kernels.cuda.devices import open_gpu
from tests.helpers import dense, random_entries

ROUNDING = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-5}  # half precision is exact for halves


def check_mttkrp(cupy, coords, values, shape, rank, dtype):
    rng = np.random.default_rng(1)
    factors = [rng.normal(size=(size, rank)).astype(dtype) for size in shape]
    tensor, whole = ht.SparseTensor(cupy.asarray(coords), cupy.asarray(values), shape), dense(coords, values, shape)
    for mode in range(len(shape)):
        others = [item for n, factor in enumerate(factors) if n != mode for item in (factor.astype(float), [n, 9])]
        expected = np.einsum(whole, range(len(shape)), *others, [mode, 9])
        found = ht.mttkrp(tensor, list(map(cupy.asarray, factors)), mode)
        assert isinstance(found, cupy.ndarray) and found.dtype == np.promote_types(dtype, np.float32)
        assert_allclose(found.get(), expected, atol=ROUNDING[dtype] * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "rank", "dtype"),
    [
        ((40, 9, 3), 32, "float32"),
        ((40, 9, 3), 32, "float16"),
        ((70, 11), 150, "float64"),
        ((3, 2, 2, 3, 2, 2, 2, 4), 1, "float32"),
    ],
)
def test_mttkrp_matches_its_definition(cupy, shape, rank, dtype):
    check_mttkrp(cupy, *random_entries(shape, 603), shape, rank, dtype)


@given(lengths=st.lists(st.sampled_from([0, 1, 2, 127, 128, 129, 300]), min_size=1, max_size=8))
def test_mttkrp_joins_rows_wherever_the_spans_cut_them(cupy, lengths):
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    coords = np.column_stack([rows, rng.integers(0, (5, 4), (len(rows), 2))])
    check_mttkrp(cupy, coords, rng.normal(size=len(rows)), (len(lengths), 5, 4), 10, "float64")


def test_mttkrp_sums_a_row_over_several_levels_of_seams(cupy):
    rng, nnz = np.random.default_rng(0), 3 * programs.SPAN**2
    coords = (rng.random((nnz, 3)) ** 4 * (3, 50, 7)).astype(int)
    check_mttkrp(cupy, coords, rng.normal(size=nnz), (3, 50, 7), 10, "float64")


def test_mttkrp_refuses_factors_on_both_sides_or_not_finite(cupy):
    tensor, ones = ht.SparseTensor([[0, 1]], [1.0]), [np.ones((1, 2)), cupy.asarray(np.ones((2, 2)))]
    with pytest.raises(ht.InputError, match="different devices"):
        ht.mttkrp(tensor, ones, 0)
    with pytest.raises(ht.InputError, match="NaN"):
        ht.mttkrp(tensor, [ones[1][:1], ones[1] * np.nan], 0)


@pytest.mark.parametrize(("rank", "half"), [(5, False), (40, True)])
def test_a_transform_returns_the_gram_matrix_of_the_rows_that_it_leaves(cupy, monkeypatch, rank, half):
    from hpc_tensor.kernels.cuda import dense

    monkeypatch.setattr(dense, "BLOCK_ELEMENTS", 48 * 300)
    rng, backend = np.random.default_rng(0), open_gpu(None, half)
    rows, matrix = rng.normal(size=(333, rank)), rng.normal(size=(rank, rank))
    stored = backend.padded(rows, np.float32)
    gram = backend.transform_rows(stored, matrix, Threads(1), is_last=True).get()
    left = stored.get()[:, :rank].astype(float)
    assert_allclose(left, rows @ matrix, rtol=2**-11 * half, atol=1e-4)
    assert half == np.array_equal(left, left.astype(np.float16))
    assert_allclose(gram, left.T @ left, atol=1e-5 * gram.max())


@pytest.mark.parametrize(("order", "n_independent"), [(1, 1), (2, 0), (7, 7), (12, 3), (17, 16), (65, 65)])
def test_eigenvectors_are_orthonormal_and_rebuild_the_matrix(backend, order, n_independent):
    root = np.random.default_rng(0).normal(size=(order, n_independent)) * np.logspace(0, -4, n_independent)
    matrix = root @ root.T
    values, vectors = (part.get() for part in backend.eigh(backend.array(matrix)))
    assert_allclose(np.sort(values), np.linalg.eigvalsh(matrix), atol=1e-14 * matrix.trace())
    assert_allclose(vectors.T @ vectors, np.eye(order), atol=1e-13)
    assert_allclose(vectors * values @ vectors.T, matrix, atol=1e-14 * matrix.trace())


@pytest.mark.parametrize(("n_items", "k", "half"), [(5, 5, False), (1300, 12, False), (300, 4, True)])
def test_top_k_matches_a_stable_sort(cupy, monkeypatch, n_items, k, half):
    """Small whole numbers score exactly, and tie often."""
    from hpc_tensor.kernels.cuda import serving

    monkeypatch.setattr(serving, "SCORE_BYTES", 4 * 1304 * 8)
    rng = np.random.default_rng(0)
    items, queries = rng.integers(-2, 3, (n_items, 13)) * 2.0**20, rng.integers(-2, 3, (7, 13)) * 1.0
    items[n_items // 2 :: 256] = items[0] = 2.0**21 * np.sign(queries[1])  # several winners in one thread's stripe
    seen = [rng.choice(n_items, size, replace=False) for size in (0, 0, 1, 2, 3, 4, 5)]
    starts = np.cumsum([0, *map(len, seen)])
    top, best = open_gpu(None, half).search(items)(queries, k, starts, np.concatenate(seen))
    scores = queries @ items.T
    for row, barred in zip(scores, seen, strict=True):
        row[barred] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    assert_array_equal(best, np.take_along_axis(scores, order, 1))
    assert_array_equal(top, np.where(best > -np.inf, order, -1))


def test_products_match_their_definition(backend):
    rng, shape = np.random.default_rng(0), (9, 5, 4)
    factors, weights = [rng.normal(size=(size, 10)) for size in shape], rng.normal(size=10)
    cells = tuple(random_entries(shape, 77)[0].T)
    expected = np.einsum("ir,jr,kr,r->ijk", *factors, weights)[cells]
    assert_allclose(backend.products(factors, weights)(cells), expected, atol=1e-12)
