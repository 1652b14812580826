"""The scripts in slurm/, on a real, throw-away Slurm."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hpc_tensor as ht
from tests.helpers import ROOT, environment, random_entries

CLUSTER = ROOT.parent / "shared" / "tools" / "slurm-cluster"
pytestmark = pytest.mark.skipif(
    not (CLUSTER.is_file() and shutil.which("sbatch") and os.geteuid() == 0 and "MPI4PY_LIBMPI" not in os.environ),
    reason="needs Slurm, the throw-away cluster, root and the mpich extra",
)

# The fit listens for signals before it makes its lock. The sweep waits for the nodes.
STEPS = """
set -e
job="cp data.tns --tol 0"
sbatch --wait --ntasks-per-node=1 "$0/fit.sbatch" $job --rank 3 --iters 400 --out model.h5 & fit=$!
until [[ -e checkpoint-1/hpc-tensor.lock ]]; do kill -0 $fit; sleep 0.02; done
scancel --signal=USR1 1
RANKS="3 4" SEEDS=5 sbatch --wait --array=0-1 "$0/sweep.sbatch" $job --iters 2
wait $fit
"""


def test_a_signalled_job_requeues_to_the_right_model_and_an_array_sweeps(tmp_path):
    coords, values = random_entries((40, 13, 11), 2000)
    np.savetxt(data := tmp_path / "data.tns", np.c_[coords + 1, values], fmt="%.17g")
    expected = ht.cp(data, 3, iters=400, tol=0)
    (program := tmp_path / "program").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m hpc_tensor "$@"\n')
    program.chmod(0o755)
    command = ["bash", CLUSTER, "bash", "-c", STEPS, ROOT / "slurm"]
    variables = environment(HPC_TENSOR=str(program))
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=500)
    logs = "".join(line for path in tmp_path.glob("slurm-*.out") for line in path.open() if "loss" not in line)
    assert done.returncode == 0, done.stderr + logs
    assert logs.count("Stopped by SIGUSR1") == 1
    model = ht.load(tmp_path / "model.h5")
    assert model.summary["resumed_from"] >= 1
    assert (model.summary["n_procs"], model.summary["iterations"]) == (2, 400)
    assert model.summary["threads"] == min(2, len(os.sched_getaffinity(0)))
    assert_allclose(model.predict(coords + 1), expected.predict(coords + 1), atol=1e-9, rtol=0)
    for rank in 3, 4:
        swept = ht.load(tmp_path / "sweep-2" / f"rank{rank}-seed5.h5")
        assert swept.loss == pytest.approx(ht.cp(data, rank, seed=5, iters=2).loss, rel=1e-9)


def test_a_scaling_study_spans_the_allocation(tmp_path):
    study = ["--fits", "cp", "--parts", "strong", "--procs", "1", "3", "--iters", "2", "--nnz", "500"]
    command = ["bash", CLUSTER, "sbatch", "--wait", ROOT / "slurm" / "scaling.sbatch", *study]
    variables = environment(HPC_TENSOR_PYTHON=sys.executable)
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr + (tmp_path / "slurm-1.out").read_text()
    (curve,) = json.loads((tmp_path / "scaling-1" / "scaling.json").read_text())["curves"]
    assert [(point["n_procs"], point["sent_bytes"] > 0) for point in curve["points"]] == [(1, False), (3, True)]


# The first command runs alone. The second starts a step of its own, which inherits the variables of the first.
INTERACTIVE_COMMANDS = """
"$PYTHON" -c "$PRINT_SIZE" > alone.txt
srun --overlap -n2 --mpi=pmi2 "$PYTHON" -c "$PRINT_SIZE" > nested.txt < /dev/null
exit
"""


def test_command_at_the_prompt_of_an_interactive_step_runs_alone(tmp_path):
    code = "from hpc_tensor.parallel.group import world; print(world().n_procs)"
    terminal = "import pty; pty.spawn('srun -n2 --mpi=pmi2 --pty bash --norc'.split())"
    subprocess.run(
        ["bash", CLUSTER, sys.executable, "-c", terminal],
        input=INTERACTIVE_COMMANDS,
        cwd=tmp_path,
        env=environment(PYTHON=sys.executable, PRINT_SIZE=code, HISTFILE=os.devnull),
        text=True,
        timeout=200,
    )
    assert [(tmp_path / name).read_text().split() for name in ("alone.txt", "nested.txt")] == [["1"], ["2", "2"]]
