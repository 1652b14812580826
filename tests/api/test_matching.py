"""New data and warm starts are matched to a model by mode name and id."""

import collections
import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.api.warm_start import load_warm_start
from hpc_tensor.solvers.cp.options import CPOptions
from tests.cases import COLUMNS, build_split, fit_ratings_model, run_command, run_json

pytestmark = pytest.mark.usefixtures("ratings_directory")
TRAIN, TEST = build_split()
SWAPPED = {"modes": "item,user", "value": "rating"}
HISTORY = {3: 5.0, 7: 1.0, 12: 4.0}


@pytest.fixture
def model():
    return ht.load("m.h5")


def assert_same_list(actual, expected):
    assert actual.ids.tolist() == expected.ids.tolist()
    assert_allclose(actual.scores, expected.scores, atol=1e-9)


def fit_plays(**options):
    return ht.implicit(TRAIN, rank=4, iters=2, reg=1, weighting="log", beta=2, dtype="float64", **COLUMNS | options)


@pytest.mark.parametrize("name", ["x.h5", "x.csv", "x.parquet", "x.tns", "x.txt", "x.mtx", "x.npz", "x.npy"])
def test_converted_data_with_swapped_modes_is_matched_by_name(name, model, capfd):
    ht.convert("test.csv", name, **SWAPPED)
    assert run_json(capfd, "evaluate", "m.h5", name)["rmse"] == pytest.approx(0.029, abs=0.001)
    run_command("update", "m.h5", name)
    model.update("test.csv")
    assert_allclose(ht.load("m.h5").predict(TRAIN), model.predict(TRAIN), atol=1e-9)


def test_tensor_with_other_mode_names_needs_modes(model):
    tensor = ht.read(TEST.rename(columns={"user": "who", "item": "what"}), modes="what,who", value="rating")
    with pytest.raises(ht.InputError, match=r"no mode 'user'. Its modes are what, who.*--modes"):
        model.predict(tensor)
    assert_allclose(model.predict(tensor, modes="who,what"), model.predict(TEST))


def test_seen_items_are_matched_by_name():
    model = ht.cp(TRAIN, 2, iters=2, **COLUMNS)
    listed = model.recommend(1, k=30, seen=ht.read(TRAIN, **SWAPPED)).ids
    assert sorted(listed) == TEST["item"][TEST["user"] == 1].tolist()


def test_counted_rows_are_not_taken_for_ratings(model):
    with pytest.raises(ht.InputError, match="has no values"):
        model.evaluate(ht.read(TEST, modes="user,item"))


@pytest.mark.parametrize("scale", ["q3", "day", "month"])
def test_tensor_with_other_time_bins_falls_into_the_bins_of_the_model(scale):
    model = ht.cp(TRAIN, 2, iters=2, modes="user,item,when:q4", value="rating")
    tensor = ht.read(TEST, modes=f"when:{scale},item,user", value="rating")
    assert_allclose(model.predict(tensor), model.predict(TEST))
    ht.convert(tensor, "x.tns")
    with pytest.raises(ht.InputError, match="event times were not kept"):
        model.predict("x.tns")


@pytest.mark.parametrize("has_modes_file", [True, False])
def test_separately_converted_files_keep_their_ids(has_modes_file, model):
    test = TEST[TEST["user"] != 1]
    for name, table in {"train.tns": TRAIN, "test.tns": test}.items():
        ht.convert(table, name, **COLUMNS)
        if not has_modes_file:
            Path(f"{name}.modes.json").unlink()
    fitted = ht.complete("train.tns", rank=4, threads=1)
    assert fitted.evaluate("test.tns")["rmse"] == pytest.approx(model.evaluate(test)["rmse"], rel=1e-6)


def test_maps_restore_time_bins_indices_and_awkward_ids():
    table = {"who": ["a\nb", r"c:\new", "007"], "when": ["2024-01-31", "2024-03-01", "2024-03-02"], "step": [0, 2, 2]}
    tensor = ht.read(table, modes="who,when:month,when:q2,step:index")
    ht.convert(tensor, "x.tns")
    for axis, expected in zip(ht.read("x.tns").schema.axes, tensor.schema.axes, strict=True):
        assert (axis.name, axis.order) == (expected.name, expected.order)
        assert_array_equal(axis.ids(np.arange(axis.size)), expected.ids(np.arange(expected.size)))


