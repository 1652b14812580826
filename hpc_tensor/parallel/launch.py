"""Joining the MPI job that a launcher started."""

import functools
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hpc_tensor.errors import InputError


class Launcher(NamedTuple):
    """The environment variables that one kind of launcher sets."""

    marker: str  # its presence identifies the launcher
    size: str | None  # the processes of the job
    process: str
    local_size: str | None = None  # the processes on this node


# An mpiexec comes before Slurm, whose variables it inherits. SLURM_NTASKS is not here: a serial command in a batch
# script sees that too.
_MPIEXEC_LAUNCHERS = (
    Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    Launcher("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK"),
    Launcher("PMI_PORT", None, "PMI_ID", "MPI_LOCALNRANKS"),
    Launcher("MPI_LOCALNRANKS", "PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    Launcher("PALS_RANKID", "PMI_SIZE", "PALS_RANKID", "PALS_LOCAL_SIZE"),
)
_OTHER_LAUNCHERS = (  # srun may set any of these
    Launcher("PMI_SIZE", "PMI_SIZE", "PMI_RANK"),
    Launcher("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
    Launcher("PMIX_RANK", None, "PMIX_RANK"),
)


def get_integer_variable(name: str | None) -> int | None:
    """Return the value of an environment variable, or None unless it is a whole number."""
    text = os.environ.get(name, "") if name else ""
    return int(text) if text.isdecimal() else None


def get_switch_variable(name: str) -> bool | None:
    """Return an environment variable that is 0 or 1, or None if it is unset or empty."""
    if (text := os.environ.get(name, "")) not in ("", "0", "1"):
        raise InputError(f"The environment variable {name} is {text!r}. Set it to 0 or 1, or unset it.")
    return text == "1" if text else None


def _is_in_interactive_step() -> bool:
    """Return whether this process was started at the prompt of `srun --pty SHELL`, so that no other task runs it.

    A shell at its prompt starts each command in a new process group. The tasks of a further srun inherit
    SLURM_PTY_PORT, but have no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    if (task_pid := get_integer_variable("SLURM_TASK_PID")) is None:
        return True
    with suppress(ProcessLookupError):  # a container may hide the task
        if os.getpgid(task_pid) == os.getpgrp():
            return False
    with suppress(OSError), Path("/dev/tty").open("rb"):
        return True
    return False


@functools.cache
def find_launcher() -> Launcher | None:
    """Return the launcher that started this process as part of a job, if any did."""
    candidates = _MPIEXEC_LAUNCHERS + (() if _is_in_interactive_step() else _OTHER_LAUNCHERS)
    return next((launcher for launcher in candidates if launcher.marker in os.environ), None)


def launched_process() -> int:
    """Return this process's number according to the launcher, which holds even where MPI cannot start."""
    launcher = None if os.environ.get("HPC_TENSOR_SINGLE_PROCESS") == "1" else find_launcher()
    return get_integer_variable(launcher and launcher.process) or 0


@functools.cache
def mpi() -> Any:
    """Return mpi4py's `MPI` module. `world_comm` is what starts MPI, unless the user has."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, OSError, RuntimeError) as error:
        cause = "; ".join(line.strip() for line in str(error).splitlines() if line.strip())
        raise InputError(
            f"Running on several processes needs an MPI library, and none could be loaded ({cause}). On a "
            "workstation, install the `mpich` extra; on a cluster, load its MPI module or set "
            "MPI4PY_LIBMPI=/path/to/libmpi.so. If mpi4py's wheel does not support that library, build it against the "
            "library: pip install --force-reinstall --no-binary mpi4py mpi4py"
        ) from error
    return MPI


def library() -> str | None:
    """Return the MPI library's name and version, or None if there is none."""
    try:
        vendor, version = mpi().get_vendor()
    except InputError:
        return None
    return f"{vendor} {'.'.join(map(str, version))}"


@functools.cache
def _joined(launcher: Launcher | None) -> Any:
    import mpi4py

    # MPICH would abort while it starts, with no word of the remedy.
    is_foreign = "OMPI_COMM_WORLD_SIZE" in os.environ and mpi().get_vendor()[0] == "MPICH"
    if not (mpi().Is_initialized() or is_foreign):
        mpi().Init_thread(getattr(mpi(), f"THREAD_{mpi4py.rc.thread_level.upper()}"))
    if not mpi().Is_initialized() or (launcher and not _matches_world_size(launcher, mpi().COMM_WORLD.Get_size())):
        count = get_integer_variable(launcher and launcher.size) or "several"
        raise InputError(
            f"The launcher started {count} processes that the MPI library ({library()}) cannot join, so they "
            "would run as separate copies. Use the mpiexec that belongs to that library, or give srun the "
            "matching --mpi (pmi2 for MPICH, pmix for Open MPI). To run each process on its own, set "
            "HPC_TENSOR_SINGLE_PROCESS=1."
        )
    return mpi().COMM_WORLD


def _matches_world_size(launcher: Launcher, world_size: int) -> bool:
    """Return whether MPI's world can be the launcher's job, whose size some launchers do not state."""
    least_size = max(launched_process() + 1, get_integer_variable(launcher.local_size) or 1)
    return world_size >= least_size and get_integer_variable(launcher.size) in (None, world_size)


def world_comm() -> Any:
    """Return COMM_WORLD, or None for a lone process, which then never loads an MPI library."""
    if get_switch_variable("HPC_TENSOR_SINGLE_PROCESS"):
        return None
    launcher = find_launcher()
    alone = launcher is None or get_integer_variable(launcher.size) == 1
    started = "mpi4py.MPI" in sys.modules and mpi().Is_initialized()
    return None if alone and not started else _joined(launcher)


def completes(request: Any, within_seconds: float = math.inf) -> bool:
    """Sleep until an MPI request completes, and tell whether it did so in time."""
    began = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - began) > within_seconds:
            return False
        time.sleep(min(waited / 8, 0.005))
    return True
