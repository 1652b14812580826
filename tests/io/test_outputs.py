"""Outputs are complete, have one writer at a time, and are no more readable than their inputs."""

import errno
import fcntl
import logging
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import h5py
import pytest

import hpc_tensor as ht
from hpc_tensor.io import atomic, locking
from hpc_tensor.io.atomic import lock_output
from hpc_tensor.permissions import Readers
from tests.cases import COLUMNS, build_split, run_command
from tests.helpers import cli, environment

pytestmark = pytest.mark.usefixtures("ratings_directory")
TRAIN, TEST = build_split()
FIT = ["--modes", "user,item", "--value", "rating", "--rank", 2, "--iters", 1]
TIMEOUT_SECONDS = 200


@pytest.fixture(autouse=True)
def default_umask(ratings_directory):
    former = os.umask(0o022)
    for path in ratings_directory.iterdir():
        path.chmod(0o644)
    yield
    os.umask(former)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def list_hidden_files():
    return sorted(path.name for path in Path().glob(".*"))


@pytest.mark.parametrize(
    "arguments, is_unbuffered",
    [("predict m.h5 train.csv", "1"), ("predict m.h5 train.csv", ""), ("recommend m.h5 --json", "1"), ("cp -h", "1")],
)
def test_short_write_to_standard_output_fails_with_one_message(arguments, is_unbuffered):
    with Path("out.txt").open("w") as output:
        result = subprocess.run(
            [sys.executable, "-B", "-m", "hpc_tensor", *arguments.split()],
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
            env=environment(PYTHONUNBUFFERED=is_unbuffered),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)),
        )
    assert result.returncode == 2
    assert result.stderr.startswith("error: standard output: is incomplete") and result.stderr.count("\n") == 1


@contextmanager
def run_blocked_writer(write, caplog):
    """Hold the lock of m.h5 in the block, while `write` waits for it on another thread."""
    is_waiting, logger = threading.Event(), logging.getLogger(atomic.__name__)
    logger.addFilter(record_wait := lambda _: is_waiting.set())
    with caplog.at_level(logging.INFO, logger.name), ThreadPoolExecutor(1) as executor:
        with lock_output(Path("m.h5")):
            future = executor.submit(write)
            future.add_done_callback(lambda _: is_waiting.set())
            assert is_waiting.wait(TIMEOUT_SECONDS) and not future.done()
            yield
        future.result()
    logger.removeFilter(record_wait)


def add_user(user):
    model = ht.load("m.h5")
    model.update([[user, 1]], [3.0])
    model.save("m.h5")


@pytest.mark.parametrize(
    "write",
    [
        lambda: run_command("cp", "train.csv", *FIT, "--out", "m.h5"),
        lambda: ht.tucker(TRAIN, 2, iters=1, out="link.h5", **COLUMNS),
        lambda: ht.cp(TRAIN, 2, iters=1, **COLUMNS).save("m.h5"),
    ],
    ids=["command", "link", "save"],
)
def test_refit_waits_for_a_running_update_and_is_kept(write, caplog):
    Path("link.h5").symlink_to("m.h5")
    with run_blocked_writer(write, caplog):
        add_user(31)
    assert ht.load("m.h5").rank in (2, (2, 2)) and list_hidden_files() == []


def test_update_waits_for_another_update_and_keeps_its_events(caplog):
    TEST[:1].assign(user=32).to_csv("new.csv", index=False)
    with run_blocked_writer(lambda: run_command("update", "m.h5", "new.csv"), caplog):
        add_user(31)
    assert ht.load("m.h5").shape == (32, 30)


