"""A few extreme values, weights or dates cannot ruin a rating model, and legitimate tails keep their weight."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.solvers.extremes import ExtremeOptions, bound_influence
from tests.cases import COLUMNS, build_split, fit_ratings_model, run_json
from tests.helpers import spread

pytestmark = pytest.mark.filterwarnings("error", "ignore::hpc_tensor.NoticeWarning")
TRAIN, TEST = build_split()
DECAY = {"time": "when", "half_life": "90d"}


def fit_model(table, **options):
    return ht.complete(table, **COLUMNS | {"threads": 1} | options)


def compute_rmse(model):
    return model.evaluate(TEST)["rmse"]


def corrupt_column(column, values, count=1, seed=0):
    """Return the training rows, with weights of 1, and `values` in `count` random rows of a column."""
    table = TRAIN.assign(w=1.0)
    table.loc[np.random.default_rng(seed).choice(len(table), count, replace=False), column] = values
    return table


def get_event_values(model):
    return np.concatenate([model.parameters.events[name]["values"] for name in ("settled", "recent")])


@pytest.fixture(scope="module")
def clean_rmse():
    return compute_rmse(fit_model(TRAIN))


def test_two_missing_value_codes_stay_among_the_events_and_are_named(ratings_directory, capfd, clean_rmse):
    corrupt_column("rating", -999, 2).to_csv("bad.csv", index=False)
    summary = run_json(capfd, "complete", "bad.csv", "--modes", "user,item", "--value", "rating", "--out", "bad.h5")
    model = ht.load("bad.h5")
    assert (summary["nnz"], summary["extreme_values"]) == (720, 2) and "-999 at" in summary["notices"][0]
    assert np.count_nonzero(get_event_values(model) == -999) == 2 and model.parameters.low > 1
    assert compute_rmse(model) <= 1.1 * clean_rmse


@given(
    st.sampled_from([-1e200, -999, -1, 0, 6, 7, 10, 99, 5000, "tenfold", "uniform"]),
    st.integers(1, 14),
    st.integers(0, 99),
)
def test_up_to_two_per_cent_of_corrupt_ratings_cost_at_most_a_tenth(clean_rmse, kind, count, seed):
    generator = np.random.default_rng(seed)
    drawn = {"tenfold": 10 * generator.choice(TRAIN["rating"], count), "uniform": generator.uniform(-999, 999, count)}
    model = fit_model(corrupt_column("rating", drawn.get(kind, kind), count, seed))
    assert compute_rmse(model) <= 1.1 * clean_rmse and len(get_event_values(model)) == len(TRAIN)


@given(st.sampled_from(["w", "when"]), st.floats(0, 1), st.integers(0, 99))
def test_one_corrupt_weight_or_date_costs_at_most_a_tenth_or_is_refused(clean_rmse, column, size, seed):
    date = str(np.datetime64("2024-07-01") + int(3000**size))
    table = corrupt_column(column, 1e12**size if column == "w" else date, seed=seed)
    try:
        model = fit_model(table, **({"weight": "w"} if column == "w" else DECAY))
    except ht.InputError as error:
        assert date in str(error) and date > "2026-12"  # ten half-lives on
    else:
        assert compute_rmse(model) <= 1.1 * clean_rmse


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "gibbs", "iters": 40},
        {"solver": "sgd", "iters": 40},
        {"solver": "luals", "iters": 20},
        {"reg": 0.01, "iters": 20},
        {"nonneg": True, "iters": 20, "rank": 9},
        {"model": "tucker", "rank": 3, "iters": 20},
        {"model": "tt", "rank": 1, "iters": 40},
    ],
)
def test_every_solver_bounds_extreme_values_and_weights(options):
    table = corrupt_column("rating", 9999, 14)
    table.loc[3, "w"] = 1e4
    # Rows of weight 0 are the best that can be done with corrupt ones.
    ideal = TRAIN.assign(w=(table["rating"] < 6) * 1.0)
    actual, expected = (compute_rmse(fit_model(ratings, weight="w", **options)) for ratings in (table, ideal))
    assert actual <= 1.1 * expected


def test_held_out_errors_and_select_ignore_extreme_values():
    table = corrupt_column("rating", -999, 14)
    assert fit_model(table, holdout=0.3).summary["holdout"]["rmse"] < 0.04
    chosen = ht.select(table, **COLUMNS, absent="unknown", holdout=0.3, max_rank=1, starts=1)
    assert "-999 at" in chosen["notices"][0] and chosen["ranks"][0]["holdout_rmse"] < 0.04


def test_couple_bounds_the_target_and_its_updates(clean_rmse):
    other = TRAIN.assign(item=TRAIN["item"] + 100)
    table = corrupt_column("rating", 5000, 14).assign(w=np.r_[1e4, np.ones(719)])
    sources = ht.Source(table, **COLUMNS, weight="w"), ht.Source(other, **COLUMNS, share="user", source_weight=1)
    model = ht.couple(*sources, rank=16, threads=1)
    assert (model.summary["extreme_values"], model.summary["capped_weights"]) == (14, 1)
    model.update([[1, 1]], [-999])
    assert compute_rmse(model) <= 1.1 * clean_rmse


@pytest.mark.mpi
@pytest.mark.parametrize("value", [0, -999])
def test_the_process_count_does_not_change_the_bounds(group, value):
    table = corrupt_column("rating", value, 9)
    table.loc[table["item"] == 7, "rating"] += 100  # an item of its own level
    data = table[["user", "item"]].to_numpy(), table["rating"].to_numpy(), (31, 31)
    actual, expected = (
        ht.complete(tensor, rank=16, iters=5, threads=1) for tensor in (spread(*data, group), ht.SparseTensor(*data))
    )
    assert actual.summary["notices"] == expected.summary["notices"] and actual.parameters.high > 100
    assert_allclose(actual.predict(data[0]), expected.predict(data[0]), atol=1e-6)


@pytest.mark.mpi
def test_the_pilot_fit_finds_the_same_values_on_every_process_count(group):
    table = corrupt_column("rating", 0, 9)
    tensor = spread(table[["user", "item"]].to_numpy(), table["rating"].to_numpy(), (31, 31), group)
    bounded = bound_influence(tensor, ExtremeOptions(), 1)
    assert_array_equal(bounded.entries.extras["is_extreme"], tensor.values == 0)


def test_keep_extremes_is_an_unbounded_fit_and_so_are_its_updates():
    table = corrupt_column("rating", -999, 2).assign(w=np.r_[1e4, np.ones(719)])
    model = fit_model(table, weight="w", keep_extremes=True, iters=3)
    model.update([[1, 1]], [1e6])
    assert (model.parameters.low, model.parameters.high) == (-999, 1e6) and not model.summary["notices"]
    assert_array_equal(np.sort(model.parameters.events["settled"]["extras"]["weight"]), np.sort(table["w"]))


@pytest.mark.parametrize("seed", range(5))
def test_rare_large_quantities_are_kept_and_do_not_move_the_others(seed):
    generator, quantities = np.random.default_rng(seed), 1.0 + TRAIN["item"] % 3
    table = TRAIN.assign(rating=quantities.mask(generator.random(len(TRAIN)) < 0.01, 48))
    model = fit_model(table)
    assert_array_equal(np.sort(get_event_values(model)), np.sort(table["rating"]))
    assert_allclose(model.predict(TEST), 1 + TEST["item"] % 3, atol=0.01)


LONG_TAILS = {
    "log-normal": lambda generator, items: generator.lognormal(0, 2, len(items)),
    "power law": lambda generator, items: generator.zipf(2, len(items)),
    "prices": lambda generator, items: generator.lognormal(generator.normal(0, 1.5, 100)[items], 0.2),
    "mostly zero": lambda generator, items: (
        generator.lognormal(3, 1, len(items)) * (generator.random(len(items)) < 0.03)
    ),
    "rare ones": lambda generator, items: generator.random(len(items)) < 0.01,
    "one negative item": lambda generator, items: generator.normal(np.where(items == 0, -500, 10)),
    "one expensive item": lambda generator, items: np.where(items == 0, 5000, generator.integers(1, 4, len(items))),
}


@pytest.mark.parametrize("name", LONG_TAILS)
def test_a_long_tail_keeps_its_full_weight(name):
    for seed in range(5):
        generator = np.random.default_rng(seed)
        coords = generator.integers(100, size=(5000, 2))
        tensor = ht.SparseTensor(coords, LONG_TAILS[name](generator, coords[:, 1]))
        assert not bound_influence(tensor, ExtremeOptions(), 1).entries.extras


@pytest.mark.parametrize("code", [-999, 99])
def test_codes_that_outnumber_a_rare_class_are_extreme(code):
    values = np.r_[np.full(80, code), np.ones(40), np.zeros(3880)]
    tensor = ht.SparseTensor(np.random.default_rng(0).integers(80, size=(4000, 2)), values)
    assert_array_equal(bound_influence(tensor, ExtremeOptions(), 1).entries.extras["is_extreme"], values == code)


@pytest.mark.parametrize("shift", [0, -3])
def test_a_user_with_only_negative_codes_is_no_level_of_its_own(shift):
    table = pd.concat(
        [
            TRAIN.assign(rating=TRAIN["rating"] + shift),
            pd.DataFrame({"user": 99, "item": range(1, 11), "rating": -999.0}),
        ]
    )
    assert fit_model(table, iters=1).summary["extreme_values"] == 10


@pytest.mark.parametrize("options", [{}, {"reg": 0.01}, {"model": "tucker", "rank": 3}])
def test_an_update_keeps_extreme_values_with_almost_no_influence(options):
    model = fit_model(TRAIN, iters=30, **options)
    rmse, high = compute_rmse(model), model.parameters.high
    with pytest.warns(ht.NoticeWarning, match=r"3 new value\(s\), such as 5000"):
        model.update([[1, 5], [2, 4], [3, 777]], [5000, -999, 5000])
    assert compute_rmse(model) <= 1.1 * rmse and np.count_nonzero(get_event_values(model) == 5000) == 2
    assert model.parameters.high == high and np.abs(model.parameters.biases[1]).max() < 3
    model.update([[1, 5]], [5.5])
    assert model.parameters.high == 5.5


def test_the_update_command_bounds_values_and_weights(ratings_directory, capfd):
    new = TEST[:3].assign(rating=[-999, *TEST["rating"][1:3] + 0.1], w=[1, 1e4, 1])
    new.to_csv("new.csv", index=False)
    assert run_json(capfd, "update", "m.h5", "new.csv", "--weight", "w")["events"] == 3
    model = ht.load("m.h5")
    assert_allclose(model.parameters.events["recent"]["extras"]["weight"], [0, 10, 1], atol=1e-6)
    assert compute_rmse(model) <= 1.1 * compute_rmse(fit_ratings_model())


def test_a_history_bounds_values_and_weights():
    model, history = fit_ratings_model(), TRAIN[TRAIN["user"] == 1][["item", "rating"]]
    extreme = pd.concat([history, history[:1].assign(rating=-999)])
    with pytest.warns(ht.NoticeWarning, match="such as -999"):
        assert_allclose(model.recommend(history=extreme).scores, model.recommend(history=history).scores, atol=1e-3)
    heavy, capped = (history.assign(w=np.r_[weight, np.ones(23)]) for weight in (1e4, 10))
    with pytest.warns(ht.NoticeWarning, match="count as 10"):
        assert_allclose(*(model.recommend(history=events, weight="w").scores for events in (heavy, capped)))


def test_a_model_of_prices_learns_a_new_highest_price_and_an_expensive_item():
    prices = 1 + np.random.default_rng(0).pareto(1.0, len(TRAIN))
    model = fit_model(TRAIN.assign(rating=prices), iters=3)
    model.update([[1, 1]], [20 * prices.max()])
    assert model.parameters.high == 20 * prices.max()
    model.update([[user, 777] for user in range(1, 6)], [1e12] * 5)
    assert model.parameters.high == 1e12


def test_one_weight_of_ten_thousand_is_capped(clean_rmse):
    model = fit_model(corrupt_column("w", 1e4), weight="w")
    assert compute_rmse(model) <= 1.1 * clean_rmse and "count as 10: 10000 at" in model.summary["notices"][0]
    assert model.summary["mean_weight"] == pytest.approx(729 / 720)


@pytest.mark.parametrize("options", [{}, DECAY, {"solver": "gibbs", "iters": 40}, {"model": "tucker", "rank": 2}])
def test_log_normal_weights_keep_the_components(options):
    table = TRAIN.assign(w=np.random.default_rng(0).lognormal(0, 2, len(TRAIN)))
    assert compute_rmse(fit_model(table, weight="w", **options)) <= 0.06


def test_a_short_half_life_is_not_capped_and_hides_no_extreme_weight():
    model = fit_model(TRAIN.assign(w=np.r_[1e4, np.ones(719)]), weight="w", time="when", half_life="1d")
    age_days = (pd.Timestamp("2024-06-28") - pd.to_datetime(TRAIN["when"])).dt.days
    expected = np.r_[10, np.ones(719)] * 0.5**age_days
    assert_allclose(np.sort(model.parameters.events["settled"]["extras"]["weight"]), np.sort(expected), rtol=1e-6)
    assert compute_rmse(model) <= 0.06
