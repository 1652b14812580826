"""Input that could be misread is read rightly, or refused with its cause."""

import gzip
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import hpc_tensor as ht
from hpc_tensor.io import delimited
from tests.cases import run_command, run_json
from tests.io.samples import as_dense, refused, rows

MISSING = np.array([[5, 0, np.nan], [0, 4, 1], [np.nan, 0, 3]])
LISTENS = ["First", '"Second', "Third", "Fourth", 'Fifth 7"', "Sixth"]


@pytest.mark.parametrize(
    "name, content",
    [
        ("ratings.txt", "1\t1\t5\t1600000000 / 1\t2\t3\t1600086400 / 2\t1\t4\t1600172800"),
        ("saved.txt", "1 1 5 1.6e+09 / 2 1 4 1.600172800000000000e+09"),
        ("log", "1 1 1600000000000 5 / 2 1 1600172800000 4"),
        ("ratings.txt.gz", gzip.compress(b"1 1 5 20240131\n2 1 4 20240201\n")),
    ],
)
def test_numbers_with_a_column_of_times_need_modes(saved, name, content):
    refused(path := saved(name, content), "holds times", "--modes 1,2")
    assert ht.read(path, modes="1,2", value=3).shape[0] == 2


def test_frostt_is_still_read_under_another_suffix(saved):
    assert rows(ht.read(saved("x.txt", "1 1 5 3.5 / 2 1 4 2"))) == [(1, 1, 5, 3.5), (2, 1, 4, 2)]
    for name, options in ("x.tns", {}), ("x.txt", {"index_base": 1}):
        assert rows(ht.read(saved(name, "1 1 1600000000"), **options)) == [(1, 1, 1600000000)]


@pytest.fixture
def delta_table(tmp_path):
    """A Delta Lake table with one partition, whose first version was overwritten."""
    root = tmp_path / "plays"
    (root / "_delta_log").mkdir(parents=True)
    (root / "day=1").mkdir()
    pd.DataFrame({"user": ["ann", "cy"], "item": "tea", "plays": [9, 1]}).to_parquet(root / "day=1/old.parquet")
    pd.DataFrame({"user": ["ann", "bob"], "item": ["tea", "jam"], "plays": [3, 4]}).to_parquet(
        root / "day=1/n w.parquet"
    )
    write_commit(root, 0, {"protocol": {"minReaderVersion": 1}}, {"add": {"path": "day=1/old.parquet"}})
    write_commit(root, 1, {"remove": {"path": "day=1/old.parquet"}}, {"add": {"path": "day=1/n%20w.parquet"}})
    return root


