"""What the defaults must achieve with no tuning."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from bench.ratings import load, score
from tests.helpers import DATA, needs_data
from tests.solvers.completion.planted import complete, divided, ratings, rmse, weighted


@pytest.mark.parametrize("level", [0, 0.6])
@pytest.mark.parametrize("options", [{}, {"rank": 5}])
def test_a_planted_tensor_is_recovered_from_one_per_cent(level, options):
    tensor, coords, values = divided((200, 150, 100), 30_000, rank=5, level=level)
    model, inside = ht.complete(tensor, threads=1, **options), np.abs(values - 3) < 8
    assert rmse(model, coords[inside], values[inside]) < 0.11
    assert model.summary["components"] == 5 and model.summary["noise"] == pytest.approx(0.1, rel=0.05)


def test_eight_modes():
    tensor, coords, values = divided((20, 15, 3, 3, 2, 2, 3, 2), 6000, rank=1, level=1.0)
    assert np.median(np.abs(complete(tensor).predict(coords) - values)) < 0.1


@pytest.mark.parametrize("solver", ["als", "gibbs", "sgd"])
def test_the_scales_of_values_and_weights_do_not_matter(solver):
    coords, values = ratings((40, 30, 4), 1200, noise=0.5)
    weights, options = np.random.default_rng(0).uniform(0, 2, 1200), {"solver": solver, "iters": 25, "tol": 0}
    model = complete(weighted(ht.SparseTensor(coords, values), weights), **options)
    scaled = complete(weighted(ht.SparseTensor(coords, 100 * values + 1e6), weights / 1000), **options)
    assert_allclose(scaled.predict(coords) - 1e6, 100 * model.predict(coords), atol=1e-4)


def test_a_context_of_noise_costs_almost_nothing():
    tensor, coords, values = divided((300, 200), 9000, rank=3, noise=0.8)
    noise = np.random.default_rng(1).integers(12, size=11_000)
    model = complete(ht.SparseTensor(np.c_[tensor.coords, noise[:9000]], tensor.values))
    assert rmse(model, np.c_[coords, noise[9000:]], values) < rmse(complete(tensor), coords, values) + 0.002


@pytest.mark.parametrize("options", [{}, {"solver": "gibbs", "iters": 60}, {"solver": "sgd"}])
def test_smoothing_helps_sparse_bins_and_fills_empty_ones(options):
    coords, values = ratings((60, 40), 5000, noise=0.5)
    bins = np.random.default_rng(1).integers(400, size=5000)
    bins[:3000][bins[:3000] == 100] = 101
    coords, values = np.c_[coords, bins], values + np.sin(bins * np.pi / 200)
    tensor = ht.SparseTensor(coords[:3000], values[:3000])
    model = complete(tensor, smooth=[2], **options)
    assert rmse(model, coords[3000:], values[3000:]) < 0.97 * rmse(
        complete(tensor, **options), coords[3000:], values[3000:]
    )
    assert model.parameters.biases[2][100] == pytest.approx(1, abs=0.25)


def test_gibbs_intervals_hold_and_its_model_does_not_grow(tmp_path):
    tensor, coords, values = divided((150, 100), 3000, noise=0.5)
    model = complete(tensor, solver="gibbs", out=tmp_path / "long.h5")
    means, deviations = ht.load(tmp_path / "long.h5").predict(coords, std=True)
    assert 0.87 < np.mean(np.abs(means - values) < 1.645 * deviations) < 0.93
    assert model.predict([[999, 0]], std=True)[1] > 1.2 * np.median(deviations)
    short = complete(tensor, solver="gibbs", iters=25)
    assert len(pickle.dumps(model.parameters)) == len(pickle.dumps(short.parameters))


def test_a_longer_gibbs_run_carries_on_from_a_shorter(tmp_path):
    tensor = ht.SparseTensor(*ratings((30, 20), 400))
    complete(tensor, solver="gibbs", iters=24, checkpoint=tmp_path)
    resumed, straight = (complete(tensor, solver="gibbs", iters=30, checkpoint=path) for path in (tmp_path, None))
    assert resumed.summary["resumed_from"] == 24 and resumed.summary["samples"] == 10
    np.testing.assert_array_equal(resumed.predict(tensor.coords, std=True), straight.predict(tensor.coords, std=True))


@needs_data
@pytest.mark.parametrize(
    "name, als, gibbs",
    [("ml-latest-small", 0.8434, 0.8350), ("MovieTweetings", 1.5310, 1.5300), ("Douban book", 0.7965, 0.7940)],
)
def test_public_data_is_predicted_as_well_as_by_a_tuned_peer(name, als, gibbs):
    columns = load(DATA, name)
    assert score(columns, "user,item")[0] <= als
    error, coverage = score(columns, "user,item", solver="gibbs")
    assert error <= gibbs and 0.87 <= coverage <= 0.93


@needs_data
def test_months_help_on_movielens_and_noise_does_no_harm():
    columns = load(DATA, "ml-latest-small")
    plain, months, noise = (score(columns, f"user,item{more}")[0] for more in ("", ",timestamp:month", ",noise"))
    assert months < plain and noise <= plain + 0.002


@needs_data
@pytest.mark.parametrize("options", [{}, {"solver": "sgd"}, {"model": "tt", "rank": 4, "iters": 20}])
def test_three_contexts_under_a_fixed_ridge_do_no_harm_on_depaulmovie(options):
    table = pd.read_csv(DATA / "depaulmovie" / "ratings.csv.gz", keep_default_na=False)
    train, test = table.drop(table.index[4::5]), table[4::5]
    without, with_contexts = (
        ht.complete(train, modes=modes, value="rating", reg=0.1, threads=1, **options).evaluate(test)["rmse"]
        for modes in ("user,item", "user,item,day,location,companion")
    )
    assert with_contexts <= 1.02 * without


@pytest.mark.parametrize(
    "options", [{}, {"no_biases": True}, {"nonneg": True}, {"model": "tt", "rank": 4, "iters": 20}]
)
def test_contexts_of_noise_under_a_fixed_ridge_keep_the_factors(options):
    coords, values = ratings((60, 40), 5000, noise=0.5)
    coords = np.c_[coords, np.random.default_rng(1).integers(3, size=(5000, 3))]
    without, with_contexts = (
        rmse(complete(ht.SparseTensor(own[:4000], values[:4000]), reg=0.1, **options), own[4000:], values[4000:])
        for own in (coords[:, :2], coords)
    )
    assert with_contexts <= 1.02 * without
