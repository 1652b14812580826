"""Tags and numbers that come after the fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import cli_json
from tests.solvers.coupling.planted import N_USERS, QUICK, RATED, TASTES, of_users, ratings, scores, table, write

EARLY = range(120)
USERS = np.array([f"u{user}" for user in range(N_USERS)])
NUMBERS = {"user": USERS, "x": 1000 * TASTES[:, 0], "same": np.ones(N_USERS), "y": TASTES.sum(axis=1)}
TAGS = {"user": USERS, "tags": np.array(list(map("|".join, np.where(TASTES > 0, ["warm", "7"], ["cold", "slow"]))))}
TABLES = {"numbers": (NUMBERS, {}), "tags": (TAGS, {"separator": "|"})}


def fit(kind, target_kind="ratings", weight=8):
    (whole, keywords), books = TABLES[kind], ratings(1, 0.2, slice(100))[0]
    if target_kind == "implicit":
        books = of_users(table(np.ones((N_USERS, 30)), scores(1) > 0.5), range(100))
    source = ht.Source(of_users(whole, EARLY), name="side", kind=kind, source_weight=weight, **keywords)
    return ht.couple(books, source, kind=target_kind, **RATED | QUICK, iters=10)


def twin(kind):
    """Return the table of a newcomer who is just like u110, who has no events."""
    return of_users(TABLES[kind][0], [110]) | {"user": np.array(["twin"])}


def predicted(model, user):
    return model.predict([(user, item) for item in range(30)])


@pytest.mark.parametrize("target_kind", ["ratings", "implicit"])
@pytest.mark.parametrize("kind", TABLES)
def test_a_late_id_gets_the_row_of_an_early_one_with_its_features(kind, target_kind, tmp_path):
    fit(kind, target_kind).save(tmp_path / "m.h5")
    result = cli_json("update", tmp_path / "m.h5", write(tmp_path / "new.csv", twin(kind)), "--source", "side")
    model = ht.load(tmp_path / "m.h5")
    assert result["described"] == 1 and result["added"] == {"user": 1} and np.std(predicted(model, "twin")) > 0.05
    assert_allclose(predicted(model, "twin"), predicted(model, "u110"), atol=1e-9)
    assert not model.recommend("twin").fallback


def test_events_may_come_before_the_features():
    model = fit("numbers")
    model.update([("twin", 0), ("u110", 0)], [5.0, 5.0])
    model.update(twin("numbers"), source="side")
    assert_allclose(predicted(model, "twin"), predicted(model, "u110"), atol=1e-6)


def test_late_columns_are_found_by_their_headings(tmp_path):
    model = fit("tags")
    model.update(write(tmp_path / "new.csv", dict(reversed(twin("tags").items()))), source="side")
    assert_allclose(predicted(model, "twin"), predicted(model, "u110"), atol=1e-9)


def test_the_whole_table_may_be_given_again():
    model = fit("tags")
    before = predicted(model, "u3")
    assert [model.update(own, source="side")["described"] for own in (ht.read(TAGS), TAGS)] == [30, 0]
    assert_allclose(predicted(model, "u3"), before)


@pytest.mark.parametrize(
    "data, name, weight, words",
    [
        (NUMBERS, "other", 8, "Choose one of side"),
        (NUMBERS, "side", 0, "turned them off"),
        ({name.replace("x", "z"): NUMBERS[name] for name in NUMBERS}, "side", 8, "columns of the fit: x, same, y"),
        ({name.replace("user", "item"): column for name, column in NUMBERS.items()}, "side", 8, "no column 'user'"),
        (NUMBERS | {"x": 1e200 * TASTES[:, 0]}, "side", 8, "far beyond"),
    ],
)
def test_features_that_do_not_fit_change_nothing(data, name, weight, words):
    model = fit("numbers", weight=weight)
    with pytest.raises(ht.InputError, match=words):
        model.update(data, source=name)
    assert model.shape[0] == len(model.factors[0]) == len(EARLY)