def write_commit(root, version, *actions):
    (root / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.mark.parametrize("subdirectory", [".", "day=1"])
def test_delta_table_gives_its_latest_version(delta_table, subdirectory):
    summary = ht.info(delta_table / subdirectory, modes="user,item", value="plays")
    assert (summary["shape"], summary["norm"]) == ([2, 2], 5)


def test_delta_table_that_cannot_be_replayed_is_refused(delta_table):
    refused(delta_table.parent, "Delta Lake")
    write_commit(delta_table, 2, {"protocol": {"minReaderVersion": 3, "readerFeatures": ["deletionVectors"]}})
    refused(delta_table, "Delta Lake", "deletionVectors")
    (delta_table / "_delta_log" / f"{0:020}.json").unlink()
    refused(delta_table, "Delta Lake", "lacks some commits")


@pytest.mark.parametrize(
    "metadata, name", [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")]
)
def test_other_table_formats_are_refused_by_name(tmp_path, metadata, name):
    for path in tmp_path / metadata, tmp_path / "data/0.parquet":
        path.parent.mkdir()
        pd.DataFrame({"user": [1], "item": [1]}).to_parquet(path)
    for path in tmp_path, tmp_path / "data":
        refused(path, name)


@pytest.mark.mpi
@pytest.mark.parametrize(
    "delimiter, line", [("\t", "u{n}\tBand {n}\t\t{title}"), (",", "u{n},{title},{n}"), (";", "{title};{n}")]
)
def test_stray_quotes_do_not_swallow_rows(saved, delimiter, line, monkeypatch):
    path = saved("x.csv", " / ".join(line.format(n=n, title=title) for n, title in enumerate(LISTENS)))
    modes = {"\t": "4,1", ",": "2,1", ";": "1,2"}[delimiter]
    for kernel_bytes in delimited.KERNEL_BYTES, 0:
        monkeypatch.setattr(delimited, "KERNEL_BYTES", kernel_bytes)
        refused(path, "x.csv:2", "a quote opens", "--quotes no", modes=modes, header=False)
        assert [row[0] for row in rows(ht.read(path, modes=modes, header=False, quotes=False))] == LISTENS


def test_stray_quotes_in_a_first_column_of_text_do_not_swallow_rows(saved):
    refused(saved("x.csv", 'item,user / "Heroes,ann / Up,bob / Mix 7",cy'), "x.csv:2", "--quotes no", modes="user,item")


def test_quoted_field_with_lines_like_rows_can_be_read(saved):
    path = saved("x.csv", 'user,item,text / ann,tea,"Sizes:\nS,M,L" / bob,jam,Bad')
    refused(path, "x.csv:2", "--quotes yes", modes="user,item")
    assert ht.read(path, modes="user,item", quotes=True).nnz == 2
    path = saved("x.csv", 'user,item,text / ann,tea,"{\n""sizes"":[1,2,3]}" / bob,jam,Bad')
    assert ht.read(path, modes="user,item").nnz == 2


@pytest.mark.parametrize("comment", ["#Nodes: 3 Edges: 2", "#version 2"])
def test_comment_without_a_blank_above_numeric_ids_is_skipped(saved, comment):
    assert rows(ht.read(saved("x.txt", f"{comment} / 1 2 / 2 3"), modes="1,2")) == [(1, 2, 1), (2, 3, 1)]


def test_quoted_prose_with_line_breaks_is_one_field(saved):
    path = saved("x.csv", 'user,item,review / ann,1,"Good.\nWarm, sweet, cheap\nOne,two,three" / bob,2,Bad')
    assert rows(ht.read(path, modes="user,item")) == [("ann", 1, 1), ("bob", 2, 1)]


@pytest.mark.parametrize(
    "content, line",
    [
        ("tag,item,n / #ai,tea,1 / #ml,Good, Bad,2 / bob,jam,2", 3),
        ("tag,item,n / #ai,tea,1 / bob,jam,2 / #ml,2", 4),
        ("#ml,Good, Bad,2 / #ai,tea,1 / bob,jam,2", 1),
        ("#ml,Good, Bad,x / #ai,tea,x / bob,jam,x", 1),
    ],
)
def test_malformed_row_that_starts_with_a_hash_is_refused_by_line(saved, content, line):
    refused(saved("x.csv", content), f"x.csv:{line}: has", modes="1,2", value=3)


@pytest.mark.parametrize("delimiter", [",", " ", "\t"])
def test_row_that_starts_with_a_hash_is_data_and_a_comment_is_not(saved, delimiter):
    table = "#ai,tea,1 / #ml,jam,2 / #end / bob,jam,2".replace(",", delimiter)
    path = saved("x.csv", f"# Tags, as of May / {table} / ## The end, at last, of the tags, for now")
    assert rows(ht.read(path, modes="1,2", value=3)) == [("#ai", "tea", 1), ("#ml", "jam", 2), ("bob", "jam", 2)]


def build_missing_input(kind, directory):
    if kind == "sparse":
        return pytest.importorskip("sparse").COO.from_numpy(MISSING, fill_value=np.nan)
    if kind == "masked values":
        return ht.SparseTensor(np.argwhere(np.ones((3, 3))), np.ma.masked_invalid(MISSING.ravel()))
    if kind in ("npy", "h5"):
        np.save(directory / "x.npy", MISSING)
        ht.convert(directory / "x.npy", directory / "x.h5")
        return directory / f"x.{kind}"
    hidden = np.ma.array(np.nan_to_num(MISSING, nan=99).astype(int), mask=np.isnan(MISSING))
    return {"nan": MISSING, "masked nan": np.ma.masked_invalid(MISSING), "masked integers": hidden}[kind]


@pytest.mark.parametrize("kind", ["masked nan", "nan", "masked integers", "masked values", "npy", "h5", "sparse"])
def test_missing_cells_are_unknown_and_zeros_are_observed(kind, tmp_path):
    data = build_missing_input(kind, tmp_path)
    assert sorted(ht.read(data).values) == [0, 0, 0, 1, 3, 4, 5]
    assert ht.complete(data, rank=2, iters=1).summary["nnz"] == ht.info(data)["nnz"] == 7
    for decompose in ht.cp, ht.tucker, ht.tt:
        with pytest.raises(ht.InputError, match=r"2 cell\(s\) are NaN or masked.*`complete`"):
            decompose(data, 1)


@pytest.mark.mpi
def test_zeros_are_observed_on_processes_whose_share_has_no_nan(group, shared_path):
    if group.process == 0:
        np.save(shared_path / "x.npy", [[0, 0, 0], [0, 0, np.nan]])
    group.barrier()
    assert ht.read(shared_path / "x.npy").nnz == 5


def test_missing_cells_do_not_become_zeros_elsewhere(tmp_path):
    with pytest.raises(ht.InputError, match="dense format npy"):
        ht.convert(MISSING, tmp_path / "x.npy")
    with pytest.raises(ht.InputError, match="kind full"):
        ht.couple(MISSING, ht.Source(MISSING, kind="full", share="mode1"))
    tiled = np.tile(MISSING, (4, 4))
    assert ht.select(tiled, max_rank=1, starts=1, iters=2)["absent"] == "unknown"
    assert ht.cp(np.ma.array(np.eye(2)), 2).fit == pytest.approx(1)


@pytest.mark.parametrize(
    "header, values",
    [
        ("matrix\n2 \n2 3 \n", [f"{value:.16e}" for value in (1, 4, 2, 5, 3, 6)]),
        ("matrix\r\n2 \r\n2 3 \r\n", ["1\r", "4\r", "2\r", "5\r", "3\r", "6\r"]),
        ("matrix\n2\n2 3\n", [f"{value:.16e}" for value in range(1, 7)]),
    ],
    ids=["MATLAB", "MATLAB with another number format", "pyttb"],
)
def test_matrix_is_read_in_the_order_of_its_writer(saved, header, values):
    assert_array_equal(as_dense(ht.read(saved("x.txt", header + "\n".join(values)))), [[1, 2, 3], [4, 5, 6]])


def test_matrix_of_unknown_order_is_refused(saved):
    refused(saved("x.txt", "matrix / 2 / 2 3 / 1 / 4 / 2 / 5 / 3 / 6"), "x.txt:4", "by columns", "by rows")


@pytest.mark.parametrize(
    "arguments, count",
    [
        ("recommend m.h5 --include-seen --out", 2),
        ("recommend m.h5 --for kL7_m --include-seen --out", 1),
        ("predict m.h5 plays.csv --out", 2),
        ("convert plays.csv", 2),
        ("export m.h5", 2),
    ],
)
def test_ids_that_the_formula_guard_changes_are_counted(arguments, count, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("plays.csv").write_text("user_id,business_id\n-aB3_x,Qw9-z\nkL7_m,--Zt4p\nkL7_m,Qw9-z\n")
    ht.cp("plays.csv", 2, iters=2, out="m.h5")
    (notice,) = [text for text in run_json(capfd, *arguments.split(), "x.csv")["notices"] if "apostrophe" in text]
    assert notice.startswith(f"{count} id(s) in x.csv") and ".parquet" in notice
    assert "'--Zt4p" in Path("x.csv").read_text()
    run_command(*arguments.split(), "x.parquet")
    assert "apostrophe" not in capfd.readouterr().err
