from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.api import couple as couple_module
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.runtime import start
from hpc_tensor.solvers.coupling.pulls import Regression, from_friends
from tests.helpers import cli_json
from tests.solvers.coupling.planted import N_USERS, QUICK, RATED, TASTES, of_users, ratings, scores, table, write

NEW = range(120, N_USERS)  # users with no books
BOOKS, TEST = ratings(1, 0.2, slice(120))
MUSIC, MUSIC_TEST = ratings(2, 0.7)
USERS = np.array([f"u{user}" for user in range(N_USERS)])

LEVELS = np.random.default_rng(3).normal(size=N_USERS)


def leveled(share, users):
    """Return ratings that are a user's level and noise."""
    rng = np.random.default_rng(4)
    return of_users(table(LEVELS[:, None] + rng.normal(size=(N_USERS, 30)), rng.random((N_USERS, 30)) < share), users)


def fit(*others, target=BOOKS, **options):
    return ht.couple(target, *others, **RATED | QUICK | {"iters": 30} | options)


@pytest.fixture(scope="module")
def alone():
    return ht.complete(BOOKS, **RATED | QUICK, iters=30)


def rmse(model, users=range(N_USERS)):
    return model.evaluate(of_users(TEST, users))["rmse"]


def test_a_related_source_helps_old_users_and_new_ones(alone):
    model = fit(MUSIC, share="user")
    assert rmse(model, range(120)) < 0.7 * rmse(alone, range(120)) and rmse(model, NEW) < 0.4 * rmse(alone, NEW)
    source = model.summary["sources"]["data2"]
    assert source["weight"] > 0 and source["rmse_gain"] > 0.05 and source["common_ids"] == len(set(BOOKS["user"]))
    assert not model.recommend("u149").fallback
    assert model.others["data2"].evaluate(MUSIC_TEST)["rmse"] < 0.2


def test_an_unrelated_source_is_turned_off(alone):
    model = fit(ratings(2, 0.7, tastes=np.random.default_rng(5).normal(size=TASTES.shape))[0], share="user")
    assert model.summary["sources"]["data2"]["weight"] == 0 and "turned off" in model.summary["notices"][0]
    assert rmse(model) == pytest.approx(rmse(alone), rel=1e-9)


@pytest.mark.parametrize("kind", ["tags", "numbers"])
def test_features_that_only_tell_the_ids_apart_do_not_loosen_the_rows(kind):
    """On this data they would pass validation, and then learn the highest weight."""
    rng, users = np.random.default_rng(0), np.array([f"u{user}" for user in range(400)])
    tastes, levels = rng.normal(size=(400, 3)), 0.5 * rng.normal(size=(400, 1))
    truth = 3 + levels + 0.5 * tastes @ rng.normal(size=(3, 60))
    seen = (rng.random(truth.shape) < 0.12) & (np.arange(400) < 360)[:, None]
    data = {"user": users, "title": users} if kind == "tags" else (users, np.eye(400))
    model = fit(ht.Source(data, kind=kind, share="user"), target=table(truth + rng.normal(0, 0.6, truth.shape), seen))
    assert model.summary["sources"]["data2"]["weight"] <= (0 if kind == "tags" else 1)


