"""Times and weights follow one rule in fits, updates and histories, and no one date can ruin a model."""

import copy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.cases import COLUMNS, build_split, run_command

pytestmark = pytest.mark.usefixtures("ratings_directory")
TRAIN, TEST = build_split()
DECAY = COLUMNS | {"time": "when", "half_life": "90d"}
DAYS = {"modes": "user,item,when:day", "value": "rating"}
LATER = pd.DataFrame({"user": 31, "item": 2, "rating": [5.0, 1.0], "when": ["2025-01-01", "2030-01-01"]})


def write_with_date(date, name="odd.csv", table=TRAIN):
    """Write a table whose line 7 has another date."""
    table.assign(when=table["when"].where(table.index != 5, date)).to_csv(name, index=False)
    return name


@pytest.mark.mpi
@pytest.mark.parametrize(
    "date, options, cause",
    [
        ("9999-12-31", DAYS, "2,913,022 bins"),
        ("1900-01-01", {"modes": "user,when:week"}, "bins, most of them empty"),
        ("2042-06-01", DECAY, "half-lives after"),
        ("9999-12-31", {"modes": "user,when:q4", "half_life": "1y"}, "half-lives after"),
    ],
)
def test_isolated_date_is_refused_by_line(date, options, cause, group, shared_path):
    if group.process == 0:
        write_with_date(date, shared_path / "odd.csv", pd.concat([TRAIN] * 7, ignore_index=True))
    group.barrier()
    with pytest.raises(ht.InputError, match=rf"odd\.csv:7: .*{date}.*{cause}"):
        ht.read(shared_path / "odd.csv", **options)


def test_long_sparse_tail_and_early_date_under_decay_are_read():
    tail = pd.date_range("1990-01-01", "2024-01-01", periods=12).strftime("%Y-%m-%d")
    assert ht.read(pd.concat([TRAIN, TRAIN[:12].assign(when=tail)]), **DAYS).shape[2] > 12_000
    assert ht.read(write_with_date("1970-01-01"), **DECAY).nnz == 720


@pytest.mark.parametrize("date, options", [("9999-12-31", DAYS), ("2042-06-01", DECAY)])
def test_isolated_date_in_new_events_is_refused_and_changes_nothing(date, options):
    (model := ht.complete(TRAIN, rank=2, iters=1, **options)).save("m.h5")
    before = Path("m.h5").read_bytes()
    for table in TEST, TEST[:6]:
        with pytest.raises(ht.InputError, match=rf"odd\.csv:7: .*{date}"):
            run_command("update", "m.h5", write_with_date(date, table=table))
    assert Path("m.h5").read_bytes() == before
    with pytest.raises(ht.InputError, match=r"odd\.csv:7" if options is DECAY else "Row 0"):
        model.recommend(1, history="odd.csv") if options is DECAY else model.update([[1, 1, date]], [3])


def test_later_event_outweighs_an_earlier_one():
    ht.complete(TRAIN, rank=4, **DECAY).save("m.h5")
    for batches in [LATER], [LATER[:1], LATER[1:]], [LATER[1:], LATER[:1]]:
        Path("new.h5").write_bytes(Path("m.h5").read_bytes())
        for batch in batches:
            batch.to_csv("new.csv", index=False)
            run_command("update", "new.h5", "new.csv")
        assert ht.load("new.h5").predict([[31, 2]])[0] == pytest.approx(1, abs=0.1)


FITS = {
    "complete": {"reg": 0.1},
    "implicit": {"reg": 1, "weighting": "log", "beta": 2, "dtype": "float64"},
}


def list_stored_events(model):
    """Return the sorted values and weights of all the events of a model."""
    tables = [model.parameters.events[name] for name in ("settled", "recent")]
    return np.sort(np.concatenate([table["values"] * table["extras"].get("weight", 1) for table in tables]))


