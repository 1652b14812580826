"""In Python every notice is a NoticeWarning; the command line prints it once as a note."""

import warnings
from pathlib import Path

import pytest

import hpc_tensor as ht
from tests.cases import COLUMNS, build_split, run_json

pytestmark = [pytest.mark.usefixtures("ratings_directory"), pytest.mark.filterwarnings("error")]
TRAIN, TEST = build_split()
CALLS = {
    "rows have an id that is unknown": lambda model: model.predict([[1, 1], [99, 1]]),
    "items of --history are not in": lambda model: model.recommend(history={1: 5, 99: 4}),
    "items of --among are not in": lambda model: model.recommend(1, among=[1, 99]),
    "knows nothing of this user": lambda model: model.recommend(99),
    "no taste for 1 user": lambda model: model.recommend_all([1, 99]),
    "has no row of the user '1'": lambda model: model.recommend(1, history=TEST[TEST["user"] == 2]),
    "read as the header": lambda _: ht.read("train.csv", modes="1,2"),
    "was read as the header": lambda _: ht.info("train.csv", modes="1,2"),
    "multiplied into the values": lambda _: ht.convert(TRAIN, "x.tns", weight="rating", **COLUMNS),
    "Every value is 1": lambda _: ht.complete(TRAIN, rank=2, iters=1, modes="user,item"),
    "Stopped by the time limit": lambda _: ht.cp(TRAIN, 2, tol=0, time_limit=1e-6, **COLUMNS),
    "keeps no events": lambda _: ht.cp(TRAIN, 2, iters=1, **COLUMNS).evaluate(TEST, k=3),
    "highest that was tried": lambda _: ht.select(TRAIN, max_rank=1, absent="zero", **COLUMNS),
}


@pytest.mark.parametrize("message", CALLS)
def test_notice_is_one_warning_at_the_line_of_the_call(message):
    with pytest.warns(ht.NoticeWarning, match=message) as records:
        CALLS[message](ht.load("m.h5"))
    assert [record.filename for record in records] == [__file__]


def test_clean_calls_do_not_warn():
    model = ht.complete("train.csv", rank=4, iters=3, **COLUMNS)
    assert model.update("test.csv")["events"] == len(model.predict("test.csv")) == model.evaluate("test.csv")["rows"]


def test_warning_that_is_an_error_comes_after_the_model_is_saved():
    with warnings.catch_warnings(action="error"), pytest.raises(ht.NoticeWarning):
        ht.complete(TRAIN, rank=2, iters=1, modes="user,item", out="new.h5")
    assert Path("new.h5").exists()


def test_command_line_reports_a_notice_once_and_does_not_warn(capfd):
    assert run_json(capfd, "info", "train.csv", "--modes", "1,2")["notices"] == [
        "Line 1 was read as the header (see --header)."
    ]
