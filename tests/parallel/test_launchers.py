"""Joining a job under each launcher, and what the environment says about threads and GPUs."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import hpc_tensor as ht
from hpc_tensor.parallel import launch, runtime, staging
from hpc_tensor.parallel.group import Group
from tests.helpers import environment, launcher

INTERACTIVE_STEP = {"SLURM_PTY_PORT": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}


@pytest.fixture
def join_world(monkeypatch):
    """Return a function that gives `world_comm()` under some variables, with a stand-in MPI of `world_size`."""

    def join(variables, world_size):
        comm = SimpleNamespace(Get_size=lambda: world_size)
        library = SimpleNamespace(Is_initialized=lambda: True, COMM_WORLD=comm, get_vendor=lambda: ("Stand-in", (1,)))
        monkeypatch.setattr(launch, "mpi", lambda: library)
        monkeypatch.setattr(launch, "_joined", launch._joined.__wrapped__)
        monkeypatch.setattr(launch, "find_launcher", launch.find_launcher.__wrapped__)
        monkeypatch.setattr(launch, "sys", SimpleNamespace(modules={}))
        monkeypatch.setattr(os, "environ", variables)
        try:
            return launch.world_comm()
        finally:
            monkeypatch.undo()

    return join


@pytest.mark.parametrize(
    "variables",
    [
        {"PMI_PORT": "node:1", "PMI_ID": "0", "MPI_LOCALNRANKS": "2"},
        {"PMI_PORT": "node:1", "PMI_ID": "1", "SLURM_STEP_NUM_TASKS": "1"},
        {"MV2_COMM_WORLD_SIZE": "2", "MV2_COMM_WORLD_RANK": "0"},
        {"PALS_RANKID": "1"},
        {"PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"},
        {"PMIX_RANK": "1"},
        INTERACTIVE_STEP | {"OMPI_COMM_WORLD_SIZE": "2"},
        INTERACTIVE_STEP | {"PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"},
        INTERACTIVE_STEP | {"SLURM_TASK_PID": str(os.getpid())},
    ],
    ids=lambda variables: "+".join(variables),
)
def test_launched_processes_form_one_job_or_are_refused(variables, join_world):
    assert join_world(variables, 2).Get_size() == 2
    with pytest.raises(ht.InputError, match="separate copies"):
        join_world(variables, 1)


@pytest.mark.parametrize(
    "variables",
    [
        INTERACTIVE_STEP,
        INTERACTIVE_STEP | {"PMI_SIZE": "2", "PMI_RANK": "0"},
        INTERACTIVE_STEP | {"PMIX_RANK": "0"},
        {"HPC_TENSOR_SINGLE_PROCESS": "1", "PMI_SIZE": "2", "PMI_RANK": "1"},
    ],
    ids=lambda variables: "+".join(variables),
)
def test_interactive_step_and_the_variable_run_one_process_without_mpi(variables, join_world):
    assert join_world(variables, 2) is None


def test_pmi_port_launch_is_one_job():
    if "MPI4PY_LIBMPI" in os.environ:
        pytest.skip("-pmi-port is an option of MPICH's launcher")
    mpiexec, *counts = launcher(2)
    code = "from hpc_tensor.parallel.group import world; assert world().n_procs == 2"
    subprocess.run(
        [mpiexec, "-pmi-port", *counts, sys.executable, "-c", code], env=environment(), timeout=200, check=True
    )


def test_library_that_cannot_be_loaded_is_reported_with_its_cause(tmp_path):
    (library := tmp_path / "libmpi.so").write_text("not a shared object")
    variables = environment(MPI4PY_LIBMPI=str(library), PMI_SIZE="2")
    result = subprocess.run(
        [sys.executable, "-m", "hpc_tensor", "--version"], env=variables, capture_output=True, text=True
    )
    assert result.returncode == 2 and str(library) in result.stderr and "--no-binary mpi4py" in result.stderr


@pytest.mark.parametrize(
    "vendor, override, expected",
    [
        (("Open MPI", (4, 1, 6)), "", False),
        (("Open MPI", (4, 1, 6)), "1", True),
        (("Open MPI", (5, 0, 0)), "", True),
        (("Open MPI", (5, 0, 0)), "0", False),
        (("MPICH", (4, 3, 0)), "", True),
    ],
)
def test_cuda_query_is_not_trusted_before_open_mpi_5(vendor, override, expected, monkeypatch):
    monkeypatch.setenv("HPC_TENSOR_CUDA_AWARE_MPI", override)
    monkeypatch.setattr(staging, "mpi", lambda: SimpleNamespace(get_vendor=lambda: vendor, __file__=""))
    monkeypatch.setattr(staging.ctypes, "CDLL", lambda _: SimpleNamespace(MPIX_Query_cuda_support=lambda: 1))
    assert staging.is_cuda_aware.__wrapped__() is expected


@pytest.mark.parametrize(
    "cpus_per_task, cpu_count, process_count, expected", [(2, 2, 2, 1), (2, 8, 2, 2), (8, 8, 4, 2)]
)
def test_cpus_per_task_is_capped_by_the_fair_share(cpus_per_task, cpu_count, process_count, expected, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", str(cpus_per_task))
    monkeypatch.setattr(runtime, "usable_cores", lambda: set(range(cpu_count)))
    node = SimpleNamespace(allgather=lambda cpus: [cpus] * process_count)
    assert runtime.default_threads(SimpleNamespace(node=node)) == expected


@pytest.mark.parametrize(
    "cpus, local_size, has_notice", [({0}, 1, True), ({0, 1}, 2, True), ({0, 2}, 1, False), ({0, 1}, 4, False)]
)
def test_binding_to_one_core_by_open_mpi_is_reported(cpus, local_size, has_notice, monkeypatch, recwarn):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", str(local_size))
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "8")
    monkeypatch.setattr(runtime, "usable_cores", lambda: cpus)
    monkeypatch.setattr(runtime, "_get_core_id", lambda cpu: cpu // 2)
    runtime.default_threads(Group())
    assert ["--bind-to none" in str(record.message) for record in recwarn] == [True] * has_notice


@pytest.mark.mpi
def test_freeing_a_communicator_frees_those_made_from_it(group):
    if group.n_procs == 1:
        pytest.skip("one process makes no communicator")
    comm = group.comm.Split(0)
    tensor = ht.read({"user": [group.process, 9], "item": [1, group.process]}, comm=comm)
    ht.cp(tensor, 1, iters=1, threads=1, collectives="hierarchical")

    def list_groups(parent):
        children = [part for part in (*parent._parts.values(), vars(parent).get("node", parent)) if part is not parent]
        return [parent, *(descendant for child in children for descendant in list_groups(child))]

    groups = list_groups(tensor.group)
    assert len(groups) > 2 and all(member.comm for member in groups)
    comm.Free()
    assert not any(member.comm for member in groups)
    with pytest.raises(ht.InputError, match="has been freed"):
        ht.cp(tensor, 1)
