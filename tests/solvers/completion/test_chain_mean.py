"""A Gibbs model predicts the mean of its chain's predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.solvers.completion import gibbs
from tests.helpers import DATA, needs_data, spread
from tests.solvers.completion.planted import complete, divided, ratings, rmse


@pytest.fixture
def chain_errors(monkeypatch):
    """The held-out RMSE of the exact mean of the next chain's predictions, by iteration."""
    errors, step, sums = {}, gibbs.Gibbs.step, [0.0, 0.0]

    def record_step(self, iteration):
        loss, problem = step(self, iteration), self.problem
        if iteration >= gibbs.WARM_UP:
            rows = np.array([self.rows.whole(mode)[column] for mode, column in enumerate(problem.test.entries.columns)])
            weight = iteration - gibbs.WARM_UP or 50
            sums[0] += weight * (rows[..., :-1].prod(axis=0).sum(axis=1) + rows[..., -1].sum(axis=0))
            sums[1] += weight
            means = np.clip(problem.mean + problem.unit * sums[0] / sums[1], problem.low, problem.high)
            errors[iteration] = np.sqrt(np.mean((means - problem.test.values) ** 2))
        return loss

    monkeypatch.setattr(gibbs.Gibbs, "step", record_step)
    return errors


@pytest.mark.parametrize("shape", [(40, 30), (30, 20, 4)])
def test_the_model_has_the_error_of_the_chains_mean(shape, chain_errors):
    model = complete(ht.SparseTensor(*ratings(shape, 1500, 4, 0.5)), solver="gibbs", iters=150, holdout=0.3)
    assert model.summary["holdout"]["rmse"] == pytest.approx(chain_errors[150], abs=0.005)
    assert model.rank == (16 if len(shape) == 2 else 64)


@needs_data
def test_a_longer_chain_is_better_on_depaulmovie(chain_errors):
    options = {"modes": "user,item,day,location,companion", "value": "rating", "holdout": 0.2, "threads": 1}
    model = ht.complete(DATA / "depaulmovie" / "ratings.csv.gz", solver="gibbs", iters=400, **options)
    errors = [model.history[29]["holdout_rmse"], model.history[99]["holdout_rmse"], model.summary["holdout"]["rmse"]]
    assert_allclose(errors, [chain_errors[30], chain_errors[100], chain_errors[400]], atol=0.005)
    assert errors == sorted(errors, reverse=True)


@pytest.mark.mpi
def test_compression_depends_on_neither_the_process_count_nor_a_resume(group, shared_path):
    data, options = (*ratings((30, 20, 4), 800), (30, 20, 4)), {"solver": "gibbs", "init": "random", "holdout": 0.2}
    complete(spread(*data, group), iters=37, checkpoint=shared_path, **options)
    found = complete(spread(*data, group), iters=45, checkpoint=shared_path, **options)
    expected = complete(ht.SparseTensor(*data), iters=45, **options)
    assert_allclose(found.predict(data[0], std=True), expected.predict(data[0], std=True), atol=1e-6)
    assert found.history[-1]["holdout_rmse"] == pytest.approx(expected.history[-1]["holdout_rmse"])


def test_lists_updates_and_deviations_agree_with_the_predictions():
    tensor, coords, values = divided((40, 30, 4), 3000, noise=0.5)
    is_new = tensor.coords[:, 0] >= 36
    model = complete(ht.SparseTensor(tensor.coords[~is_new], tensor.values[~is_new]), solver="gibbs", iters=100)
    ranked = model.recommend(3, context={model.schema.axes[2].name: 1}, include_seen=True)
    assert_allclose(ranked.scores, model.predict([[3, item, 1] for item in ranked.ids]))
    known, new = coords[:, 0] < 36, coords[:, 0] >= 36
    means, deviations = model.predict(coords[known], std=True)
    assert 0.86 < np.mean(np.abs(means - values[known]) < 1.645 * deviations) < 0.94
    model.update(tensor.coords[is_new], tensor.values[is_new])
    assert rmse(model, coords[new], values[new]) < 1.2 * rmse(model, coords[known], values[known])


def test_a_widened_model_starts_a_fit_of_the_same_rank():
    coords, values = ratings((30, 20, 3), 1500, noise=0.1)
    tensor = ht.SparseTensor(coords, values)
    model = complete(tensor, solver="gibbs", rank=4, iters=30)
    warm, cold = (complete(tensor, rank=4, iters=2, init=init) for init in (model, "random"))
    assert (model.rank, warm.rank) == (16, 4)
    assert rmse(warm, coords, values) < 0.5 * rmse(cold, coords, values)
