import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_array_equal

import hpc_tensor as ht
from hpc_tensor.io import number_lines, text
from tests.io.samples import as_dense, refused, rows


@pytest.fixture(params=["numpy", "kernel"])
def parser(request, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 16)
    monkeypatch.setattr(number_lines, "KERNEL_BYTES", 0 if request.param == "kernel" else 2**30)


@pytest.mark.parametrize(
    "content",
    [
        "1 1 1 3 / 2 2 2 4.5\n",
        "1 1 1 3 / 2 2 2 4.5",
        "\ufeff1 1 1 3\r\n2 2 2 4.5\r\n",
        "1 1 1 3\r2 2 2 4.5\r",
        "  1\t1   1 +3.  /  / \t / 2 2\t\t2 45e-1 /  / ",
        "# made by hand, é / 1 1 1 3 # first / % again / 2 2 2 4.5",
        "3 / 2 2 2 / 1 1 1 3 / 2 2 2 4.5",
        "; extended / 3 2 / 2 2 2 / 1 1 1 3 / 2 2 2 4.5",
        "1.0e+00 1.0e+00 1.0 3.0 / 2.0e+00 2.0e+00 2 4.5",
        "sptensor / 3 / 2 2 2 / 2 / 1 1 1 3 / 2 2 2 4.5",
    ],
)
def test_spellings_of_one_tensor_agree(saved, parser, content):
    tensor = ht.read(saved("x.tns", content), threads=2)
    assert (tensor.shape, rows(tensor)) == ((2, 2, 2), [(1, 1, 1, 3), (2, 2, 2, 4.5)])


