import csv
import stat

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import hpc_tensor as ht
from hpc_tensor.io.hdf5 import write_tree
from hpc_tensor.io.table_writer import table_writer
from hpc_tensor.io.tensor_file import VERSION
from hpc_tensor.parallel.group import Group
from tests.helpers import ROOT, spread
from tests.io.samples import as_dense, everywhere, refused, rows

CUBE = np.arange(1, 25).reshape(2, 3, 4) / 10
AWKWARD = ["=1+1", "+49", "-x", "@sum", "'=1", "'a", 'a,"b"', "a\nb", "007", "茶", "#1", "a;=1"]


def shared(array, group):
    return spread(np.argwhere(array), array[array != 0], array.shape, group)


@pytest.mark.parametrize(
    "name, format",
    [
        (f"x.{end}", None)
        for end in ("tns", "tns.gz", "txt", "h5", "npz", "npy", "csv", "csv.xz", "tsv", "dat", "parquet")
    ]
    + [("x.txt", "tensor")],
)
def test_every_entry_comes_back_in_its_place(group, shared_path, name, format):
    assert ht.convert(shared(CUBE, group), shared_path / name, format=format)["nnz"] == 24
    assert_array_equal(as_dense(ht.read(shared_path / name)), CUBE)
    assert [path.name for path in shared_path.iterdir()] == [name]


@pytest.mark.mpi
def test_other_libraries_read_what_we_write(group, shared_path):
    for name in ("x.mtx", "x.npz", "x.npy"):
        ht.convert(shared(CUBE[1], group), shared_path / name)
    assert_array_equal(scipy.io.mmread(shared_path / "x.mtx", spmatrix=False).toarray(), CUBE[1])
    assert_array_equal(scipy.sparse.load_npz(shared_path / "x.npz").toarray(), CUBE[1])
    assert_array_equal(np.load(shared_path / "x.npy"), CUBE[1])


@pytest.mark.parametrize("name", ["x.h5", "x.csv", "x.parquet"])
@pytest.mark.mpi
def test_ids_times_weights_and_repeats_are_kept(saved, shared_path, name):
    source = saved("log.csv", "u,i,t,v / ann,007,2024-01-01,2 / ann,007,2024-01-02,4 / bob,7,2024-02-01,0")
    ht.convert(source, shared_path / name, modes="u,i,t:month", value="v", half_life="30d")
    tensor = ht.read(shared_path / name)
    assert rows(tensor) == [("ann", "007", "2024-01", 2), ("ann", "007", "2024-01", 4), ("bob", "7", "2024-02", 0)]
    assert everywhere(tensor, tensor.entries.extras["weight"]).tolist()[1:] == [0.5, 1]


def test_a_format_of_indices_gets_maps_of_the_ids(saved, shared_path):
    ht.convert(saved("log.csv", "bob,tea / ann,jam / bob,tea"), shared_path / "x.txt")
    assert rows(ht.read(shared_path / "x.txt")) == [("ann", "jam", 1), ("bob", "tea", 2)]
    assert rows(ht.read(shared_path / "x.txt", index_base=1)) == [(1, 1, 1), (2, 2, 2)]
    assert (shared_path / "x.txt.mode1.map").read_text() == "ann\nbob\n"


@pytest.mark.mpi
def test_text_is_no_formula_in_a_spreadsheet_and_reads_back(group, shared_path):
    with table_writer(shared_path / "x.csv", group) as write:
        for n in np.array_split(range(len(AWKWARD)), group.n_procs)[group.process]:
            write({"user": np.array([AWKWARD[n]], object), "n": np.array([-n])})
    with (shared_path / "x.csv").open(newline="", encoding="utf-8") as file:
        assert [user for user, _ in csv.reader(file)][:6] == ["user", "'=1+1", "'+49", "'-x", "'@sum", "''=1"]
    assert rows(ht.read(shared_path / "x.csv")) == [(id, -n, 1) for n, id in enumerate(AWKWARD)]