@pytest.mark.parametrize(
    "content, message",
    [("1\n2\n", "runs from 1 to 30, but its .map file has 2 ids"), ("a\nb\na\n", r"map:3: repeats"), (None, "missing")],
)
def test_map_that_does_not_fit_is_refused(content, message):
    ht.convert("test.csv", "x.tns", **COLUMNS)
    Path("x.tns.mode1.map").write_text(content) if content else Path("x.tns.mode1.map").unlink()
    with pytest.raises(ht.InputError, match=message):
        ht.read("x.tns")


def test_indices_and_ids_are_not_confused():
    renamed = TRAIN.assign(user=TRAIN["user"] + 100, item="i" + TRAIN["item"].astype(str))
    ht.convert(renamed, "x.tns", **COLUMNS)
    by_index, by_id = ht.cp("x.tns", 2, iters=2, index_base=1), ht.cp("x.tns", 2, iters=2)
    with pytest.raises(ht.InputError, match="remove the maps"):
        by_index.predict("x.tns")
    assert_allclose(by_index.predict("x.tns", index_base=1), by_id.predict(renamed))
    with pytest.raises(ht.InputError, match="holds indices, but the model's ids of item are text"):
        by_id.update(Path("x.tns").rename("moved.tns"))


def test_converted_table_is_read_without_the_time_format_of_the_model():
    seconds = pd.to_datetime(TRAIN["when"]).astype("M8[s]").astype(int)
    train = TRAIN.assign(when=seconds * 1000)
    options = COLUMNS | {"time": "when", "time_format": "ms"}
    models = [ht.cp(train, 2, iters=2, half_life="10d", **options) for _ in range(2)]
    ht.convert(train, "x.csv", **options)
    for model, data in zip(models, (train, "x.csv"), strict=True):
        model.update(data)
    assert_allclose(models[1].predict(TEST), models[0].predict(TEST))


def align_start(init, tensor):
    return load_warm_start(CPOptions(init=init))[1].align_factors(tensor, 0)


def test_warm_start_rows_follow_their_ids(model):
    changed = pd.concat([TRAIN.replace({"item": {1: 99}}), TRAIN[:3].assign(user=31)])
    items, users = align_start("m.h5", ht.read(changed[changed["user"] != 2], **SWAPPED))
    assert_array_equal(items[:30], model.factors[1])  # item 1 is in the rows of user 31
    assert_array_equal(users[:29], np.delete(model.factors[0], 1, axis=0))
    assert (items.shape, users.shape) == ((31, 4), (30, 4))


def test_warm_start_with_a_renamed_item_and_a_new_user_stays_near_its_solution(capfd):
    pd.concat([TRAIN, TRAIN[:9].assign(user=31)]).replace({"item": {1: 99}}).to_csv("new.csv", index=False)
    options = ["--modes", "user,item", "--value", "rating", "--rank", 4, "--reg", 0.01, "--iters", 1]
    run_command("complete", "new.csv", *options, "--init", "m.h5", "--out", "new.h5")
    assert ht.load("new.h5").evaluate(TEST[TEST["item"] != 1])["rmse"] < 0.15


@pytest.mark.parametrize("function", ["cp", "tucker", "tt", "implicit"])
def test_warm_start_does_not_depend_on_the_order_of_ids(function):
    options = {"rank": 2, "iters": 1, "dtype": "float64", "threads": 1} | COLUMNS
    options |= {"reg": 1, "weighting": "log", "beta": 2} if function == "implicit" else {}
    fit = getattr(ht, function)
    start = fit(TRAIN[TRAIN["item"] != 1], **options)
    if function != "tucker":  # its update changes the basis
        start.update(TRAIN[TRAIN["item"] == 1])  # item 1 is now the last row
    order = start.schema.axes[1].indices(np.arange(1, 31))
    data, order = (TRAIN, order) if function != "tucker" else (TRAIN[TRAIN["item"] > 2], order[2:])
    expected = fit(data, init=[start.factors[0], start.factors[1][order]], **options)
    assert_allclose(fit(data, init=start, **options).predict(TEST), expected.predict(TEST))


