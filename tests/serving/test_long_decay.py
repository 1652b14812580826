"""However old a user's events are under --half-life, the user keeps a personal list."""

import numpy as np
import pandas as pd
import pytest

import hpc_tensor as ht
from tests.cases import run_json
from tests.helpers import DATA, needs_data

OPTIONS = {"modes": "user,item", "time": "when", "half_life": "1d", "rank": 16, "reg": 1, "beta": 2, "threads": 1}


def build_events(date_of_old_users):
    """Even users have four of the five even items, and odd users likewise. Users 0 to 9 have only old events."""
    pairs = [(user, item) for user in range(40) for item in range(user % 2, 10, 2) if item != user % 10]
    events = pd.DataFrame(pairs, columns=["user", "item"])
    return events.assign(when=np.where(events["user"] < 10, date_of_old_users, "2024-06-01"), w=1.0)


def assert_personal_lists(model):
    lists = model.recommend_all(range(10), k=1)
    assert not lists["fallback"].any() and list(map(int, lists["item"])) == list(range(10))


@pytest.mark.parametrize("date", ["2024-01-01", "2014-01-01"])  # the decay of the second underflows
@pytest.mark.parametrize("options", [{}, {"weight": "w"}, {"weighting": "bm25", "beta": 5}])
def test_a_user_of_old_events_has_a_personal_list(date, options):
    assert_personal_lists(ht.implicit(build_events(date), **OPTIONS | options))


def test_old_events_count_in_an_update_and_a_history(tmp_path, capfd):
    events = build_events("2014-01-01")
    model = ht.implicit(events[events["user"] >= 10], **OPTIONS, out=tmp_path / "model.h5")
    ranked = model.recommend(history=events[events["user"] == 3][["item", "when"]], k=1)
    assert not ranked.fallback and int(ranked.ids[0]) == 3
    events[events["user"] < 10].to_csv(tmp_path / "old.csv", index=False)
    run_json(capfd, "update", tmp_path / "model.h5", tmp_path / "old.csv")
    assert_personal_lists(ht.load(tmp_path / "model.h5"))


def test_later_updates_do_not_decay_a_user_to_nothing():
    model = ht.implicit(build_events("2024-06-01"), **OPTIONS)
    for date in pd.date_range("2024-07-01", periods=5, freq="30D"):
        model.update(pd.DataFrame({"user": [39], "item": [1], "when": [date]}))
    ranked = model.recommend(3, k=1, explain=True)
    assert int(ranked.ids[0]) == 3 and len(ranked.because[0]) > 0


@needs_data
def test_every_known_user_of_amazon_grocery_has_a_personal_list():
    events = pd.read_csv(DATA / "amazon-grocery" / "events.csv.gz")
    train = events[events["time"] < events["time"].quantile(0.9)]
    model = ht.implicit(train, modes="user,item", time="time", half_life="7d", threads=1)
    assert not model.recommend_all(k=1)["fallback"].any()
