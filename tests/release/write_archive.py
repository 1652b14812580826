"""Write a release's files: `python tests/release/write_archive.py tests/fixtures/release-VERSION.tar.xz`.

Run it once for a release, with that release's hpc_tensor first on PYTHONPATH and its launcher in MPIEXEC. With
`--migrated` after the path, it writes the checkpoints of `cases.MIGRATED_FITS` instead.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import cases
import numpy as np

import hpc_tensor as ht


def write_inputs():
    rng = np.random.default_rng(0)
    users, items = rng.uniform(-1, 1, 12), rng.uniform(-1.5, 1.5, 10)
    lines = [
        f"u{user},{100 + item},{3 + users[user] * items[item] + rng.normal(0, 0.1):.1f},"
        f"2024-0{rng.integers(1, 4)}-{rng.integers(10, 29)}T{rng.integers(10, 14)}:00,{rng.integers(1, 4)}"
        for user, item in np.argwhere(rng.random((12, 10)) < 0.8)
    ]
    header = "user,item,rating,when,trust"
    for name, rows in {"events": lines, "party0": lines[::2], "party1": lines[1::2]}.items():
        Path(f"{name}.csv").write_text("\n".join([header, *rows, ""]))
    Path("tags.csv").write_text("item,tag\n" + "".join(f"{100 + n},{'ab'[int(items[n] > 0)]}\n" for n in range(10)))
    Path("cube.tns").write_text("1 0 1 2.5\n4 2 2 -1\n2 1 1 0\n")


def write_federation():
    """Collective over two processes. Save a checkpoint after round 1, and the models of an uninterrupted fit."""
    from hpc_tensor.driver.stopping import listening

    ht.federate("party{party}.csv", out="models/party{party}.h5", **cases.FEDERATION)
    with listening(can_save=True), contextlib.suppress(ht.Stopped):
        signal.raise_signal(signal.SIGUSR1)
        ht.federate("party{party}.csv", checkpoint="checkpoints/party{party}", **cases.FEDERATION)


def write_files():
    for name in "tensors", "models":
        Path(name).mkdir()
    write_inputs()
    expected = {"tensors": {}, "models": {}, "resumed": {}}
    for name, (source, keywords) in cases.TENSORS.items():
        ht.convert(source, f"tensors/{name}.h5", **keywords)
        expected["tensors"][name] = cases.describe_tensor(ht.read(source, **keywords))
    for name in cases.FITS:
        cases.run_fit(name, cases.SAVED_ITERATIONS, f"checkpoints/{name}").save(f"models/{name}.h5")
        copy = shutil.copytree(f"checkpoints/{name}", "copy")
        expected["resumed"][name] = cases.compute_predictions(cases.run_fit(name, cases.RESUMED_ITERATIONS, copy))
        shutil.rmtree(copy)
    updated = ht.load("models/ratings.h5")
    updated.update([["u20", 120, "2024-05-01"]], [4.0])
    updated.save("models/ratings-updated.h5")
    subprocess.run([os.environ["MPIEXEC"], "-n", "2", sys.executable, __file__, "--federation"], check=True)
    for path in sorted(Path("models").glob("*.h5")):
        expected["models"][path.stem] = cases.compute_outputs(ht.load(path))
    Path("expected.json").write_text(json.dumps(expected))


def write_migrated_inputs():
    write_inputs()
    header, *lines = Path("events.csv").read_text().splitlines()
    changes = {"one-extreme": ([5], 2, "-999"), "two-extremes": ([5, 40], 2, "-999"), "heavy": ([5], 4, "10000")}
    for name, (indices, column, text) in changes.items():
        rows = [line.split(",") for line in lines]
        for index in indices:
            rows[index][column] = text
        Path(f"{name}.csv").write_text("\n".join([header, *map(",".join, rows), ""]))
    for source, name in {"events": "mapped", "party0": "party0", "party1": "party1"}.items():
        ht.convert(f"{source}.csv", f"{name}.tns", **cases.MATRIX)
    ht.convert("party1.csv", "other.tns", **cases.MATRIX)
    with Path("mapped.tns.mode2.map").open("a") as file:  # as if the last item's rows had been split off
        file.write("110\n")


def write_mapped_federation():
    """Collective over two processes."""
    from hpc_tensor.driver.stopping import listening

    with listening(can_save=True), contextlib.suppress(ht.Stopped):
        signal.raise_signal(signal.SIGUSR1)
        ht.federate("party{party}.tns", checkpoint="checkpoints/party{party}", **cases.MAPPED_FEDERATION)


def write_migrated_files():
    write_migrated_inputs()
    expected = {}
    for name in cases.MIGRATED_FITS:
        cases.run_migrated_fit(name, cases.SAVED_ITERATIONS, f"checkpoints/{name}")
        copy = shutil.copytree(f"checkpoints/{name}", "copy")
        expected[name] = cases.run_migrated_fit(name, cases.RESUMED_ITERATIONS, copy)[1]
        shutil.rmtree(copy)
    subprocess.run([os.environ["MPIEXEC"], "-n", "2", sys.executable, __file__, "--mapped-federation"], check=True)
    Path("expected.json").write_text(json.dumps(expected))


def write_archive(path, write_members):
    with tarfile.open(path, "w:xz") as archive, tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_members()
        for member in sorted(Path().iterdir()):
            archive.add(member)


if __name__ == "__main__":
    if federation := {"--federation": write_federation, "--mapped-federation": write_mapped_federation}.get(
        sys.argv[1]
    ):
        federation()
    else:
        write_archive(sys.argv[1], write_migrated_files if "--migrated" in sys.argv else write_files)
