from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import dense, random_entries, spread
from tests.solvers.contract import Contract


def whole(array):
    return np.argwhere(array), array[array != 0], array.shape


def reconstruct(model):
    return sum(
        weight * reduce(np.multiply.outer, [factor[:, r].astype(float) for factor in model.factors])
        for r, weight in enumerate(model.weights)
    )


class TestCP(Contract):
    function = "cp"

    def planted(self):
        rng = np.random.default_rng(0)
        factors = [rng.normal(size=(size, 3)) * (rng.random((size, 3)) < 0.6) for size in (17, 13, 11)]
        return whole(np.einsum("ir,jr,kr->ijk", *factors))

    def fit(self, tensor=None, **changes):
        return super().fit(tensor, **{"reg": 0.01, **changes})

    def converge(self, tensor):
        return self.fit(tensor, iters=200, tol=1e-10, reg=0)

    def check_recovery(self, model):
        assert model.summary["converged"]
        assert_allclose(reconstruct(model), dense(*self.planted()), atol=1e-5)


@pytest.mark.parametrize("accelerate", ["auto", "none"])
def test_one_start_seldom_ends_in_a_local_minimum(accelerate):
    """Plain sweeps from the same starts miss a component about one time in four."""
    tensor = ht.SparseTensor(*TestCP().planted())
    fits = [ht.cp(tensor, 3, seed=seed, accelerate=accelerate, threads=1).fit for seed in range(30)]
    assert np.sum(np.array(fits) > 0.999) >= 29


@pytest.mark.parametrize(("shape", "nnz"), [((40, 31, 23), 900), ((9, 300, 7, 2), 500), ((30, 20), 200)])
def test_ten_iterations_equal_pyttb(shape, nnz):
    import pyttb

    coords, values = random_entries(shape, nnz)
    start = [np.random.default_rng(size).random((size, 3)) for size in shape]
    theirs, _, output = pyttb.cp_als(
        pyttb.sptensor(coords, values[:, None], shape), 3, 0, 10, init=pyttb.ktensor(start), printitn=0
    )
    ours = ht.cp(ht.SparseTensor(coords, values, shape), 3, iters=10, tol=0, init=start)
    assert ours.fit == pytest.approx(output["fit"], abs=1e-8)
    assert_allclose(ours.weights, theirs.weights, atol=1e-8, rtol=0)
    assert_allclose(np.vstack(ours.factors), np.vstack(theirs.factor_matrices), atol=1e-8, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5)])
def test_the_reported_fit_and_loss_are_the_model_s(dtype, tolerance):
    entries = random_entries((12, 9, 7), 300)
    model = ht.cp(ht.SparseTensor(*entries, (12, 9, 7)), 4, iters=6, reg=0.3, dtype=dtype)
    array = dense(*entries, (12, 9, 7))
    error = np.linalg.norm(array - reconstruct(model))
    assert model.fit == pytest.approx(1 - error / np.linalg.norm(array), abs=tolerance)
    assert model.loss == pytest.approx(error**2 + 0.3 * model.weights @ model.weights, rel=tolerance)
    assert_allclose([np.linalg.norm(factor, axis=0) for factor in model.factors], 1, atol=tolerance)
    assert (np.diff(model.weights) <= 0).all() and model.factors[0].dtype == dtype


OUTER = reduce(np.multiply.outer, [np.array([0.1, 0.2, 0.3])] * 3)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("float32", 1e-3)])
@pytest.mark.parametrize(
    ("entries", "rank", "iters"),
    [
        pytest.param(([[0, 0, 0], [1, 1, 1]], [3, 4], (2, 2, 2)), 5, 50, id="rank above a mode"),
        pytest.param(whole(np.full((3, 3, 2), 7.0)), 3, 50, id="singular"),
        pytest.param(whole(OUTER), 1, 500, id="cancellation, long run"),
        pytest.param(whole(OUTER), 4, 500, id="too many components, long run"),
        pytest.param(whole(OUTER * 1e140), 3, 5, id="huge"),
        pytest.param(whole(OUTER * 1e-250), 3, 5, id="tiny"),
    ],
)
@pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
def test_degenerate_problems_fit_exactly(entries, rank, iters, dtype, tolerance):
    for seed in range(3):
        model = ht.cp(ht.SparseTensor(*entries), rank, iters=iters, tol=0, dtype=dtype, seed=seed)
        assert 1 - tolerance <= model.fit <= 1 and max(record["fit"] for record in model.history) <= 1
        assert all(factor.shape[1] == rank for factor in model.factors)
        assert_allclose(reconstruct(model), dense(*entries), atol=tolerance * np.max(entries[1]))


def test_empty_slices_keep_their_rows_and_predict_zero():
    model = ht.cp(ht.SparseTensor([[0, 0, 0], [3, 1, 1]], [3, 4]), 3)
    assert model.summary["norm"] == 5 and len(model.factors[0]) == 4
    assert_allclose(model.predict([[0, 0, 0], [1, 0, 0], [2, 1, 1], [3, 1, 1]]), [3, 0, 0, 4], atol=1e-6)


@pytest.mark.mpi
def test_duplicates_are_summed_before_the_norm(group):
    model = ht.cp(spread([[0, 0, 0], [1, 1, 1], [0, 0, 0]], [1, 4, 2], (2, 2, 2), group), 3)
    assert [model.summary[name] for name in ("nnz", "duplicates", "norm")] == [2, 1, 5]
    assert model.predict([[0, 0, 0]]) == pytest.approx(3)


@pytest.mark.mpi
@pytest.mark.parametrize("values", [[0, 0], [2, -2]])
def test_an_all_zero_tensor_is_refused(group, values):
    with pytest.raises(ht.InputError, match="every value is zero"):
        ht.cp(spread([[0, 0, 0], [0, 0, 0]], values, (2, 2, 2), group), 3)


def test_factors_that_cannot_be_held_are_refused_before_they_are_allocated():
    with pytest.raises(ht.InputError, match="would need"):
        ht.cp(ht.SparseTensor([[10**12, 0, 0]], [2]), 3)


@pytest.mark.parametrize("start", [[np.ones((2, 3))] * 2, [np.ones((2, 4))] * 3, [np.full((2, 3), np.nan)] * 3, 7])
def test_a_start_that_does_not_match_is_refused(start):
    with pytest.raises(ht.InputError, match="factors"):
        ht.cp(ht.SparseTensor([[1, 1, 1]], [2]), 3, init=start)
