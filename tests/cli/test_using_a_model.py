import csv
import gzip
import json
import stat

import numpy as np
import pytest

import hpc_tensor as ht
from hpc_tensor.cli.main import _run
from tests.helpers import DATA, cli, needs_data

PLAYS = ["ann,tea", "ann,jam", "bob,jam", "bob,rye", "cy,oat"]
RATINGS = ["ann,tea,5,2024-01-06", "ann,jam,2,2024-01-07", "bob,jam,1,2024-02-03", "bob,rye,4,2024-02-05"]
FIT = {"rank": 9, "reg": 0.1, "iters": 5, "dtype": "float64"}
WEIGHTS = {"weighting": "log", "beta": 2}


def write(path, *lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


@pytest.fixture
def run(capfd):
    """Runs a command in this process, and returns its standard output and error."""
    return lambda *arguments: _run(list(map(str, arguments))) or capfd.readouterr()


def refusal(*arguments):
    with pytest.raises(ht.InputError) as error:
        _run(list(map(str, arguments)))
    return str(error.value)


def fit_plays(folder, lines=PLAYS):
    data = ht.read(write(folder / "plays.csv", "user,item", *lines), modes=["user", "item"])
    ht.implicit(data, **FIT, **WEIGHTS).save(folder / "plays.h5")
    return folder / "plays.h5"


@pytest.fixture
def plays(tmp_path):
    return fit_plays(tmp_path)


@pytest.fixture
def ratings(tmp_path):
    path = write(tmp_path / "ratings.csv", "user,item,rating,day", *RATINGS)
    ht.complete(ht.read(path, modes="user,item,day:month", value="rating"), **FIT).save(tmp_path / "ratings.h5")
    return tmp_path / "ratings.h5"


def table(text):
    return list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("lines", [PLAYS, PLAYS[::-1]])
@pytest.mark.parametrize("k", [2, 10])
def test_seen_items_are_left_out_and_nothing_fills_their_place(run, tmp_path, lines, k):
    rows = table(run("recommend", fit_plays(tmp_path, lines), "--for", "ann", "--k", k).out)
    assert [(row["user"], row["position"], row["item"]) for row in rows] == [("ann", "1", "rye"), ("ann", "2", "oat")]
    assert all(np.isfinite(float(row["score"])) for row in rows)


def test_a_user_who_has_everything_gets_an_empty_list(run, tmp_path):
    model = fit_plays(tmp_path, [*PLAYS, "ann,rye", "ann,oat"])
    assert json.loads(run("recommend", model, "--for", "ann", "--json").out)["lists"][0]["ids"] == []
    assert table(run("recommend", model, "--for", "ann").out) == []
    assert {row["user"] for row in table(run("recommend", model).out)} == {"bob", "cy"}


def test_an_unknown_user_gets_a_marked_fallback(run, plays):
    output = run("recommend", plays, "--for", "ann", "--for", "zed", "--k", 1, "--json")
    ann, zed = json.loads(output.out)["lists"]
    assert (ann["fallback"], zed["fallback"], zed["ids"]) == (False, True, ["jam"]) and "zed" in output.err


def test_long_ids_keep_their_digits_and_are_never_row_numbers(run, tmp_path):
    users = [5, 2**32 + 5, 2**53, 2**53 + 1]
    path = fit_plays(tmp_path, [f"{user},{user}" for user in users])
    rows, model = table(run("recommend", path).out), ht.load(path)
    for user in users:
        listed = [int(row["item"]) for row in rows if row["user"] == str(user)]
        assert sorted(listed) == [other for other in users if other != user]
        assert model.recommend(user).ids.tolist() == model.recommend(str(user)).ids.tolist() == listed
    assert json.loads(run("recommend", path, "--for", 1, "--json").out)["lists"][0]["fallback"]


def test_candidates_histories_groups_and_reasons(run, plays, tmp_path):
    among, history = write(tmp_path / "among.txt", "oat", "nut"), write(tmp_path / "new.csv", "item", "tea")
    output = run("recommend", plays, "--for", "ann", "--among", among)
    assert [row["item"] for row in table(output.out)] == ["oat"] and "1 of the 2" in output.err
    (row,) = table(run("recommend", plays, "--history", history, "--k", 1, "--explain").out)
    assert (row["user"], row["item"], row["because"]) == ("(history)", "jam", "tea")
    rows = table(run("recommend", plays, "--group", "ann,bob", "--strategy", "product", "--weights", "2,1").out)
    assert [(row["user"], row["item"]) for row in rows] == [("ann,bob", "oat")]


def test_everyone_is_listed_alike_on_several_processes(run, plays, tmp_path):
    import pyarrow.parquet

    done = cli("recommend", plays, "--explain", "--out", tmp_path / "lists.parquet", n_procs=4)
    assert done.returncode == 0, done.stderr
    shared, alone = pyarrow.parquet.read_table(tmp_path / "lists.parquet"), table(run("recommend", plays).out)
    assert len(alone) == 7 and shared["because"][0].as_py() == "jam"
    for name in ("user", "item"):
        assert shared[name].to_pylist() == [row[name] for row in alone]


def test_similar_for_one_and_for_all(run, plays):
    one = table(run("similar", plays, "--for", "ann", "--mode", "user", "--k", 1).out)
    assert [row["neighbour"] for row in one] == ["bob"]
    assert len(table(run("similar", plays).out)) == 12
    assert "no item 'nut'" in refusal("similar", plays, "--for", "nut")


def test_an_unknown_id_is_predicted_from_the_known_biases_and_counted(run, ratings, tmp_path):
    rows = write(tmp_path / "rows.csv", "user,item,day", "zed,tea,2024-01-09", "ann,jam,2024-01-09")
    output, model = run("predict", ratings, rows), ht.load(ratings)
    zed, _ = table(output.out)
    tea, p = model.schema.axes[1].indices(["tea"])[0], model.parameters
    assert zed["user"] == "zed" and "1 of the 2" in output.err
    assert float(zed["prediction"]) == pytest.approx(p.mean + p.biases[1][tea] + p.biases[2][0])
    assert "no values" in refusal("evaluate", ratings, rows)
    assert "gibbs" in refusal("predict", ratings, rows, "--std")
    test = write(tmp_path / "test.csv", "user,item,rating,day", "zed,tea,1,2024-01-09")
    found = json.loads(run("evaluate", ratings, test, "--json").out)
    assert (found["unknown"], found["rmse"]) == (1, pytest.approx(float(zed["prediction"]) - 1))


def test_update_takes_new_users_items_and_time_bins(run, ratings, tmp_path):
    ratings.chmod(0o600)
    new = write(tmp_path / "new.csv", "user,item,rating,day", "zed,tea,1,2024-04-01", "ann,nut,5,2024-04-02")
    assert json.loads(run("update", ratings, new, "--json").out)["added"] == {"user": 1, "item": 1, "day:month": 2}
    model = ht.load(ratings)
    low, high = model.predict([["zed", "tea", "2024-04-01"], ["ann", "nut", "2024-04-02"]])
    assert low < 3 < high and set(model.recommend("zed").ids) == {"jam", "rye", "nut"}
    assert stat.S_IMODE(ratings.stat().st_mode) == 0o600


def test_nothing_replaces_the_model_or_the_data_by_mistake(run, ratings, tmp_path):
    before, good = ratings.read_bytes(), tmp_path / "ratings.csv"
    bad = write(tmp_path / "bad.csv", "user,item,rating,day", RATINGS[0], "zed,tea,nan,2024-04-01")
    assert "bad.csv:3" in refusal("update", ratings, bad)
    for command in (["update", ratings, good, "--out", good], ["predict", ratings, good, "--out", ratings]):
        assert "also an input" in refusal(*command)
    run("update", ratings, good, "--out", tmp_path / "copy.h5")
    assert ratings.read_bytes() == before and ht.load(tmp_path / "copy.h5").summary["updates"] == 4


@needs_data
def test_the_popularity_baseline_on_last_fm_is_the_published_one(tmp_path):
    header, *rows = gzip.decompress((DATA / "lastfm-2k" / "user_artists.dat.gz").read_bytes()).decode().splitlines()
    train = write(tmp_path / "train.tsv", header, *(row for n, row in enumerate(rows) if n % 5 != 4))
    model = ht.implicit(ht.read(train, modes=[1, 2], value=3), **FIT, **WEIGHTS)
    found = model.evaluate(write(tmp_path / "test.tsv", header, *rows[4::5]))
    assert found["lists"] == 1882
    assert (found["popularity"]["ndcg"], found["popularity"]["recall"]) == pytest.approx((0.0782, 0.0707), abs=1e-4)


def test_a_newcomers_mistakes_get_their_remedies(run, plays, tmp_path):
    data = tmp_path / "plays.csv"
    other = write(tmp_path / "other.csv", "user,item")
    assert "is data, where a model is needed" in refusal("evaluate", data, plays)
    assert "is an hpc_tensor model, not an hpc_tensor tensor" in refusal("cp", plays)
    assert "A folder is read as one Parquet table" in refusal("info", tmp_path)
    assert "Give --mode user" in refusal("similar", plays, "--for", "ann")
    assert "'-o'. See --help." in refusal("cp", data, "-o", plays)
    for arguments in ("cp", data), ("update", plays, data):
        assert "ends in .h5" in refusal(*arguments, "--out", other) and other.read_text().startswith("user,item")
    assert "repeat --for" in run("recommend", plays, "--for", "ann,bob").err
    assert "Name the ratings with --value" in run("complete", data, "--iters", 1).err
    assert "--rank" in run("cp", "-h").out