def test_the_summary_times_the_reading_of_every_source(monkeypatch):
    now, read = [0.0], couple_module.read_linked
    monkeypatch.setattr(couple_module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(
        couple_module, "read_linked", lambda *given, **keywords: now.insert(0, now[0] + 1) or read(*given, **keywords)
    )
    assert fit(MUSIC, share="user", source_weight=1, iters=1).summary["read_seconds"] == 2


def test_a_target_too_small_to_validate_takes_nothing():
    model = fit(MUSIC, target=of_users(BOOKS, range(4)), share="user", iters=2)
    assert model.summary["sources"]["data2"]["weight"] == 0 and "too small" in model.summary["notices"][0]


def side_sources():
    signs = np.where(TASTES > 0, [["warm", "fast"]], [["cold", "slow"]])
    nearest = np.argsort(((TASTES[:, None] - TASTES) ** 2).sum(axis=2), axis=1)[:, 1:5]
    return {
        "numbers": ({"user": USERS, "x": 1000 * TASTES[:, 0], "y": TASTES.sum(axis=1), "same": np.ones(N_USERS)}, {}),
        "tags": ({"user": USERS, "tags": list(map("|".join, signs))}, {"separator": "|"}),
        "graph": ({"user": USERS.repeat(4), "friend": USERS[nearest.ravel()]}, {}),
        "implicit": (table(np.ones((N_USERS, 30)), scores(3) > 0), RATED | {"share": "user"}),
        "full": (table(scores(3), np.ones((N_USERS, 30), bool)), RATED | {"share": "user"}),
    }


@pytest.mark.parametrize("kind", side_sources())
def test_each_kind_of_source_gives_a_new_user_a_row(kind, alone):
    data, keywords = side_sources()[kind]
    assert rmse(fit(ht.Source(data, kind=kind, source_weight=8, **keywords)), NEW) < 0.75 * rmse(alone, NEW)


@pytest.mark.parametrize("kind", ["implicit", "full"])
def test_other_kinds_of_target_validate_and_serve_new_users(kind, tmp_path):
    truth, rng = scores(1), np.random.default_rng(0)
    seen = (truth > 0.5) & (rng.random(truth.shape) < 0.3) if kind == "implicit" else np.ones(truth.shape, bool)
    seen[120:] = False
    values = np.ones(truth.shape) if kind == "implicit" else truth + rng.normal(0, 1, truth.shape)
    fit(MUSIC, target=ht.Source(table(values, seen), kind=kind, **RATED), share="user", out=tmp_path / "m.h5")
    model = ht.load(tmp_path / "m.h5")
    assert model.summary["sources"]["data2"]["weight"] > 0
    assert np.mean([truth[user, model.recommend(f"u{user}", 3).ids].mean() for user in NEW]) > 1


@pytest.mark.parametrize("kind", ["ratings", "implicit", "full"])
def test_nonneg_holds_in_every_data_set_and_still_transfers(kind):
    tastes, seen = np.maximum(TASTES, 0), np.ones((N_USERS, 30), bool)
    first, second = (tastes @ np.random.default_rng(n).exponential(size=(2, 30)) ** 2 for n in (1, 2))
    seen[120:] = False
    target, other = (
        table(values, cells & (values > 1) if kind == "implicit" else cells)
        for values, cells in ((first, seen), (second, np.ones_like(seen)))
    )
    model = fit(other, target=target, kind=kind, share="user", nonneg=True, source_weight=8, iters=15)
    assert all(factor.min() >= 0 for factor in (*model.factors, *model.others["data2"].factors))
    cells = table(first, ~seen)
    truth = first > 1 if kind == "implicit" else first  # implicit scores are of events, and not of their sizes
    predicted = model.predict(list(zip(cells["user"], cells["item"], strict=True)))
    # With no source, a new user can get no more than each item's mean. The source must halve what that leaves.
    by_item = np.tile(truth[:120].mean(axis=0), len(NEW))
    left, left_alone = (1 - np.corrcoef(own, truth[120:].ravel())[0, 1].clip(0) ** 2 for own in (predicted, by_item))
    assert left < 0.5 * left_alone


def test_tasks_report_how_they_correlate():
    clicks, _ = ratings(1, 0.6)
    skips = clicks | {"rating": 100 - 10 * clicks["rating"]}
    model = fit(skips, ratings(7, 0.6)[0], target=clicks, share="user,item", source_weight=1, iters=8)
    found = model.summary["correlations"]
    assert found["data1 ~ data2"]["scores"] < -0.95 and abs(found["data1 ~ data3"]["scores"]) < 0.5
    assert found["data1 ~ data3"]["user rows"] > 0.8


def test_an_update_keeps_what_the_sources_told(tmp_path):
    fit(MUSIC, share="user", source_weight=8, out=tmp_path / "m.h5")
    model, cells = ht.load(tmp_path / "m.h5"), [("u149", item) for item in range(30)]
    before = model.predict(cells)
    model.update([cells[0], ("stranger", 0)], [before[0], 3.0])
    assert np.std(model.predict(cells) - before) < 0.1 * np.std(before)


def test_an_update_holds_a_known_users_bias_more_firmly_than_a_strangers():
    model = fit(ht.Source((USERS, LEVELS[:, None]), kind="numbers", share="user"), target=leveled(0.2, range(120)))
    cells = [("u149", 0), ("stranger", 0)]
    before = model.predict(cells)
    model.update(cells, before + 1)
    known, stranger = model.predict(cells) - before
    assert 0 < known < 0.3 * stranger


def test_users_that_a_source_lacks_do_as_well_as_alone():
    """One prior variance for all would be far too tight for them."""
    books, lacking = leveled(0.1, range(N_USERS)), range(120, N_USERS)
    source = ht.Source((USERS[:120], LEVELS[:120, None]), kind="numbers", share="user")
    test = table(LEVELS[:, None] + np.zeros(30), np.isin(np.arange(N_USERS), lacking)[:, None] & np.ones(30, bool))
    alone, coupled = ht.complete(books, **RATED | QUICK), fit(source, target=books)
    assert coupled.summary["sources"]["data2"]["weight"] > 0
    assert coupled.evaluate(test)["rmse"] < 1.05 * alone.evaluate(test)["rmse"]


def test_a_learnt_weight_follows_the_sources_worth():
    noise = np.random.default_rng(1).normal(size=TASTES.shape)
    sources = (ht.Source((USERS, TASTES + size * noise), kind="numbers", share="user") for size in (0.2, 1))
    clear, blurred = (fit(source).summary["sources"]["data2"]["weight"] for source in sources)
    assert clear > 3 * blurred > 0


def test_an_extreme_rating_in_a_source_is_bounded():
    music = MUSIC | {"rating": np.append(1e6, MUSIC["rating"][1:])}
    model = fit(music, share="user", source_weight=8, iters=2)
    assert "data2: 1 value(s)" in model.summary["notices"][0] and model.others["data2"].parameters.high < 100


@pytest.mark.mpi
def test_processes_agree_on_validated_weights(group, shared_path):
    if group.process == 0:
        write(shared_path / "books.csv", BOOKS), write(shared_path / "music.csv", MUSIC)
    group.barrier()
    model = fit(shared_path / "music.csv", target=shared_path / "books.csv", share="user", iters=2)
    serial = fit(MUSIC, target=BOOKS, share="user", iters=2)
    weight = serial.summary["sources"]["data2"]["weight"]
    assert weight > 0 and model.summary["sources"]["music"]["weight"] == pytest.approx(weight)
    assert rmse(model) == pytest.approx(rmse(serial), rel=1e-6)


def test_a_resumed_fit_carries_on_learning_its_weights(tmp_path):
    fit(MUSIC, share="user", iters=2, checkpoint=tmp_path)
    resumed, straight = (fit(MUSIC, share="user", iters=4, **how) for how in ({"checkpoint": tmp_path}, {}))
    assert resumed.summary["sources"] == straight.summary["sources"]
    assert_array_equal(resumed.factors[0], straight.factors[0])


def test_a_thin_target_does_not_spoil_an_implicit_source():
    rng = np.random.default_rng(0)
    liked, drawn = scores(2, 60) > 0.5, rng.random((N_USERS, 60))
    plays, test = (table(np.ones(liked.shape), liked & own) for own in (drawn < 0.4, drawn >= 0.4))
    clicks = table(np.ones((N_USERS, 30)), rng.random((N_USERS, 30)) < 0.07)
    model = ht.couple(clicks, plays, kind="implicit", share="user", source_weight=8, **RATED | QUICK)
    alone = ht.implicit(plays, **RATED | QUICK).evaluate(test)["ndcg"]
    assert len(model.history) <= 15 and model.others["data2"].evaluate(test)["ndcg"] > 0.97 * alone


def test_loadings_converge_to_weighted_ridge_regression():
    rng = np.random.default_rng(0)
    features, gain, wanted = rng.normal(size=(40, 5)), rng.random((40, 3)), rng.normal(size=(40, 3))
    pull = Regression(0, None, np.zeros((5, 3)), 3)
    with start(Group()) as runtime:
        for _ in range(40):
            pull.improve(features, gain, gain * (wanted - features @ pull.loadings), 0.5, runtime)
    for column, weights in enumerate(gain.T):
        system = features.T * weights @ features + 2 * np.eye(5)
        assert_allclose(system @ pull.loadings[:, column], features.T @ (weights * wanted[:, column]), atol=1e-8)


def test_friends_pull_by_edge_weight():
    graph = np.array([[0, 3.0, 1], [3, 0, 0], [1, 0, 0]])
    shift = from_friends([(graph, 1e9)], np.array([[0.0], [4], [8]]), np.ones(3, bool))
    assert_allclose(shift.ravel(), [5, 0, 0], atol=1e-6)


def test_flags_and_a_toml_file_give_one_model(tmp_path):
    books, music = write(tmp_path / "books.csv", BOOKS), write(tmp_path / "songs.csv", MUSIC)
    flags = "--modes user,item --value rating --share user --source-weight 1 --rank 9 --iters 3 --threads 1"
    summary = cli_json("couple", books, music, *flags.split(), "--out", tmp_path / "m.h5", "--out-others", tmp_path)
    (tmp_path / "shop.toml").write_text(
        '[books]\npath = "books.csv"\nmodes = ["user", "item"]\nvalue = "rating"\n'
        '[songs]\npath = "songs.csv"\nmodes = [1, 2]\nvalue = 3\nnames = ["user", "song"]\nsource_weight = 1\n'
    )
    model = ht.couple(tmp_path / "shop.toml", **QUICK, iters=3)
    assert model.summary["sources"] == summary["sources"]
    assert_array_equal(ht.load(tmp_path / "m.h5").factors[0], model.factors[0])
    assert_array_equal(ht.load(tmp_path / "songs.h5").factors[1], model.others["songs"].factors[1])


@pytest.mark.parametrize(
    "others, options, words",
    [
        ([], {}, "a target and other data"),
        ([MUSIC], {}, "as in --share user"),
        ([ht.Source({"artist": ["a"], "tag": ["b"]}, kind="tags")], {}, "cannot join another source"),
        ([MUSIC | {"user": MUSIC["item"]}], {"share": "user"}, "no user in common"),
        ([MUSIC], {"share": "user", "separator": "|"}, "--separator does not apply"),
        ([MUSIC], {"share": "user", "device": "cuda"}, "CPU only"),
        ([ht.Source(MUSIC, share="user", **RATED)], {"source_weight": 1}, "for plain files"),
        ([ht.Source({"user": ["u1", "u1"], "x": [1, 2]}, kind="numbers")], {}, "one row"),
        ([ht.Source((["u1"], [["a"]]), kind="numbers")], {}, "matrix of numbers"),
        ([ht.Source({"user": ["u1"], "to": ["u2"], "w": [-1]}, kind="graph", value="w")], {}, "weight -1"),
        ([ht.Source({"user": ["u1"], "to": ["u2"], "w": [1e308]}, kind="graph", value="w")], {}, "from 0 to 1e"),
    ],
)
def test_a_doubtful_set_up_is_refused(others, options, words):
    with pytest.raises(ht.InputError, match=words):
        fit(*others, **options)


@pytest.mark.parametrize("kind", ["ratings", "graph", "numbers"])
def test_an_index_too_large_to_match_is_refused(kind):
    near, far = (ht.SparseTensor(np.array([[0, 0], [last, 1]]), np.ones(2), (last + 1, 2)) for last in (1, 10**12))
    data = ([0, 10**12], np.eye(2)) if kind == "numbers" else far
    with pytest.raises(ht.InputError, match="matching the 1,000,000,000,001 ids"):
        ht.couple(near, ht.Source(data, kind=kind, share=[0]))


@pytest.mark.parametrize(
    "text, words", [("[a", "as TOML"), ("rank = 3", "not a source"), ('[a]\npath = "a"\nmode = 1', "Did you mean")]
)
def test_a_bad_toml_file_is_refused(text, words, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ht.InputError, match=words):
        ht.couple(tmp_path / "bad.toml")