@pytest.mark.parametrize("function", FITS)
def test_update_and_history_weigh_events_as_a_fit_does(function):
    fit = lambda table: getattr(ht, function)(table, rank=4, iters=2, **FITS[function], **DECAY)  # noqa: E731
    model, new = fit(TRAIN), TEST[TEST["user"] == 1][:3].assign(when=["2024-05-01", "2024-09-01", "2025-01-01"])
    listed = model.recommend(1, history=new, include_seen=True)
    for data in new, ht.read(new, **DECAY | {"half_life": "7d"}):
        (updated := copy.deepcopy(model)).update(data)
        assert_allclose(list_stored_events(updated), list_stored_events(fit(pd.concat([TRAIN, new]))), rtol=1e-6)
        assert_allclose(updated.recommend(1, include_seen=True).scores, listed.scores, atol=1e-7)


@pytest.mark.parametrize("function", ["cp", "tucker", "tt"])
def test_decomposition_decays_when_later_events_arrive(function):
    model = getattr(ht, function)(TRAIN, 2, iters=3, modes="user,item,when:year", value="rating", half_life="90d")
    before = model.predict(TEST)
    model.update([[1, 1, "2024-09-26"]], [1e-9])  # one half-life after the newest event
    assert_allclose(model.predict(TEST), before / 2, atol=1e-6)


def test_events_without_a_weight_have_the_mean_weight_of_the_fit():
    models = [ht.complete(TRAIN.assign(w=scale), rank=4, iters=5, weight="w", **COLUMNS) for scale in (1, 1e4)]
    scores = [model.recommend(history={3: 5, 7: 1}).scores for model in models]
    for model in models:
        model.update([[31, 3], [31, 7]], [5, 1])
    assert_allclose(scores[1], scores[0], atol=1e-6)
    assert_allclose(models[1].recommend(31).scores, models[0].recommend(31).scores, atol=1e-6)


def test_weights_of_new_events_count_in_a_model_without_any():
    model, new = ht.load("m.h5"), LATER.assign(w=[1e-6, 1])
    listed = model.recommend(history=new, weight="w", among=[2], include_seen=True)
    known = model.recommend(2, history=new.assign(user=2, w=0), weight="w", include_seen=True)
    assert_allclose(known.scores, model.recommend(2, include_seen=True).scores, atol=0.01)
    model.update(new, weight="w")
    assert model.predict([[31, 2]])[0] == pytest.approx(1, abs=0.1) and listed.scores[0] < 1.5


@pytest.mark.parametrize("options", [DAYS, DECAY])
def test_frequent_placeholder_date_is_refused(options):
    table = pd.concat([TRAIN] * 7, ignore_index=True)
    with pytest.raises(ht.InputError, match=r"row 4 .*9999-12-31"):
        ht.read(table.assign(when=table["when"].where(table.index % 5 < 4, "9999-12-31")), **options)


def test_events_after_a_long_pause_are_learnt():
    model = ht.complete(TRAIN, rank=4, reg=0.1, iters=5, **DECAY | {"half_life": "7d"})
    with pytest.raises(ht.InputError, match=r"row 5 .*over 32 half-lives"):
        model.update(TEST[:6].assign(when=["2024-07-01"] * 5 + ["2025-07-01"]))
    assert model.recommend(history=LATER, among=[2], include_seen=True).scores[0] < 1.5
    model.update(LATER)
    assert model.predict([[31, 2]])[0] < 1.5 and np.isfinite(model.predict(TEST)).all()


@pytest.mark.parametrize("function", ["cp", "tucker", "tt"])
def test_decomposition_keeps_its_scale_over_many_half_lives(function):
    model = getattr(ht, function)(TRAIN, 2, iters=3, dtype="float32", **DECAY | {"half_life": "1d"})
    expected = model.predict(TRAIN).mean()
    for days in 30, 60, 90, 120, 150, 3000:
        batch = pd.concat([TRAIN, TRAIN[TRAIN["item"] == 1].assign(item=100 + days)])
        model.update(batch.assign(when=pd.Timestamp("2024-06-28") + pd.Timedelta(days=days)))
    assert expected < model.predict(TRAIN).mean() < TRAIN["rating"].mean()
