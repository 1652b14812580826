"""Files that release 0.1.0 wrote, by `write_archive.py`. The archive is never written again."""

import dataclasses
import json
import tarfile
from pathlib import Path

import h5py
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from hpc_tensor.io.model_keys import STORED_KINDS
from tests.helpers import ROOT
from tests.release import cases

MODELS = [*cases.FITS, "ratings-updated", "party0"]


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    with tarfile.open(ROOT / "tests" / "fixtures" / "release-0.1.0.tar.xz") as archive:
        archive.extractall(directory := tmp_path_factory.mktemp("release"), filter="data")
    return directory


@pytest.fixture
def expected(archive_directory, monkeypatch):
    """The release's results. The working directory is the extracted archive."""
    monkeypatch.chdir(archive_directory)
    return json.loads(Path("expected.json").read_text())


def read_stored_tree(path):
    with h5py.File(path) as file:
        return json.loads(file["tree"][()].tobytes())


@pytest.mark.parametrize("name", cases.TENSORS)
def test_tensor_reads_and_rewrites_unchanged(name, expected, tmp_path):
    assert cases.describe_tensor(ht.read(f"tensors/{name}.h5")) == expected["tensors"][name]
    ht.convert(f"tensors/{name}.h5", tmp_path / "copy.h5")
    assert read_stored_tree(tmp_path / "copy.h5") == read_stored_tree(f"tensors/{name}.h5")


@pytest.mark.parametrize("name", MODELS)
def test_model_predicts_recommends_and_updates_as_before(name, expected):
    outputs = cases.compute_outputs(ht.load(f"models/{name}.h5"))
    assert outputs.keys() == expected["models"][name].keys()
    for key, values in outputs.items():
        assert_allclose(values, expected["models"][name][key], rtol=1e-5 if "bpr" in name else 1e-8, atol=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_model_is_saved_under_the_same_keys(name, expected, tmp_path):
    ht.load(f"models/{name}.h5").save(tmp_path / "copy.h5")
    assert read_stored_tree(tmp_path / "copy.h5") == read_stored_tree(f"models/{name}.h5")


def test_every_kind_has_a_fixture_and_stores_all_its_attributes(expected):
    assert {read_stored_tree(f"models/{name}.h5")["kind"] for name in MODELS} == set(STORED_KINDS)
    for model_class, attributes in STORED_KINDS.values():
        assert sorted(attributes.values()) == sorted(field.name for field in dataclasses.fields(model_class))


@pytest.mark.parametrize("name", cases.FITS)
def test_checkpoint_resumes_as_before(name, expected):
    model = cases.run_fit(name, cases.RESUMED_ITERATIONS, f"checkpoints/{name}")
    assert model.summary["iterations"] - model.summary["resumed_from"] == 2
    assert_allclose(cases.compute_predictions(model), expected["resumed"][name], atol=1e-3 if "bpr" in name else 1e-6)


@pytest.mark.mpi
def test_federation_checkpoint_resumes_to_the_uninterrupted_result(expected, group):
    if group.n_procs != 2:
        pytest.skip("the checkpoint is of two parties")
    model = ht.federate("party{party}.csv", checkpoint="checkpoints/party{party}", **cases.FEDERATION)
    assert model.summary["federation"]["resumed_from"] == 1
    predictions = expected["models"][f"party{group.process}"]["predictions"]
    assert_allclose(cases.compute_predictions(model), predictions, atol=1e-6)
