"""Constraints, losses, acceleration, starts and sampling: the contract for each, and what each is for."""

import csv
import itertools
from typing import ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from bench.planted import collinear, corrupted, match, noisy, outer_sum
from hpc_tensor.solvers.cp.sketches import _heavy_cells
from tests.helpers import DATA, needs_data, spread
from tests.solvers.contract import Contract, signal_at
from tests.solvers.test_cp_als import reconstruct, whole

SHAPE = (17, 13, 11)


def positive_factors():
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 3, (size, 3)) * (rng.random((size, 3)) < 0.6) for size in SHAPE]


def noisy_positive():
    return noisy(outer_sum(positive_factors()), 0.3, np.random.default_rng(1))


def losses(model):
    return np.array([record["loss"] for record in model.history])


class Method(Contract):
    function = "cp"
    tolerance = 1e-7

    def planted(self):
        array = outer_sum(positive_factors())
        return whole(array * np.random.default_rng(1).uniform(0.9, 1.1, SHAPE))

    def check_recovery(self, model):
        assert model.summary["converged"] and match(model, positive_factors()) > 0.95


class TestHALS(Method):
    options: ClassVar = {"rank": 3, "nonneg": True, "accelerate": "momentum"}


class TestMultiplicative(Method):
    options: ClassVar = {"rank": 3, "solver": "mu"}


class TestPenalties(Method):
    options: ClassVar = {"rank": 3, "nonneg": [1], "l1": {0: 0.1}, "ridge": 0.01, "smooth": "2,3", "smooth_reg": 0.005}


class TestPoisson(Method):
    options: ClassVar = {"rank": 3, "loss": "poisson", "inner_iters": 3, "accelerate": "momentum"}


class TestHuber(Method):
    options: ClassVar = {"rank": 3, "loss": "huber", "accelerate": "momentum"}


class TestLineSearch(Method):
    options: ClassVar = {"rank": 3, "accelerate": "line-search"}


class TestStartsWithAnderson(Method):
    options: ClassVar = {"rank": 3, "starts": 2, "accelerate": "anderson"}


class TestSampled(Method):
    options: ClassVar = {"rank": 3, "solver": "sampled", "samples": 80}


class TestSketch(Method):
    options: ClassVar = {"rank": 3, "solver": "sketch", "samples": 256}


def penalised_loss(array, weights, factors, l1, ridge, tie):
    """The documented loss, with `l1` on the first mode, `ridge` on two and `tie` on the last."""
    lengths = [np.linalg.norm(factor, axis=0) for factor in factors]
    units, weights = [a / n for a, n in zip(factors, lengths, strict=True)], weights * np.prod(lengths, axis=0)
    error = np.sum((array - np.einsum("r,ir,jr,kr->ijk", weights, *units)) ** 2)
    rough = weights**2 @ np.sum(np.diff(units[2], axis=0) ** 2, axis=0)
    return (
        error + l1 * weights @ np.abs(units[0]).sum(axis=0) + 2 * np.sqrt(np.prod(ridge)) * weights.sum() + tie * rough
    )


@pytest.mark.parametrize("how", [{}, {"nonneg": True}, {"solver": "mu"}])
def test_a_penalised_fit_ends_at_a_minimum_of_the_documented_loss(how):
    array, penalties = noisy_positive(), {"l1": "1=3", "ridge": [0.5, 2, 0], "smooth": 2, "smooth_reg": 0.3}
    model = ht.cp(ht.SparseTensor(array), 3, iters=300, tol=1e-11, **penalties, **how)
    assert model.loss == pytest.approx(penalised_loss(array, model.weights, model.factors, 3, (0.5, 2), 0.3))
    assert (np.diff(losses(model)) <= 1e-9 * model.loss).all()
    assert (model.factors[0] < 1e-8).mean() > 0.25
    for mode, row, step in itertools.product(range(3), range(11), (-1e-3, 1e-3)):
        moved = [factor.copy() for factor in model.factors]
        moved[mode][row, 0] = max(moved[mode][row, 0] + step, 0 if how else -np.inf)
        assert penalised_loss(array, model.weights, moved, 3, (0.5, 2), 0.3) > model.loss * (1 - 1e-8)


def test_only_the_named_modes_are_kept_from_going_negative():
    model = ht.cp(ht.SparseTensor(noisy_positive()), 3, nonneg_modes="1,mode3")
    assert [factor.min() >= 0 for factor in model.factors] == [True, False, True]


def test_nonnegative_cp_reaches_the_fit_of_tensorly():
    from tensorly import cp_to_tensor
    from tensorly.decomposition import non_negative_parafac_hals

    array = noisy_positive()
    theirs = cp_to_tensor(non_negative_parafac_hals(array, 3, 20, init="random", random_state=0))
    ours = ht.cp(ht.SparseTensor(array), 3, nonneg=True)
    assert ours.fit > 1 - np.linalg.norm(array - theirs) / np.linalg.norm(array) - 0.001
    assert ours.fit == pytest.approx(1 - np.linalg.norm(array - reconstruct(ours)) / np.linalg.norm(array))