@pytest.mark.mpi
def test_outputs_are_whole_or_absent_and_never_an_input(group, saved, shared_path):
    source, old = saved("x.tns", "1 1 1 3 / 2 2 2 4"), saved("old.csv", "kept")
    for out, message in [
        ("x.tns", "also an input"),
        ("no/x.h5", "cannot be written"),
        ("x.mtx", "2 modes"),
        ("x.doc", "suffix"),
    ]:
        with pytest.raises(ht.InputError, match=message):
            ht.convert(source, shared_path / out)
    with pytest.raises(KeyboardInterrupt), table_writer(old, group) as write:
        write({"n": np.arange(3)})
        raise KeyboardInterrupt
    group.barrier()
    assert old.read_text() == "kept" and sorted(shared_path.iterdir()) == [old, source]


def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path):
    (private := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(private)
    with table_writer(link, Group()) as write:
        write({"n": np.arange(1)})
    assert link.is_symlink() and private.read_text() == "n\n0\n" and stat.S_IMODE(private.stat().st_mode) == 0o600


def test_a_damaged_tensor_file_is_refused(group, saved, shared_path):
    ht.convert(shared(CUBE, group), shared_path / "x.h5")
    whole = (shared_path / "x.h5").read_bytes()
    refused(saved("cut.h5", whole[: len(whole) // 2]), "damaged")
    refused(saved("flipped.h5", whole.replace(np.float64(2.3).tobytes(), np.float64(2.5).tobytes())), "damaged")


@pytest.mark.parametrize("skew", [0, 2])
@pytest.mark.parametrize("kind", ["sparse", "sampled"])
@pytest.mark.mpi
def test_generated_tensors_have_their_rank_at_any_process_count(shared_path, monkeypatch, kind, skew):
    from hpc_tensor.models import planted

    monkeypatch.setattr(planted, "BLOCK", 100)
    options = {"shape": (9, 14, 8), "nnz": 600, "rank": 3, "skew": skew, "seed": 1}
    ht.generate(shared_path / "x.tns", **options, kind=kind)
    tensor = ht.read(shared_path / "x.tns", duplicates="error")
    model = (planted.SparseFactors if kind == "sparse" else planted.SampledCells)(**options, noise=0)
    whole, array = np.einsum("ir,jr,kr->ijk", *model.factors), as_dense(tensor)
    assert_allclose(array, whole * (array != 0 if kind == "sampled" else 1))
    assert tensor.nnz == 600 if kind == "sampled" else 250 < tensor.nnz < 700
    in_turn = np.concatenate([entries.values for entries in model.entries(range(model.n_blocks))])
    assert_array_equal(everywhere(tensor, tensor.values), in_turn)
    noisy = ht.generate(**options, kind=kind, noise=0.5)
    assert np.std(everywhere(noisy, noisy.values) - in_turn) == pytest.approx(0.5 * model.scale, rel=0.15)


def test_skew_concentrates_the_entries():
    even, skewed = (ht.info(ht.generate(shape="90x80x70", nnz=9000, kind="sampled", skew=skew)) for skew in (0, 1))
    assert all(mode["skew"] < 1.5 for mode in even["modes"]) and all(mode["skew"] > 5 for mode in skewed["modes"])


def test_the_first_tensor_format_opens_and_a_newer_one_is_refused(tmp_path):
    tensor = ht.read(ROOT / "tests/fixtures/tensor-v1.h5")
    assert rows(tensor) == [("ann", "007", "2024-01", 4.5), ("Zoë", "7", "2024-02", 3), ("ann", "7", "2024-03", 0.1)]
    assert tensor.entries.extras["weight"][1] == 0.5
    write_tree(tmp_path / "x.h5", "tensor", VERSION + 1, {})
    refused(tmp_path / "x.h5", f"version {VERSION + 1}")
