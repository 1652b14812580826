"""The fits against their definitions, written out densely."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.solvers.completion.chains import solve_chain
from tests.helpers import spread
from tests.solvers.completion.planted import complete, ratings, weighted

SHAPE = (19, 14, 5)
COORDS, VALUES = ratings(SHAPE, 600)
FEW = {"iters": 3, "tol": 0}


def plain_sweeps(factors, coords, values, weights, reg, n_sweeps, has_biases=True):
    """Return the factors, biases and loss of ALS-WR."""
    factors, biases = [factor.copy() for factor in factors], [np.zeros(len(factor)) for factor in factors]
    modes, mean = range(len(factors)), np.average(values, weights=weights) * has_biases
    for mode in [*modes] * n_sweeps:
        z = np.prod([factors[m][coords[:, m]] for m in modes if m != mode], axis=0)
        z = np.c_[z, np.full(len(z), has_biases)]
        targets = values - mean - sum(biases[m][coords[:, m]] for m in modes if m != mode)
        error = 0
        for row in np.unique(coords[weights > 0, mode]):
            own, w = z[coords[:, mode] == row], weights[coords[:, mode] == row]
            t = targets[coords[:, mode] == row]
            x = np.linalg.solve(own.T * w @ own + reg * w.sum() * np.eye(z.shape[1]), own.T * w @ t)
            factors[mode][row], biases[mode][row], error = x[:-1], x[-1], error + w @ (t - own @ x) ** 2
    penalty = sum(weights @ ((factors[m] ** 2).sum(axis=1) + biases[m] ** 2)[coords[:, m]] for m in modes)
    return factors, biases, (error + reg * penalty) / weights.sum()


def start(shape):
    return [np.random.default_rng(size).normal(size=(size, 16)) for size in shape]


@pytest.mark.parametrize("linear_solver", ["auto", "cholesky", "lu", "qr", "cg"])
def test_each_linear_solver_gives_weighted_als_wr(linear_solver):
    weights = np.random.default_rng(1).uniform(0.1, 3, len(VALUES))
    tensor, steps = weighted(ht.SparseTensor(COORDS, VALUES), weights), 100 if linear_solver == "cg" else None
    model = complete(tensor, reg=0.1, init=start(SHAPE), linear_solver=linear_solver, cg_steps=steps, **FEW)
    factors, biases, loss = plain_sweeps(start(SHAPE), COORDS, VALUES, weights, 0.1, 3)
    for found, expected in zip(model.factors + model.parameters.biases, factors + biases, strict=True):
        assert_allclose(found, expected, atol=1e-6)
    assert model.loss == pytest.approx(loss, rel=1e-7)


def test_luals_weights_the_most_active_users_and_has_no_biases():
    coords, activity = COORDS[:, :2], np.bincount(COORDS[:, 0])
    weights = (activity - activity.min()) / np.ptp(activity)
    weights[np.argsort(-activity, kind="stable")[10:]] = 0
    model = complete(
        ht.SparseTensor(coords, VALUES), solver="luals", reg=0.1, keep_active=0.5, init=start(SHAPE[:2]), **FEW
    )
    factors, _, loss = plain_sweeps(start(SHAPE[:2]), coords, VALUES, weights[coords[:, 0]], 0.1, 3, has_biases=False)
    assert_allclose(model.factors[1], factors[1], atol=1e-8)
    assert model.loss == pytest.approx(loss)
    assert model.summary["partition"] == "modulo" and model.parameters.mean == 0
    dropped = np.flatnonzero(weights == 0)[0]
    assert model.predict([[dropped, 3]]) == model.predict([[99, 3]]) > VALUES.min()


def test_items_can_start_from_their_mean_rating():
    coords = np.argwhere(np.ones((6, 5)))
    model = complete(ht.SparseTensor(coords, coords[:, 1] + 1.0), no_biases=True, init="mean", reg=1e-3, iters=1)
    assert_allclose(model.factors[0][:, 0], 1, atol=0.01)
    assert_allclose(model.factors[1][:, 0], [1, 2, 3, 4, 5], rtol=0.01)


@pytest.mark.mpi
@pytest.mark.parametrize("reg", [0.1, None])
def test_both_partitions_agree(group, reg):
    expected = complete(ht.SparseTensor(COORDS, VALUES), reg=reg, **FEW).predict(COORDS)
    for grid in [None, f"1x{group.n_procs}"] + ["2x2"] * (group.n_procs == 4):
        model = complete(spread(COORDS, VALUES, SHAPE, group), reg=reg, partition="modulo", grid=grid, **FEW)
        assert_allclose(model.predict(COORDS), expected, atol=1e-8)


@given(st.integers(1, 7), st.integers(1, 3), st.booleans())
def test_a_chain_is_solved_and_sampled_as_one_dense_system(size, n, is_cycle):
    is_cycle, rng = is_cycle and size > 2, np.random.default_rng(size)
    roots, right, ties = rng.normal(size=(size, n, n + 1)), rng.normal(size=(size, n)), rng.uniform(0, 3, n)
    systems = roots @ roots.swapaxes(1, 2)
    steps = (np.eye(size) - np.roll(np.eye(size), 1, axis=1))[: size - (not is_cycle)]
    whole = np.kron(steps.T @ steps, np.diag(ties)) + np.einsum("ij,irs->irjs", np.eye(size), systems).reshape(
        size * n, -1
    )
    assert_allclose(whole @ solve_chain(systems, right, ties, is_cycle).ravel(), right.ravel(), atol=1e-7)
    units = np.eye(size * n).reshape(-1, size, n)
    draws = np.array([solve_chain(systems, 0 * right, ties, is_cycle, unit).ravel() for unit in units])
    assert_allclose(whole @ draws.T @ draws, np.eye(size * n), atol=1e-7)


def test_a_smoothed_mode_minimises_the_stated_loss():
    model = complete(ht.SparseTensor(COORDS, VALUES), reg=0.1, smooth=[2], smooth_reg=0.5, **FEW)
    rows = [model.parameters.rows(mode, slice(None)) for mode in range(3)]

    def loss(last):
        at = [own[COORDS[:, mode]] for mode, own in enumerate([*rows[:2], last])]
        errors = VALUES - VALUES.mean() - np.prod(at, axis=0)[:, :-1].sum(axis=1) - np.sum(at, axis=0)[:, -1]
        squares = np.square(at).mean(axis=1)
        squares[2, :-1] = np.minimum(squares[2], 3 * np.mean((at[2] - 1) ** 2, axis=0))[:-1]
        return np.mean(errors**2) + 0.1 * squares.sum() + 0.5 / 5 * np.sum(np.diff(last, axis=0) ** 2)

    assert model.loss == pytest.approx(loss(rows[2]))
    nudge = np.random.default_rng(0).normal(0, 1e-4, rows[2].shape)
    assert loss(rows[2] + nudge) == pytest.approx(loss(rows[2] - nudge), abs=1e-11)


def test_an_epoch_of_sgd_takes_one_implicit_step_an_entry():
    coords, values, (u, v) = np.array([[0, 0], [0, 1], [0, 0]]), np.array([1.0, 4.0, 2.0]), start((1, 2))
    model = complete(ht.SparseTensor(coords, values), solver="sgd", reg=0.1, step=0.2, init=[u, v], iters=1)
    user_bias, item_biases, ease = 0.0, np.zeros(2), 1 / values.std()
    for (_, item), value in zip(coords, values, strict=True):
        rate = 0.2 / (1 + 0.2 * (ease * (u[0] @ u[0] + v[item] @ v[item]) + 2))
        gain, decay = rate * (value - values.mean() - user_bias - item_biases[item] - u[0] @ v[item]), 0.1 * rate
        u[0], v[item] = ((a + ease * gain * b) / (1 + ease * decay) for a, b in ((u[0], v[item]), (v[item], u[0])))
        user_bias, item_biases[item] = (user_bias + gain) / (1 + decay), (item_biases[item] + gain) / (1 + decay)
    assert_allclose(np.vstack(model.factors), np.vstack((u, v)))
    assert_allclose(np.concatenate(model.parameters.biases), [user_bias, *item_biases])


@pytest.mark.mpi
def test_sgd_visits_every_entry_once_and_loses_no_step(group):
    """With tiny steps the order does not matter, so a stale row or a missed block would show."""
    shape = (150, 120)
    coords, values = ratings(shape, 20_000 * group.n_procs)
    options = {"solver": "sgd", "reg": 0, "step": 1e-7, "iters": 1}
    model, alone = (
        complete(spread(coords, values, shape, group), threads=2, **options),
        complete(ht.SparseTensor(coords, values), **options),
    )
    for found, expected in zip(model.parameters.biases, alone.parameters.biases, strict=True):
        assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_the_models_own_penalties_give_back_its_rows():
    """Fold-in and updates solve rows from what the model file keeps, in the data's units."""
    coords, values = ratings((60, 40), 1500, noise=0.5)
    tensor = weighted(ht.SparseTensor(coords, 50 * values), np.full(1500, 7.0))
    model, own = complete(tensor).parameters, coords[:, 0] == 5
    z, offset = model.query(0, [model.rows(1, coords[own, 1])])
    diagonal, pull = model.prior(0, np.array([5]), np.array([own.sum()]), np.array([7.0 * own.sum()]))
    row = np.linalg.solve(7 * z.T @ z + np.diag(diagonal[0]), 7 * z.T @ (50 * values[own] - offset) + pull)
    assert_allclose(z @ row, z @ model.rows(0, np.array([5]))[0], atol=0.5)