def test_warm_start_from_data_frames_and_over_new_time_bins():
    model = ht.cp(TRAIN[TRAIN["when"] > "2024-06-02"], 2, iters=2, modes="user,item,when:day", value="rating")
    days = align_start(model, ht.read(TRAIN, modes="user,item,when:day"))[2]
    assert_array_equal(days, model.factors[2][[0, 0, *range(26)]])
    frames = [pd.DataFrame(factor, index=np.arange(1, 31))[::-1] for factor in model.factors[:2]]
    assert_array_equal(align_start(frames, ht.read(TRAIN, **COLUMNS)), model.factors[:2])


def test_warm_start_of_other_modes_or_ids_is_refused():
    with pytest.raises(ht.InputError, match=r"m\.h5: has no mode 'when'"):
        ht.cp(TRAIN, 4, init="m.h5", modes="user,when")
    with pytest.raises(ht.InputError, match="no id in common"):
        ht.cp(TRAIN.assign(user=TRAIN["user"] + 50, item=TRAIN["item"] + 50), 4, init="m.h5", **COLUMNS)
    with pytest.raises(ht.InputError, match="Give --modes user,item"):
        ht.tt(TRAIN, 2, init=ht.tt(TRAIN, 2, iters=1, **COLUMNS), **SWAPPED)


def test_history_counts_only_the_rows_of_its_user(model, capfd):
    rows = TEST[TEST["user"] == 1]
    expected = model.recommend(1, history=dict(zip(rows["item"], rows["rating"], strict=True)), include_seen=True)
    (listed,) = run_json(capfd, "recommend", "m.h5", "--for", 1, "--history", "test.csv", "--include-seen")["lists"]
    assert listed["scores"] == pytest.approx(expected.scores.tolist())
    assert_same_list(model.recommend(1, history=ht.read(TEST, **SWAPPED), include_seen=True), expected)
    TEST.astype({"user": float}).to_csv("bare.csv", index=False, header=False)
    assert_same_list(model.recommend("1", history="bare.csv", include_seen=True), expected)
    with pytest.raises(ht.InputError, match=r"events of 30 users.*--for"):
        model.recommend(history="test.csv")


def test_history_without_a_header_or_a_user_column_is_items_and_values(model):
    Path("history.csv").write_text("".join(f"{item},{value:g}\n" for item, value in HISTORY.items()))
    assert_same_list(model.recommend(history="history.csv"), model.recommend(history=HISTORY))


def test_history_with_a_renamed_value_column_follows_the_rule_of_update(capfd):
    (model := fit_plays()).save("plays.h5")
    pd.DataFrame({"user": 40, "item": list(HISTORY), "count": list(HISTORY.values())}).to_csv("new.csv", index=False)
    for arguments in ("recommend", "plays.h5", "--history", "new.csv"), ("update", "plays.h5", "new.csv"):
        with pytest.raises(ht.InputError, match=r"has no values.*--value.*'count'"):
            run_command(*arguments)
    (listed,) = run_json(capfd, "recommend", "plays.h5", "--history", "new.csv", "--value", "count")["lists"]
    assert listed["scores"] == pytest.approx(model.recommend(history=HISTORY).scores.tolist())
    assert_same_list(model.recommend(history={"item": list(HISTORY)}), model.recommend(history=list(HISTORY)))


Event = collections.namedtuple("Event", ["rating", "item"])
HISTORIES = {
    "series": pd.Series(HISTORY),
    "named series": pd.Series(HISTORY, name="rating").astype(int).rename_axis("item"),
    "indexed frame": pd.Series(HISTORY, name="rating").rename_axis("item").to_frame(),
    "records": [{"rating": value, "item": item} for item, value in HISTORY.items()],
    "named tuples": [Event(value, item) for item, value in HISTORY.items()],
    "structured array": np.array(
        [(value, item) for item, value in HISTORY.items()], [("rating", float), ("item", int)]
    ),
    "mapping": collections.UserDict(HISTORY),
}


