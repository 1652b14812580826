"""The row engine's own oracle, with the GPU's kernels under the engine."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpc_tensor.parallel import row_engine, row_placement
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.row_engine import Prior
from hpc_tensor.parallel.runtime import RuntimeOptions, open_backend, start
from tests.parallel.test_row_engine import Problem, check_every_term, whole

ON_GPU = RuntimeOptions(threads=2, device="cuda")


@pytest.fixture
def runtime(cupy, monkeypatch):
    from hpc_tensor.kernels.cuda import rows

    monkeypatch.setattr(rows, "LONG_ROW", 60)
    monkeypatch.setattr(rows, "SCRATCH_BYTES", 2**18)
    with start(Group(), ON_GPU) as started:
        yield started


@pytest.mark.parametrize(
    ("shape", "rank", "biases", "method", "shared", "dtype"),
    [
        ((9, 30, 5), 10, True, "cholesky", True, "float64"),
        ((9, 30, 5), 10, True, "cg", False, "float64"),
        ((9, 30, 5), 10, False, "cg", True, "float64"),
        ((9, 30), 1, False, "cholesky", False, "float64"),
        ((5, 30), 32, True, "cholesky", False, "float32"),
        ((4, 30), 70, False, "cg", True, "float64"),  # two packs a lane
        ((5, 30), 125, True, "cholesky", True, "float64"),  # too large for shared memory
    ],
)
def test_rows_match_the_definition(runtime, shape, rank, biases, method, shared, dtype):
    problem = Problem(shape, 200, rank, biases)
    check_every_term(problem, problem.engine(runtime, dtype), 0, method, shared, 1e-8 if dtype == "float64" else 1e-3)


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_half_precision_gathers_rounded_rows_and_sums_in_float32(cupy, method):
    problem = Problem((9, 30, 5), 200, 10)
    with start(Group(), ON_GPU, open_backend(Group(), "cuda", half=True)) as runtime:
        engine = problem.engine(runtime, "float32")
        for rows in problem.rows:
            rows[:, :10] = rows[:, :10].astype(np.float32).astype(np.float16)
        check_every_term(problem, engine, 0, method, False, 2e-5)


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_singular_systems_fit_their_entries(runtime, method):
    problem = Problem((20, 60, 5), 40, 10)
    engine, kept = problem.engine(runtime), np.bincount(problem.columns[0], minlength=20) < 6
    engine.solve(0, Prior(), method=method, steps=50, only=kept)
    x, (grams, rights) = whole(engine, 0), problem.equations(0)
    assert_array_equal(x[~kept], problem.rows[0][~kept])
    assert_allclose(np.einsum("kij,kj->ki", grams, x)[kept], rights[kept], atol=1e-6)


def test_draws_and_variances(runtime):
    problem = Problem((12, 30, 5), 200, 10)
    engine, noise = problem.engine(runtime), problem.rng.normal(size=(12, 11))
    grams, rights = problem.equations(0)
    systems = grams + np.diag([2.0] * 10 + [3.0])
    x = np.linalg.solve(systems, rights[..., None] + np.linalg.cholesky(systems) @ noise[..., None])[..., 0]
    out = {name: runtime.backend.zeros((12, 11)) for name in ("variances", "curvatures")}
    solved = engine.solve(0, Prior(2.0, 1.0, 3.0), noise=noise[engine.placement.owned[0]], **out)
    assert_allclose(whole(engine, 0), x, atol=1e-10)
    assert float(solved.error) == pytest.approx(problem.error(0, x))
    assert_allclose(whole(engine, 0, out["variances"]), np.einsum("kii->ki", np.linalg.inv(systems)))
    assert_allclose(whole(engine, 0, out["curvatures"]), np.einsum("kii->ki", grams))


@pytest.mark.mpi
@pytest.mark.parametrize("modulo", [False, True])
def test_split_rows_and_sums_on_several_processes(cupy, group, monkeypatch, modulo):
    monkeypatch.setattr(row_placement, "LONG_ROW", (40, 40))
    monkeypatch.setattr(row_engine, "ROUND_BYTES", 1)
    problem = Problem((40, 17, 4), 300, 10)
    with start(group, ON_GPU) as runtime:
        engine = problem.engine(runtime, grid=(1, group.n_procs, 1) if modulo else None)
        for mode, size in enumerate(problem.shape):
            check_every_term(problem, engine, mode, "cholesky", mode > 0, 1e-9)
            assert engine.error(mode, 2.5) == pytest.approx(problem.error(0, problem.rows[0], 2.5))
            weighted = (np.arange(size)[:, None] == problem.columns[mode]) * problem.weights
            expected = weighted @ problem.terms(mode)[0][:, :10]
            assert_allclose(whole(engine, mode, engine.sums(mode)), expected, atol=1e-9)
        for found, expected in zip(engine.normal_equations(1, 2.5), problem.equations(1, 2.5), strict=True):
            assert_allclose(found, expected, atol=1e-9)
        z, y = problem.terms(0)
        fitted = np.sum(z * problem.rows[0][problem.columns[0]], axis=1) + problem.values - y
        assert_allclose(engine.predict(), fitted[group.process :: group.n_procs], atol=1e-8)