@pytest.mark.parametrize(
    "line, cause",
    [
        ("2 2 2 nan", "not a finite number"),
        ("2 2 2 -inf", "not a finite number"),
        ("2 2 2 1e999", "not a finite number"),
        ("2 2 2 4,5", "with a point"),
        ("2 2 2 1_0", "not a finite number"),
        ("2 2 2", "3 field(s)"),
        ("2 2 2 2 2", "5 field(s)"),
        ("2 x 2 1", "'x'"),
        ("2 -1 2 1", "'-1'"),
        ("2 1.5 2 1", "'1.5'"),
        ("2 9007199254740993 2 1", "whole number"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(saved, parser, line, cause):
    refused(saved("x.tns", f"1 1 1 3 / {line} / 1 1 1 3"), "x.tns:2: ", cause)


@pytest.mark.mpi
def test_a_bad_line_is_named_whichever_process_meets_it(saved, parser):
    for n_before in (1, 20, 40):
        content = "# note\n\n" + "1 1 1 3\n" * n_before + "2 2 2 nan\n" + "1 1 1 x\n" * (40 - n_before)
        refused(saved("x.tns", content), f"x.tns:{n_before + 3}: ", threads=2)


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no entries"),
        ("# only this\n\n", "no entries"),
        ("1 2.0", "x.tns:1: 1 mode(s)"),
        ("1 1 1 1 1 1 1 1 1 2.0", "9 mode(s)"),
        ("3 / 2 2 2 / 1 1 1 3 / 1 3 1 3", "x.tns:4: holds the index 3"),
        ("3 5 / 2 2 2 / 1 1 1 3", "x.tns:1: promises 5"),
        ("sptensor / 2 / 2 2 / 3 / 1 1 1", "x.tns:4: promises 3"),
        ("sptensor / 2 / 2 2", "ends before"),
        ("tensor / 2 / 2 2 / 1 / 2 / 3", "promises 4"),
        ("ktensor / 2 / 1000000 1000000 / 1 / 1 / matrix / 2 / 5 1", "x.tns:8"),
        ("1 1 1 3 / 1 1 1 " + "0" * 2**21, "x.tns:2: the line is longer"),
        ("1 1 1 3".encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_malformed_files_are_refused(saved, content, message):
    refused(saved("x.tns", content), message)


def test_a_missing_file_is_refused(shared_path):
    refused(shared_path / "absent.tns", "absent.tns: no such file")


@pytest.mark.mpi
def test_gzip_is_read_unless_it_is_cut_short(saved):
    lines = [(n + 1, n % 7 + 1, n / 4) for n in range(3000)]
    packed = gzip.compress("".join(f"{i} {j} {value}\n" for i, j, value in lines).encode())
    assert rows(ht.read(saved("x.tns.gz", packed))) == lines
    for n_bytes in (len(packed) // 2, len(packed) - 3):
        refused(saved("x.tns.gz", packed[:n_bytes]), "cut short")


@pytest.mark.mpi
def test_the_index_base_is_picked_for_each_mode(saved):
    tensor = ht.read(saved("x.tns", "0 0 0 3 / 1 1 1 4"))
    assert tensor.shape == (2, 2, 2) and as_dense(tensor)[0, 0, 0] == 3
    path = saved("x.tns", "1 2 1 3 / 4 1 0 4")
    assert (ht.read(path).shape, ht.read(path).facts["index_base"]) == ((4, 2, 2), [1, 1, 0])
    assert ht.read(path, index_base=0).shape == (5, 3, 2)
    assert ht.read(path, index_base="0,1,0").shape == (5, 2, 2)
    refused(path, "x.tns:2: holds the index 0", index_base=1)
    refused(path, "--index-base", index_base=2)
    refused(path, "--modes does not apply", modes="1,2")


@pytest.mark.mpi
def test_columns_widen_for_large_indices(saved, parser):
    tensor = ht.read(saved("x.tns", "1 1 1 1 / " * 9 + "3000000000 65536 1000000000000 0.1"))
    assert tensor.shape == (3_000_000_000, 65536, 10**12)
    assert [column.itemsize for column in tensor.entries.columns] == [4, 2, 8]
    assert rows(tensor)[-2:] == [(1, 1, 1, 1), (3_000_000_000, 65536, 10**12, 0.1)]
    assert ht.info(tensor)["shape"] == list(tensor.shape)
    with pytest.raises(ht.InputError, match="would need"):
        ht.cp(tensor)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.mpi
def test_matrix_market_is_read_as_scipy_wrote_it(saved, tmp_path, form, symmetry):
    matrix = np.arange(16.0).reshape(4, 4) ** 2 % 7
    matrix = {"general": matrix[:3], "symmetric": matrix + matrix.T, "skew-symmetric": matrix - matrix.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "own.mtx", form(matrix), symmetry=symmetry)
    assert_array_equal(as_dense(ht.read(saved("x.mtx", (tmp_path / "own.mtx").read_bytes()))), matrix)


def test_matrix_market_patterns_count_one_and_complex_values_are_refused(saved):
    content = "%%MatrixMarket matrix coordinate pattern general / % note / 3 4 2 / 1 2 / 2 3"
    assert rows(ht.read(saved("x.mtx", content))) == [(1, 2, 1), (2, 3, 1)]
    refused(saved("x.mtx", content.replace("pattern", "complex")), "x.mtx:1")
    refused(saved("x.mtx", content.replace("2 3", "2 5")), "x.mtx:5")


@pytest.mark.mpi
def test_numpy_and_scipy_files(saved, tmp_path):
    def stored(name, save, array):
        save(tmp_path / f"own{name}", array)
        return saved(name, (tmp_path / f"own{name}").read_bytes())

    cube = np.arange(24).reshape(2, 3, 4)
    for array in (cube, np.asfortranarray(cube), cube.astype(">f4")):
        assert_array_equal(as_dense(ht.read(stored("x.npy", np.save, array))), cube)
    for form in (scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.dia_array):
        assert_array_equal(as_dense(ht.read(stored("x.npz", scipy.sparse.save_npz, form(cube[1])))), cube[1])
    refused(stored("x.npy", np.save, np.where(cube == 23, np.inf, cube)), "[1, 2, 3] is inf")
    refused(stored("x.npy", np.save, cube.astype(object)), "x.npy")
    refused(stored("x.npz", np.savez, cube), "save_npz")
    refused(saved("x.npz", b"PK\3\4 and no more"), "x.npz")


@pytest.mark.mpi
def test_duplicates_are_merged_across_processes(saved):
    path = saved("x.tns", "1 1 1 1 / 2 2 2 4 / 1 1 1 2")
    found = ht.info(path)
    assert (found["nnz"], found["norm"], found["duplicates"]) == (2, 5, 1)
    for how, value in {"sum": 3, "mean": 1.5, "last": 2}.items():
        assert rows(ht.read(path, duplicates=how)) == [(2, 2, 2, 4), (1, 1, 1, value)]
    refused(path, "x.tns:3: repeats the cell (1, 1, 1)", duplicates="error")