@needs_data
def test_the_amino_acids_have_nonnegative_spectra():
    assert ht.cp(DATA / "formats/genten/aminoacid_data.txt.gz", 3, nonneg=True).fit > 0.974


def test_data_that_no_nonnegative_model_helps_gives_zero_and_says_so():
    model = ht.cp(ht.SparseTensor(-outer_sum(positive_factors())), 3, nonneg=True)
    assert model.fit == pytest.approx(0) and "3 of the 3 components have no weight" in model.summary["notices"][0]


@pytest.mark.mpi
def test_smoothing_fills_an_empty_bin(group):
    array = np.ones((4, 3, 5)) * (np.arange(5) != 2)
    model = ht.cp(spread(*whole(array), group), 3, smooth=[2], smooth_reg=100)
    assert model.summary["nnz"] == 48 and model.predict([[0, 0, 2]]) == pytest.approx(0.8, abs=0.02)


def test_poisson_reaches_the_likelihood_of_pyttb():
    import pyttb

    counts = np.random.default_rng(0).poisson(outer_sum(positive_factors())).astype(float)
    start = pyttb.ktensor([np.random.default_rng(size).random((size, 3)) for size in SHAPE])
    theirs = pyttb.cp_apr(pyttb.tensor(counts), 3, init=start, printitn=0, maxiters=30)[2]["obj"]
    model = ht.cp(ht.SparseTensor(counts), 3, loss="poisson")
    rates, seen = reconstruct(model), counts > 0
    assert model.summary["log_likelihood"] == pytest.approx(counts[seen] @ np.log(rates[seen]) - rates.sum())
    assert model.summary["log_likelihood"] > theirs - 1e-5 * abs(theirs)
    assert model.fit == pytest.approx(1 - np.linalg.norm(counts - rates) / np.linalg.norm(counts))


@pytest.mark.mpi
def test_poisson_refuses_a_negative_count_on_every_process(group):
    with pytest.raises(ht.InputError, match="has the value -2"):
        ht.cp(spread([[0, 0, 0], [1, 1, 1]], [1, -2], (2, 2, 2), group), 3, loss="poisson")


@pytest.mark.mpi
def test_huber_recovers_what_squared_loss_cannot_and_lists_the_outliers(group, shared_path):
    rng = np.random.default_rng(0)
    factors = [rng.normal(size=(size, 3)) for size in SHAPE]
    array, wrong = corrupted(noisy(outer_sum(factors), 0.02, rng), 0.02, 20, rng)
    tensor, path = spread(*whole(array), group), shared_path / "outliers.csv"
    model = ht.cp(tensor, 3, loss="huber", outliers=path)
    assert match(model, factors) > 0.99 and match(ht.cp(tensor, 3), factors) < 0.9
    errors, delta = np.abs(array - reconstruct(model)), model.summary["huber_delta"]
    assert model.loss == pytest.approx(np.where(errors < delta, errors**2, 2 * delta * errors - delta**2).sum())

    header, *rows = csv.reader(path.read_text().splitlines())
    assert header == ["mode1", "mode2", "mode3", "value", "fitted", "residual"]
    table = np.array(rows, float)
    cells = tuple(table[:, :3].astype(int).T)
    assert wrong[cells].sum() == wrong.sum() >= len(rows) - 2 and model.summary["outliers"] == len(rows)
    assert_allclose(table[:, 3:5].T, [array[cells], reconstruct(model)[cells]], atol=1e-9)
    assert (np.diff(np.abs(table[:, 5])) <= 0).all()


def test_the_list_of_outliers_never_replaces_the_data(tmp_path):
    (path := tmp_path / "data.csv").write_text("a,b,v\nx,y,1\nz,w,2\n")
    with pytest.raises(ht.InputError, match="also an input"):
        ht.cp(path, 3, modes="a,b", value="v", loss="huber", outliers=path)


@pytest.mark.parametrize("scale", [1e-140, 1e140])
@pytest.mark.parametrize("how", [{"solver": "mu"}, {"nonneg": True}, {"loss": "poisson"}, {"loss": "huber"}])
@pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
def test_the_units_of_the_values_do_not_matter(how, scale):
    array = np.abs(noisy_positive())
    plain, scaled = (ht.cp(ht.SparseTensor(array * by), 3, iters=8, **how) for by in (1, scale))
    assert_allclose(scaled.weights, plain.weights * scale, rtol=1e-5)


def swamp(seed=0):
    rng = np.random.default_rng(seed)
    return ht.SparseTensor(noisy(outer_sum(collinear(SHAPE, 3, 0.9, rng)), 0.01, rng))


@pytest.mark.parametrize("accelerate", ["auto", "line-search", "momentum", "anderson"])
def test_acceleration_crosses_a_swamp_in_a_third_of_the_iterations_and_never_loses(accelerate):
    plain = ht.cp(swamp(), 3, iters=150, tol=0)
    fast = ht.cp(swamp(), 3, iters=50, tol=1e-12, accelerate=accelerate)
    assert fast.fit > plain.fit and (np.diff(losses(fast)) <= 1e-12).all()