@pytest.mark.parametrize("container", HISTORIES.values(), ids=HISTORIES)
def test_labelled_history_and_candidates_are_read_by_label(container, model):
    assert_same_list(model.recommend(history=container), model.recommend(history=HISTORY))
    assert sorted(model.recommend(1, among=container, include_seen=True).ids) == sorted(HISTORY)


def test_series_of_ids_is_read_by_value_and_an_ambiguous_one_is_refused(model):
    items = TEST["item"][TEST["user"] == 2]
    mask = pd.Series(np.isin(np.arange(1, 31), items), index=np.arange(1, 31))
    for among in items, pd.Series(items.tolist()), items.value_counts(), mask:
        assert sorted(model.recommend(2, among=among).ids) == items.tolist()
    with pytest.raises(ht.InputError, match="could be the index or the values"):
        model.recommend(2, among=items.rename("film"))
    users = TEST["user"][[100, 7]]
    assert model.recommend_all(users, k=1)["user"].tolist() == users.tolist()


def test_labelled_values_are_aligned_with_their_rows(model):
    rows, by_ids = TEST[["item", "user"]], TEST.set_index(["item", "user"])["rating"][::-1]
    pairs = TEST[["user", "item"]].to_numpy()
    calls = [
        (rows, TEST["rating"][::-1]),
        (rows, by_ids),
        (pairs, by_ids),
        (pairs, by_ids.swaplevel().to_dict()),
        (pairs[::-1], TEST["rating"][::-1]),
        (by_ids, None),
    ]
    model.update(TEST)
    for data, values in calls:
        (updated := ht.load("m.h5")).update(data, values)
        assert_allclose(updated.predict(TRAIN), model.predict(TRAIN), atol=1e-9)
    with pytest.raises(ht.InputError, match="lacks or repeats labels"):
        model.update(rows[1:], TEST["rating"][:-1])


def test_labelled_group_weights_are_aligned_with_their_members(model):
    expected = model.recommend(group=[1, 2], weights=[5, 1], include_seen=True)
    for weights in {2: 1, 1: 5}, pd.Series({2: 1.0, 1: 5.0}):
        assert_same_list(model.recommend(group=[1, 2], weights=weights, include_seen=True), expected)


@pytest.mark.parametrize("kind", ["tags", "numbers"])
def test_more_side_information_is_matched_by_name(kind):
    loadings = fit_ratings_model().factors[1]
    table = pd.DataFrame({"item": range(1, 31), "a": loadings.sum(axis=1), "b": np.arange(30.0)})
    table = table.assign(tag=np.where(table["a"] > 0, "x", "y"))[["item", "tag"]] if kind == "tags" else table
    source = ht.Source(table, name="side", kind=kind, source_weight=1)
    expected = ht.couple(TRAIN, source, rank=4, iters=3, **COLUMNS)
    actual, new = copy.deepcopy(expected), table[:2].assign(item=[41, 42])
    assert expected.update(new, source="side")["described"] == 2
    actual.update(ht.read(new, modes="tag,item") if kind == "tags" else new[["b", "item", "a"]], source="side")
    assert actual.shape == expected.shape
    assert_allclose(actual.factors[1], expected.factors[1])


def rename_ids(table):
    """Return the table with text ids that sort in another order."""
    return table.assign(**{name: [f"{name}-{(7 * id) % 97}" for id in table[name]] for name in ("user", "item")})


@pytest.fixture(scope="module")
def models_by_renaming():
    """One model under the original ids and under the renamed ones, with its rows in the sorted order of each."""
    start = fit_ratings_model()
    ids = pd.DataFrame({"user": range(1, 31), "item": range(1, 31)})
    models = {}
    for is_renamed, rename in {False: pd.DataFrame.copy, True: rename_ids}.items():
        init = [pd.DataFrame(factor, rename(ids)[name]) for factor, name in zip(start.factors, ids, strict=True)]
        models[is_renamed] = ht.complete(rename(TRAIN), rank=4, reg=0.01, iters=3, init=init, threads=1, **COLUMNS)
    return models