@pytest.mark.skipif(sys.platform != "linux", reason="record locks on open file descriptions are Linux's")
def test_lock_is_a_record_lock_on_a_writable_file_beside_the_target():
    """Other nodes see a record lock where they may not see flock, and NFS takes one only on a writable descriptor."""
    Path("m.h5").chmod(0o444)
    with lock_output(Path("m.h5")), Path(".m.h5.lock").open("r+b") as file, pytest.raises(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_other_systems_do_not_get_the_struct_of_linux(monkeypatch):
    monkeypatch.setattr(locking.sys, "platform", "darwin")
    with lock_output(Path("m.h5")), Path(".m.h5.lock").open("r+b") as file, pytest.raises(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_file_system_without_locks_takes_a_model_but_no_checkpoint(monkeypatch):
    def fail_to_lock(descriptor):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(locking, "try_lock", fail_to_lock)
    add_user(31)
    assert ht.load("m.h5").shape == (31, 30) and list_hidden_files() == []
    with pytest.raises(ht.InputError, match="file system that has locks"):
        ht.cp(TRAIN, 2, iters=1, checkpoint="saves", **COLUMNS)


KILLED_SAVE = """
import os, signal, hpc_tensor as ht
from hpc_tensor.io import atomic
atomic.sync = lambda path: os.kill(os.getpid(), signal.SIGTERM)
ht.load("m.h5").save("m.h5")
"""


def test_next_save_removes_the_files_of_a_terminated_save():
    assert subprocess.run([sys.executable, "-c", KILLED_SAVE], env=environment()).returncode == -signal.SIGTERM
    assert len(list(Path().glob(".m.h5.*.part"))) == 1
    add_user(31)
    assert list_hidden_files() == []


@pytest.mark.parametrize("arguments", ["convert train.csv x.csv --modes 1,2", "export m.h5 x.csv"])
def test_other_outputs_remove_only_their_own_temporary_files(arguments):
    for name in ".x.csv.0123abcd.part", ".x.csv.gz.0123abcd.part", ".x.csv.notes.part":
        Path(name).touch()
    run_command(*arguments.split())
    assert list_hidden_files() == [".x.csv.gz.0123abcd.part", ".x.csv.notes.part"]


def test_outputs_with_one_long_prefix_do_not_remove_each_other():
    ht.convert("train.csv", path := "x" * 100 + ".tns", **COLUMNS)
    assert ht.read(path).nnz == 720


@pytest.mark.parametrize("input_mode, expected", [(0o600, 0o600), (0o640, 0o640), (0o644, 0o644), (0o400, 0o600)])
def test_model_is_no_more_readable_than_its_data(input_mode, expected):
    Path("train.csv").chmod(input_mode)
    for name in "new.h5", "m.h5":
        run_command("complete", "train.csv", *FIT, "--out", name)
        assert get_mode(name) == expected


@pytest.mark.parametrize(
    "private, arguments",
    [
        ("m.h5", "update m.h5 test.csv --out out.h5"),
        ("test.csv", "update m.h5 test.csv --out out.h5"),
        ("test.csv", "predict m.h5 test.csv --out out.csv"),
        ("test.csv", "cp test.csv --modes user,item --value rating --rank 2 --iters 2 --loss huber --outliers out.csv"),
        ("m.h5", "recommend m.h5 --explain --out out.parquet"),
        ("test.csv", "convert test.csv out.tns --modes user,item --value rating"),
        ("test.csv", "convert test.csv out.h5 --modes user,item --value rating"),
        (
            "test.csv",
            "couple train.csv test.csv --modes user,item --value rating --share user --rank 2 --iters 1 "
            "--source-weight 1 --out out.h5",
        ),
    ],
)
def test_output_of_any_private_input_is_private(private, arguments):
    Path(private).chmod(0o600)
    run_command(*arguments.split())
    assert {get_mode(path) for path in Path().glob("out.*")} == {0o600}


def test_permissions_follow_data_through_python_objects():
    Path("parts").mkdir()
    TRAIN.to_parquet("parts/0.parquet")
    Path("parts/0.parquet").chmod(0o600)
    tensor, updated = ht.read("parts", **COLUMNS), ht.load("m.h5")
    ht.complete(tensor, rank=2, iters=1).save("fitted.h5")
    updated.update(tensor)
    updated.save("updated.h5")
    assert get_mode("fitted.h5") == get_mode("updated.h5") == 0o600


def test_group_access_is_kept_only_for_the_same_group():
    readers = Readers(is_public=False, group_id=7)
    assert (readers.restrict_mode(0o664, 7), readers.restrict_mode(0o664, 8)) == (0o660, 0o600)
    assert readers.intersect(Readers(is_public=False, group_id=8)).restrict_mode(0o664, 7) == 0o600


@pytest.mark.parametrize("access", ["r", "r+"])
def test_files_open_while_h5py_has_them_open(access):
    ht.convert("test.csv", "test.h5", **COLUMNS)
    with h5py.File("m.h5", access), h5py.File("test.h5", access):
        assert ht.load("m.h5").evaluate("test.h5")["rows"] == 180


def test_update_works_with_hdf5_locking_forced_on():
    result = cli("update", "m.h5", "test.csv", HDF5_USE_FILE_LOCKING="TRUE")
    assert result.returncode == 0, result.stderr
    assert ht.load("m.h5").summary["updates"] == 180


@pytest.mark.parametrize("is_failing", [stat.S_ISDIR, stat.S_ISREG])
def test_unsupported_fsync_is_ignored_only_for_directories(is_failing, monkeypatch):
    def fail_to_sync(descriptor):
        if is_failing(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fail_to_sync)
    if is_failing is stat.S_ISREG:
        with pytest.raises(ht.InputError, match="cannot be written"):
            add_user(31)
    else:
        ht.cp(TRAIN, 2, iters=1, checkpoint="saves", out="new.h5", **COLUMNS).export("new.csv")
        assert ht.load("new.h5").rank == 2