@pytest.mark.parametrize("how", [{}, {"accelerate": "anderson", "starts": 3}, {"nonneg": True}, {"loss": "huber"}])
def test_a_loss_that_underflows_changes_no_decision(how):
    usual, tiny = (ht.cp(ht.SparseTensor(noisy_positive() * by), 3, **how) for by in (2.0**-40, 2.0**-800))
    assert tiny.summary["loss"] == 0 and len(tiny.history) == len(usual.history)
    assert tiny.fit == pytest.approx(usual.fit, abs=1e-12)


def test_more_samples_than_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr("hpc_tensor.limits.memory_bytes", lambda: 10**9)
    with pytest.raises(ht.InputError, match="Lower --samples"):
        ht.cp(ht.SparseTensor(noisy_positive()), 3, solver="sampled", samples=2**24)


def test_auto_is_plain_als_without_a_tolerance_or_from_a_given_start():
    for how in {"tol": 0}, {"init": positive_factors()}:
        auto, plain = (ht.cp(swamp(), 3, iters=12, accelerate=name, **how) for name in ("auto", "none"))
        assert list(losses(auto)) == list(losses(plain))


def test_the_default_resumes_in_the_middle_of_its_momentum(tmp_path):
    with pytest.raises(ht.Stopped):
        ht.cp(swamp(), 3, checkpoint=tmp_path, progress=signal_at(12))
    resumed = ht.cp(swamp(), 3, checkpoint=tmp_path)
    assert list(losses(resumed)) == list(losses(ht.cp(swamp(), 3))) and resumed.summary["acceleration"]["kept"] > 12


def test_starts_keep_the_best_and_say_whether_they_agree():
    noise = ht.SparseTensor(np.random.default_rng(0).normal(size=SHAPE))
    model, first = ht.cp(noise, 3, starts=5, seed=2), ht.cp(noise, 3, seed=2)
    assert model.summary["starts"]["losses"][0] == first.loss > model.loss == min(model.summary["starts"]["losses"])
    assert model.loss == pytest.approx(np.sum((noise.values - model.predict(noise.coords)) ** 2))
    assert model.summary["stability"] < 0.7 and "different components" in model.summary["notices"][-1]
    agreed = ht.cp(ht.SparseTensor(noisy_positive()), 3, starts=3).summary
    assert agreed["stability"] > 0.99 and not agreed["notices"]


def test_components_that_diverge_and_cancel_are_named():
    a, b = np.eye(2)
    array = outer_sum(
        [np.stack(columns, axis=1) for columns in ((a, a, b), (a, b, a), (b, a, a))]
    )  # has no best rank 2
    assert "Components 1 and 2 diverge" in ht.cp(ht.SparseTensor(array), 2, iters=300).summary["notices"][0]


@pytest.mark.parametrize("solver", ["sampled", "sketch"])
def test_shrunken_problems_solve_low_rank_data_and_the_fit_is_exact(solver):
    array = outer_sum(positive_factors())
    model = ht.cp(ht.SparseTensor(array), 3, solver=solver, samples=100, iters=7, tol=0)
    assert (
        model.summary["randomised_iterations"] >= 2 and model.fit > ht.cp(ht.SparseTensor(array), 3, iters=7, tol=0).fit
    )
    assert model.fit == pytest.approx(1 - np.linalg.norm(array - reconstruct(model)) / np.linalg.norm(array), abs=1e-7)


def test_too_small_a_sample_falls_back_on_exact_iterations():
    tensor = ht.SparseTensor(noisy_positive())
    model = ht.cp(tensor, 3, solver="sampled", samples=2)
    assert model.fit == pytest.approx(ht.cp(tensor, 3, accelerate="none").fit)
    assert "every iteration was exact" in model.summary["notices"][0]


def test_heavy_cells_are_exactly_those_above_the_threshold():
    chances = [np.random.default_rng(size).dirichlet(np.full(size, 0.3)) for size in SHAPE]
    table, (cells, mass) = outer_sum([own[:, None] for own in chances]), _heavy_cells(chances, 0.002)
    assert sorted(zip(*cells, strict=True)) == sorted(map(tuple, np.argwhere(table >= 0.002)))
    assert mass == pytest.approx(table[table >= 0.002].sum()) and mass > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": "-1"}, "--l1 is"),
        ({"ridge": "1,2"}, "--ridge is"),
        ({"l1": "nothing=1"}, "no mode 'nothing'"),
        ({"loss": "poisson", "l1": 1}, "--l1 does not go with --loss poisson"),
        ({"solver": "sketch", "nonneg": True}, "--nonneg does not go"),
        ({"solver": "mu", "nonneg": [0]}, "--nonneg-modes does not go"),
        ({"outliers": "x.csv"}, "needs --loss huber"),
        ({"loss": "huber", "outliers": "x.h5"}, "must end in .csv"),
        ({"samples": 5}, "--samples needs"),
        ({"smooth_reg": 1}, "--smooth-reg needs"),
    ],
)
def test_options_that_do_not_apply_are_refused(options, message):
    with pytest.raises(ht.InputError, match=message):
        ht.cp(swamp(), 3, **options)
