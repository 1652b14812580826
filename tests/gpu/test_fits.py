"""Whole fits with --device cuda, beside the same fits on the CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.parallel import exchange
from hpc_tensor.solvers.completion import gibbs
from tests.helpers import dense, random_entries, spread
from tests.solvers.contract import signal_at
from tests.solvers.test_implicit import genres

SHAPE = (30, 22, 5)
COMMON = {"rank": 10, "iters": 3, "tol": 0, "threads": 1, "dtype": "float64"}
RANKING = {"weighting": "log", "beta": 2, "reg": 1, "context_reg": 0.3}
FITS = {
    "cp": (ht.cp, {"reg": 0.01}),
    "ridge": (ht.complete, {"reg": 0.05, "init": "mean"}),
    "ridge by cg": (ht.complete, {"reg": 0.05, "linear_solver": "cg", "holdout": 0.2}),
    "learnt": (ht.complete, {"init": "random"}),
    "implicit": (ht.implicit, RANKING),
}
MORE_FITS = {
    "smooth": (ht.complete, {"init": "random", "smooth": 2}),
    "smooth with a ridge": (ht.complete, {"reg": 0.05, "init": "random", "smooth": 2}),
    "cp to a tolerance": (ht.cp, {"tol": 1e-5, "iters": 5, "accelerate": "none"}),
    "gibbs": (ht.complete, {"init": "random", "solver": "gibbs", "smooth": 2, "iters": 25}),
    "implicit exactly": (ht.implicit, RANKING | {"linear_solver": "cholesky", "holdout": 0.2}),
}


def planted():
    rng, (coords, _) = np.random.default_rng(0), random_entries(SHAPE, 700)
    rows = [rng.random((size, 2))[column] for size, column in zip(SHAPE, coords.T, strict=True)]
    return coords, 1 + 5 * np.prod(rows, axis=0).sum(axis=1) + rng.random(700) / 10, SHAPE


def fit(name, tensor=None, **changes):
    function, options = (FITS | MORE_FITS)[name]
    return function(ht.SparseTensor(*planted()) if tensor is None else tensor, **(COMMON | options | changes))


def assert_alike(model, expected, tolerance=1e-9):
    assert_allclose(*([record["loss"] for record in each.history] for each in (model, expected)), rtol=tolerance)
    wanted = expected.predict(planted()[0])
    assert_allclose(model.predict(planted()[0]), wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)


@pytest.mark.mpi
@pytest.mark.parametrize("name", FITS)
def test_a_fit_equals_the_cpus(cupy, group, name):
    model = fit(name, spread(*planted(), group), device="cuda")
    assert model.summary["device"] == "cuda"
    assert_alike(model, fit(name))


@pytest.mark.parametrize("name", MORE_FITS)
def test_further_fits_equal_the_cpus(cupy, name):
    assert_alike(fit(name, device="cuda"), fit(name))


def test_the_searches_for_a_start_and_for_settings_equal_the_cpus(cupy):
    coords, values, _ = planted()
    tiny, events = ht.SparseTensor(coords[:100] % (6, 5, 2), values[:100]), genres(50, 120, 2, 2000)[:, :2]
    found, expected = (ht.complete(tiny, **COMMON, init="search", device=device).loss for device in ("cuda", "cpu"))
    assert found == pytest.approx(expected, rel=1e-6)
    plays = ht.SparseTensor(events, np.ones(len(events)))
    found, expected = (ht.implicit(plays, **COMMON, device=device) for device in ("cuda", "cpu"))
    assert found.summary["validated"]
    assert found.loss == pytest.approx(expected.loss, rel=1e-9)


@pytest.mark.mpi
def test_cp_sends_only_the_rows_that_are_touched(cupy, group, monkeypatch):
    monkeypatch.setattr(exchange, "holds_whole_slab", lambda *_: False)
    assert_alike(fit("cp", spread(*planted(), group), device="cuda"), fit("cp"))


@pytest.mark.parametrize("name", ["cp", "ridge", "implicit"])
def test_a_fit_starts_from_arrays_on_the_gpu(cupy, name):
    start = [np.random.default_rng(0).random((size, 10)) for size in SHAPE]
    assert_alike(fit(name, device="cuda", init=list(map(cupy.asarray, start))), fit(name, init=start))


@pytest.mark.parametrize("name", ["cp", "learnt", "implicit"])
@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_devices(cupy, tmp_path, name, first, second):
    with pytest.raises(ht.Stopped):
        fit(name, device=first, checkpoint=tmp_path, progress=signal_at(2))
    resumed = fit(name, device=second, checkpoint=tmp_path)
    assert resumed.summary["resumed_from"] == 2
    assert_alike(resumed, fit(name))


@pytest.mark.parametrize("name", ["cp", "ridge", "ridge by cg", "implicit", "learnt", "gibbs"])
def test_the_host_does_not_wait_between_an_iterations_kernels(emulated, monkeypatch, name):
    wait_counts, iterations = [], []
    monkeypatch.setattr(emulated, "launches", SimpleNamespace(append=lambda _: wait_counts.append(emulated.waits)))
    monkeypatch.setattr(gibbs, "WARM_UP", 1)

    def end_iteration(_):
        iterations.append(wait_counts.copy())
        wait_counts.clear()

    changes = {"ridge by cg": {"holdout": None}, "gibbs": {"smooth": None, "iters": 3}}.get(name, {})
    fit(name, device="cuda", progress=end_iteration, **changes)
    assert len(iterations[-1]) >= len(SHAPE)
    assert iterations[-1][-1] == iterations[-1][0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("value", [7.0, 1e-30])
def test_cp_survives_singular_systems(cupy, dtype, value):
    model = ht.cp(np.full((3, 3, 2), value), 10, iters=8, tol=0, dtype=dtype, device="cuda")
    assert 0.998 < model.fit <= 1
    assert_allclose(model.predict(np.argwhere(np.ones((3, 3, 2)))), value, rtol=3e-3)


def test_half_precision_costs_little_fit(cupy, tmp_path):
    rng = np.random.default_rng(0)
    whole = np.einsum(
        "ir,jr,kr->ijk", *(rng.normal(size=(size, 10)) * (rng.random((size, 10)) < 0.4) for size in SHAPE)
    )
    whole *= 1 + rng.normal(0, 0.1, SHAPE)
    options = {"rank": 10, "iters": 12, "tol": 0}
    half, full = ht.cp(whole, **options, dtype="float16", device="cuda", checkpoint=tmp_path), ht.cp(whole, **options)
    cells = np.argwhere(np.ones(SHAPE))
    true_fit = 1 - np.linalg.norm(whole - dense(cells, half.predict(cells), SHAPE)) / np.linalg.norm(whole)
    assert [half.fit, true_fit] == pytest.approx([full.fit] * 2, abs=1e-3)
    assert ht.cp(whole, **options, dtype="float32", checkpoint=tmp_path).summary["resumed_from"] == 12


@pytest.mark.parametrize("name", ["ridge", "implicit"])
def test_half_precision_costs_little_loss(cupy, name):
    assert fit(name, device="cuda", dtype="float16").loss == pytest.approx(fit(name).loss, rel=2e-3)


@pytest.mark.parametrize("name", ["cp", "ridge", "implicit"])
def test_a_model_answers_alike_on_the_gpu(emulated, name):
    model, rows = fit(name), planted()[0]
    emulated.launches.clear()
    assert_allclose(model.predict(rows, device="cuda"), model.predict(rows), atol=1e-12)
    found, expected = (model.recommend_all(k=4, device=device) for device in ("cuda", "cpu"))
    assert_array_equal(found["item"], expected["item"])
    assert_allclose(found["score"], expected["score"], atol=1e-12)
    assert_allclose(model.recommend_all(k=4, device="cuda", dtype="float16")["score"], expected["score"], atol=0.01)
    assert set(emulated.launches) == {"predict", "choose_best"}
