from typing import ClassVar

import numpy as np
import pytest

import hpc_tensor as ht
from bench.planted import outer_sum
from tests.helpers import random_entries, spread
from tests.solvers.contract import Contract

SHAPE, RANK = (20, 15, 5), 9


def planted():
    rng, coords = np.random.default_rng(0), random_entries(SHAPE, 900)[0]
    array = outer_sum([rng.uniform(0.2, 2, (size, 2)) for size in SHAPE])
    return coords, array[tuple(coords.T)] + rng.normal(0, 0.02, len(coords)), SHAPE


class TestNonNegativeCompletion(Contract):
    function = "complete"
    options: ClassVar = {"rank": RANK, "nonneg": True, "reg": 0.002, "l1": "1=0.001", "init": "random"}
    tolerance = 1e-6

    def planted(self):
        return planted()

    def check_recovery(self, model):
        coords, values, _ = planted()
        assert np.std(model.predict(coords) - values) < 0.1 and min(map(np.min, model.factors)) >= 0


class TestMultiplicativeCompletion(TestNonNegativeCompletion):
    options: ClassVar = {"rank": RANK, "solver": "mu", "reg": 0.002, "no_biases": True, "init": "random"}


@pytest.mark.mpi
@pytest.mark.parametrize("smooth", [None, [2]])
def test_the_last_mode_ends_at_the_optimum_of_the_documented_loss(group, smooth):
    (coords, values, _), l1, ridges, tie = planted(), 0.05, np.array([0.01, 0.03, 0.01]), 0.25 * 900 / 5 * bool(smooth)
    how = {"reg": 0.01, "ridge": {1: 0.02}, "l1": l1, "nonneg": [0, 2], "smooth": smooth, "no_biases": True}
    model = ht.complete(spread(*planted(), group), RANK, iters=30, tol=0, init="random", threads=1, **how)
    rows, last = [factor[index] for factor, index in zip(model.factors, coords.T, strict=True)], model.factors[2]
    errors, steps = np.prod(rows, axis=0).sum(axis=1) - values, np.diff(last, axis=0)
    penalty = sum(l1 * np.abs(own).sum() + ridge * np.sum(own**2) for own, ridge in zip(rows, ridges, strict=True))
    savings = np.sum(rows[2] ** 2 - 3 * (rows[2] - 1) ** 2, axis=0).clip(0)  # of the context's columns about 1
    penalty -= 0.01 * savings.sum()
    assert model.loss == pytest.approx((errors @ errors + penalty + tie * np.sum(steps**2)) / len(values))

    pulls = np.where(savings > 0, 3 * (rows[2] - 1), rows[2])
    slope = -2 * tie * np.diff(steps, axis=0, prepend=0, append=0)
    np.add.at(slope, coords[:, 2], 2 * errors[:, None] * rows[0] * rows[1] + 2 * ridges[2] * pulls + l1)
    assert np.abs(slope[last > 0]).max() < 1 and slope.min() > -1  # the l1 term alone comes to about 9
    assert min(model.factors[0].min(), last.min()) == 0 and (model.factors[1] == 0).any()


def test_nonnegative_factors_work_with_learnt_penalties():
    coords, values, shape = planted()
    model = ht.complete(ht.SparseTensor(coords[:800], values[:800], shape), RANK, nonneg=True, init="random", iters=60)
    assert min(map(np.min, model.factors)) >= 0 and np.std(model.predict(coords[800:]) - values[800:]) < 0.15


@pytest.mark.parametrize(
    "options", [{"l1": 0.1}, {"nonneg": True, "solver": "sgd"}, {"nonneg": True, "linear_solver": "qr"}]
)
def test_constraints_that_do_not_apply_are_refused(options):
    with pytest.raises(ht.InputError, match="needs"):
        ht.complete(ht.SparseTensor(*planted()), RANK, **options)
