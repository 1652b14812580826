"""Awkward input, and options that do not go together."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import cli_json, refusal
from tests.solvers.completion.planted import complete, ratings, rmse, weighted

METHODS = [{}, {"reg": 0}, {"solver": "gibbs", "iters": 60}, {"solver": "sgd"}, {"solver": "luals"}]
TEA = "user,item,rating\nann,tea,5\nbob,tea,5\ncy,tea,4\nann,jam,1\nbob,jam,2\ncy,jam,1\nbob,rye,3\n"
COLUMNS = {"modes": "user,item", "value": "rating"}


def table(folder, text):
    (folder / "ratings.csv").write_text(text)
    return folder / "ratings.csv"


@pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
@pytest.mark.parametrize("options", METHODS)
class TestEveryMethod:
    def test_a_repeated_rating_is_never_summed(self, options, tmp_path):
        model = complete(table(tmp_path, "user,item,rating\nann,tea,2\nann,tea,4\n"), **COLUMNS, **options)
        assert model.predict([["ann", "tea"]]) == pytest.approx(3, abs=0.4)

    @pytest.mark.parametrize("value", [7, 0])
    def test_constant_ratings_and_a_long_run(self, options, value):
        coords = np.argwhere(np.ones((3, 3, 2)))
        model = complete(ht.SparseTensor(coords, np.full(18, value)), **options | {"iters": 150, "tol": 0})
        assert np.isfinite(np.vstack(model.factors)).all()
        assert_allclose(model.predict(coords), value)

    def test_an_empty_slice_predicts_as_an_unknown_id(self, options):
        model = complete(ht.SparseTensor([[0, 0, 0], [3, 1, 2]], [3, 4]), **options)
        assert model.shape == (4, 2, 3)
        assert_allclose(model.predict([[1, 0, 0], [0, 0, 1]]), model.predict([[9, 0, 0], [0, 0, 9]]))

    def test_unused_indices_change_nothing(self, options):
        (coords, values), options = ratings((12, 9), 150), options | {"iters": 22}
        close, far = (complete(ht.SparseTensor(coords * [gap, 1], values), **options) for gap in (1, 1000))
        asked = {"std": options.get("solver") == "gibbs"}
        assert_allclose(far.predict([[5000, 2], [5001, 2]], **asked), close.predict([[5, 2], [99, 2]], **asked))

    def test_an_entry_of_weight_zero_is_as_good_as_absent(self, options):
        coords, values = ratings((12, 9), 150)
        values[0], options = np.median(values), options | {"iters": 3, "reg": None if "solver" in options else 0.1}
        changed = np.r_[values[0] + 1, values[1:]]
        fits = [
            complete(weighted(ht.SparseTensor(coords, v), np.arange(150) > 0), **options) for v in (values, changed)
        ]
        assert_allclose(fits[0].predict(coords), fits[1].predict(coords))


@pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
@given(
    st.lists(
        st.tuples(*[st.integers(0, 3)] * 3, st.floats(-1e6, 1e6).map(lambda value: round(value, 29))),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from(METHODS),
)
def test_predictions_stay_within_the_training_range(entries, options):
    coords, values = np.array(entries)[:, :3], np.array(entries)[:, 3]
    predicted = complete(ht.SparseTensor(coords, values), **options | {"iters": 24}).predict(
        np.argwhere(np.ones((5, 5, 5)))
    )
    assert values.min() <= predicted.min() and predicted.max() <= values.max()


@pytest.mark.parametrize("options", [{}, {"reg": 0.1}])
def test_an_unknown_user_gets_the_mean_and_the_items_bias(options, tmp_path):
    model = complete(table(tmp_path, TEA), **COLUMNS, **options)
    tea, jam, neither = model.predict([["zed", "tea"], ["zed", "jam"], ["zed", "oat"]])
    bias = model.parameters.biases[1][model.schema.axes[1].indices(["tea"])[0]]
    assert neither == model.parameters.mean == pytest.approx(3, abs=0.1)
    assert tea == pytest.approx(neither + bias) and jam < neither < tea


def test_a_time_after_the_last_bin_uses_the_last(tmp_path):
    lines = [f"u{n % 5},i{n % 7},{1 + n // 50},2024-0{1 + n // 50}-15" for n in range(200)]
    path = table(tmp_path, "\n".join(["user,item,rating,when", *lines]))
    model = complete(path, modes="user,item,when:month", value="rating", smooth="month")
    first, last, later = model.predict([["u1", "i1", day] for day in ("2024-01-02", "2024-04-02", "2031-01-01")])
    assert first == pytest.approx(1, abs=0.1) and later == last == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"solver": "sgd", "step": 1e6}, "--step is 1000000"),
        ({"step": 0.1}, "--step needs --solver sgd"),
        ({"solver": "gibbs", "reg": 0.1}, "--reg needs"),
        ({"solver": "gibbs", "linear_solver": "qr"}, "--linear-solver needs"),
        ({"cg_steps": 5}, "--cg-steps needs"),
        ({"bias_reg": 5}, "--bias-reg needs"),
        ({"reg": 1, "smooth_reg": 1}, "--smooth-reg needs"),
        ({"solver": "sgd", "partition": "rows"}, "--partition needs"),
        ({"partition": "rows", "grid": "1x1"}, "--grid shapes"),
        ({"smooth": "item"}, "have no order"),
        ({"smooth": "month"}, "no mode 'month'"),
        ({"init": "zeros"}, "--init is 'zeros'"),
        ({"holdout": 1}, "between 0 and 1"),
        ({"holdout": 1e-9}, "0 to test on"),
        ({"holdout_by": "time"}, "needs a share"),
        ({"holdout": 0.5, "holdout_by": "time"}, "needs the time"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message, tmp_path):
    with pytest.raises(ht.InputError, match=message):
        complete(table(tmp_path, TEA), **COLUMNS, **options)


def test_a_fit_that_overflows_or_cannot_be_held_saves_nothing(tmp_path):
    for tensor, message in [
        (ht.SparseTensor([[0, 0], [1, 1], [0, 1]], [1e300, -1e300, 1]), "Scale them down"),
        (ht.SparseTensor([[3_000_000_000, 0, 0]], [2]), "would need"),
        (weighted(ht.SparseTensor([[0, 0]], [2]), [0]), "weight zero"),
    ]:
        with pytest.raises(ht.InputError, match=message):
            complete(tensor, out=tmp_path / "model.h5")
    assert not list(tmp_path.iterdir())


def test_the_command_fits_a_model_that_evaluate_uses(tmp_path):
    columns, model = ("--modes", "user,item", "--value", "rating"), tmp_path / "model.h5"
    result = cli_json("complete", table(tmp_path, TEA), *columns, "--out", model)
    assert (result["shape"], result["nnz"], result["reg"]) == ([3, 3], 7, "learnt")
    assert cli_json("evaluate", model, tmp_path / "ratings.csv")["rmse"] < 0.6
    assert ":3" in refusal("complete", table(tmp_path, "user,item,rating\nann,tea,2\nbob,tea,nan\n"), *columns)


def test_a_fixed_ridge_fits_what_the_search_for_a_start_took_for_noise():
    coords, values = ratings((12, 10, 4), 300, rank=1, noise=100)
    assert complete(ht.SparseTensor(coords, values), reg=1e-3, init="search", iters=5).loss < 0.4 * values.var()


@pytest.mark.parametrize("options", [{}, {"smooth": "month"}, {"solver": "gibbs", "iters": 25}])
def test_bins_that_are_held_out_whole_use_the_last_that_was_fitted(options, tmp_path):
    lines = [f"u{n % 5},i{n % 7},{min(1 + n // 50, 3)},2024-0{1 + n // 50}-15" for n in range(250)]
    path = table(tmp_path, "\n".join(["user,item,rating,when", *lines]))
    model = complete(path, modes="user,item,when:month", value="rating", holdout=0.4, holdout_by="time", **options)
    assert model.summary["holdout"]["entries"] == 100 and model.summary["holdout"]["rmse"] < 0.1
    assert_allclose(model.predict([["u1", "i1", "2024-04-02"], ["u1", "i1", "2031-01-01"]]), 3, atol=0.1)


def test_a_small_checkerboard_is_not_taken_for_noise():
    coords = np.argwhere(np.ones((6, 6)))
    values = 1 + 4 * (coords.sum(axis=1) % 2)
    assert_allclose(complete(ht.SparseTensor(coords, values)).predict(coords), values, atol=0.01)


def test_a_fit_does_not_stop_while_its_noise_is_still_falling():
    coords, values = ratings((20, 15), 700, level=0)
    model = complete(ht.SparseTensor(coords[:200], values[:200]), rank=24, init="random")
    assert rmse(model, coords[200:], values[200:]) < 0.15