def compute_results(model, data, rows, user):
    """Return what each command gives for `data`, in terms that do not depend on the order of its rows."""
    updated = copy.deepcopy(model)
    updated.update(data)
    return [
        *np.sort(model.predict(data)),
        model.evaluate(data)["rmse"],
        *model.recommend(user, history=data, include_seen=True).scores,
        *updated.predict(rows),
    ]


@given(
    seed=st.integers(0, 2**32),
    columns=st.permutations(list(TEST.columns)),
    modes=st.permutations(["user", "item"]),
    is_renamed=st.booleans(),
    suffix=st.sampled_from([None, "csv", "tsv", "parquet", "h5", "tns", "txt", "mtx", "npz", "npy"]),
)
def test_results_do_not_depend_on_the_layout_of_new_data(models_by_renaming, seed, columns, modes, is_renamed, suffix):
    rows = pd.concat([TEST.sample(60, random_state=seed % 1000), TEST[:4].assign(user=31), TEST[-4:].assign(item=31)])
    rows = rows.drop_duplicates(["user", "item"])
    expected = compute_results(models_by_renaming[False], rows, rows, rows["user"].iloc[0])
    rows = rename_ids(rows) if is_renamed else rows
    data = rows.sample(frac=1, random_state=np.random.default_rng(seed))[columns]
    if suffix:
        data = ht.convert(data, f"new.{suffix}", modes=modes, value="rating")["files"][0]
    actual = compute_results(models_by_renaming[is_renamed], data, rows, rows["user"].iloc[0])
    assert_allclose(actual, expected, atol=1e-7)


def test_named_row_index_does_not_shift_numbered_columns():
    assert ht.read(TRAIN.rename_axis("row"), modes="1,2", value=3).shape == (30, 30)
    assert ht.read(TRAIN.set_index("when"), modes="user,when:day").shape == (30, 28)
    model, pairs = ht.cp(np.arange(31.0 * 31).reshape(31, 31), 2, iters=2), TEST[["user", "item"]]
    assert_array_equal(model.predict(pairs.rename_axis("row")), model.predict(pairs))


def test_filtered_series_of_ids_is_not_read_by_its_row_numbers(model):
    ids = pd.Series([20, 21, 21, 22]).drop_duplicates()
    assert sorted(model.recommend(1, among=ids, include_seen=True).ids) == [20, 21, 22]
    for users in ids[1:], ids[1:].rename("customer"):
        assert model.recommend_all(users, k=1)["user"].tolist() == [21, 22]
        assert_same_list(model.recommend(group=users), model.recommend(group=[21, 22]))
    with pytest.raises(ht.InputError, match="could be the index or the values"):
        model.recommend(1, among=ids[1:])


def test_rows_that_are_series_are_read_by_label(model):
    rows = [row for _, row in TEST[["item", "user"]].iterrows()]
    assert_array_equal(model.predict(rows), model.predict(TEST))


@pytest.mark.parametrize("container", [dict, pd.Series])
def test_values_that_are_labelled_with_the_ids_of_one_mode_are_aligned(container, model):
    rows, actual = [[40, 3], [40, 7]], copy.deepcopy(model)
    model.update(rows, [5, 1])
    actual.update(rows, container({7: 1.0, 3: 5.0}))
    assert_array_equal(actual.predict(rows), model.predict(rows))


def test_history_with_a_renamed_user_column_needs_modes(model):
    history = TEST.rename(columns={"user": "user_id"})
    with pytest.raises(ht.InputError, match=r"'user_id' seems to hold users.*--modes"):
        model.recommend(2, history=history)
    expected = model.recommend(2, history=TEST, include_seen=True)
    assert_same_list(model.recommend(2, history=history, modes="user_id,item", include_seen=True), expected)
    own_rows = history[history["user_id"] == 2]
    assert_same_list(model.recommend(2, history=own_rows, modes="item", include_seen=True), expected)
