"""Checkpoints of release 0.1.0 whose data is now prepared by other rules, from `write_archive.py --migrated`."""

import json
import tarfile
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import ROOT
from tests.release import cases

# Their later iterations differ from the release's: the ridge on contexts, the chain's mean, the effective entry count.
TOLERANCES = {
    "ridge-contexts": 0.3,
    "ridge-tt": 0.1,
    "gibbs-contexts": 0.1,
    "coupled-heavy": 0.01,
    "select-heavy": 1e-3,
}
TOLERANCES |= {"implicit-decayed": 0.4}  # events of over 100 half-lives now count


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The release's results. The working directory is the extracted archive."""
    with tarfile.open(ROOT / "tests" / "fixtures" / "release-0.1.0-migrated.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", cases.MIGRATED_FITS)
def test_checkpoint_resumes(name, expected):
    first_iteration, results = cases.run_migrated_fit(name, cases.RESUMED_ITERATIONS, f"checkpoints/{name}")
    assert first_iteration in (None, cases.SAVED_ITERATIONS + 1)
    assert_allclose(results, expected[name], atol=TOLERANCES.get(name, 1e-6))


@pytest.mark.parametrize(("name", "notice"), [("dropped", "1 extreme value"), ("cp-mapped", "read no .map files")])
def test_resumed_fit_names_the_old_rule_and_resumes_again(name, notice, expected):
    with pytest.warns(ht.NoticeWarning, match=notice):
        cases.run_migrated_fit(name, 3, f"checkpoints/{name}")
    first_iteration, results = cases.run_migrated_fit(name, 4, f"checkpoints/{name}")
    assert first_iteration == 4
    assert_allclose(results, expected[name], atol=1e-6)


def test_new_checkpoint_keeps_the_current_rules(expected):
    for iteration_count in 1, 2:
        model = ht.complete("one-extreme.csv", iters=iteration_count, checkpoint="new", threads=1, **cases.MATRIX)
    assert (model.summary["resumed_from"], model.summary["extreme_values"]) == (1, 1)


def test_other_data_is_refused_with_the_release_named(expected):
    with pytest.raises(ht.InputError, match=r"entries and now has .* Release 0\.1\.0 began that fit"):
        ht.complete("events.csv", rank=2, checkpoint="checkpoints/dropped", threads=1, **cases.MATRIX)


@pytest.mark.mpi
def test_federation_of_mapped_files_resumes(expected, group):
    if group.n_procs != 2:
        pytest.skip("the checkpoint is of two parties")
    model = ht.federate("party{party}.tns", checkpoint="checkpoints/party{party}", **cases.MAPPED_FEDERATION)
    assert model.summary["federation"]["resumed_from"] == 1
