import pytest
from hypothesis import HealthCheck, settings

from hpc_tensor.parallel.group import world
from tests.cases import build_split, fit_ratings_model

# Seeded, and with no deadline, since a first example may compile a kernel.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture
def group():
    """All the processes of this test run."""
    return world()


@pytest.fixture
def shared_path(group, tmp_path):
    """A temporary folder that is the same on every process."""
    yield group.broadcast(tmp_path)
    group.barrier()


@pytest.fixture
def ratings_directory(tmp_path, monkeypatch):
    """A working directory with train.csv, test.csv and m.h5, the model of train.csv."""
    monkeypatch.chdir(tmp_path)
    for name, table in zip(("train.csv", "test.csv"), build_split(), strict=True):
        table.to_csv(name, index=False)
    fit_ratings_model().save("m.h5")
    return tmp_path
