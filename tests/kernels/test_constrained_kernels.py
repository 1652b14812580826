import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.kernels.cpu.coordinates import descend_rows
from hpc_tensor.kernels.cpu.memory import padded
from hpc_tensor.kernels.cpu.reweighted import modelled_copies
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.solvers.cp.smoothing import solve_smooth
from tests.helpers import dense, random_entries

quick = settings(max_examples=15, derandomize=True, deadline=None, database=None)


@quick
@given(st.integers(0, 150), st.integers(1, 11), st.sampled_from(["free", "nonneg"]), st.floats(0, 3))
def test_descent_ends_where_the_optimality_conditions_hold(n_rows, rank, rule, threshold):
    rng = np.random.default_rng(n_rows)
    design, (start, products) = rng.normal(size=(40, rank)), 5 * rng.normal(size=(2, n_rows, rank))
    gram, rows, scales = design.T @ design, padded(start, float), rng.uniform(1, 2, (2, rank))
    sums = descend_rows(rows, padded(products, float), gram, np.full(rank, threshold), scales, rule, 200, Threads())
    x = rows[:, :rank]
    pull = products * scales[1] - x @ gram
    assert_allclose(pull[x != 0], threshold * np.sign(x[x != 0]), atol=1e-8)
    assert ((np.abs(pull) if rule == "free" else pull)[x == 0] <= threshold + 1e-8).all()
    assert rule == "free" or (x >= 0).all()
    assert_allclose(sums, (x * products).sum(axis=0), atol=1e-9)


@quick
@given(st.integers(3, 12), st.booleans(), st.floats(0, 100))
def test_the_smooth_solve_equals_a_dense_one(size, is_cycle, tie):
    rng = np.random.default_rng(size)
    design, products = rng.normal(size=(9, 3)), rng.normal(size=(size, 3))
    steps = (np.eye(size) - np.roll(np.eye(size), 1, axis=0))[0 if is_cycle else 1 :]
    system = np.kron(np.eye(size), design.T @ design) + tie * np.kron(steps.T @ steps, np.eye(3))
    expected = np.linalg.solve(system, products.ravel()).reshape(size, 3)
    assert_allclose(solve_smooth(design.T @ design, products, tie, is_cycle), expected, atol=1e-10)


@pytest.mark.parametrize(("mode", "formula"), list(enumerate(["ijk,jr,kr->ir", "ijk,ir,kr->jr", "ijk,ir,jr->kr"])))
def test_reweighted_passes_match_their_dense_definitions_where_threads_share_a_row(mode, formula):
    shape, rng = (2, 230, 170), np.random.default_rng(0)
    coords, values = random_entries(shape, 70_000)
    factors, scales = [rng.random((size, 3)) for size in shape], rng.uniform(1, 3, 3)
    array, model = dense(coords, values, shape), np.einsum("r,ir,jr,kr->ijk", scales, *factors)
    stored, others = [padded(factor, float) for factor in factors], factors[:mode] + factors[mode + 1 :]
    out, errors = np.empty_like(stored[mode]), array - model
    with Threads(3) as threads:
        copy = modelled_copies(ht.SparseTensor(coords, values, shape).entries, shape, threads)[mode]
        copy.ratios(stored, scales, 0.1, out)
        assert_allclose(out[:, :3], np.einsum(formula, array / np.maximum(model, 0.1), *others))
        copy.clipped(stored, scales, 0.5, 0.2, out)
        capped = model + np.where(np.abs(errors) <= 0.5, errors, 0.2 * np.sign(errors))
        assert_allclose(out[:, :3], np.einsum(formula, capped * (array != 0), *others))
        copy.evaluate(stored, scales)
        far = copy.beyond(3)
    assert len(far) == np.sum((np.abs(errors) > 3) & (array != 0)) > 0
    assert_allclose([far.values, far.extras["model"]], [array[far.columns], model[far.columns]])
