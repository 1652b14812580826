"""Where a job runs: its processes, threads, collectives and device."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from hpc_tensor.errors import InputError
from hpc_tensor.kernels.backend import CPU, Backend
from hpc_tensor.kernels.cpu.threads import Threads
from hpc_tensor.notices import issue_notices
from hpc_tensor.options import Options, option
from hpc_tensor.parallel.collectives import NAMES, Collectives, collectives
from hpc_tensor.parallel.group import Group
from hpc_tensor.parallel.launch import get_integer_variable

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    """Options that change a result by rounding only."""

    threads: int | None = option(None, "Threads a process. Default: its share of the cores.", low=1, high=1024)
    grid: str | tuple[int, ...] | None = option(None, "Processes along each mode, as 2x2x1. Default: automatic.")
    collectives: str = option("auto", "How factor rows travel between processes.", choices=NAMES)
    device: str = option("cpu", "Where the kernels run. cuda gives each process one GPU.", choices=DEVICES)


@dataclass(frozen=True, kw_only=True)
class PartitionOptions(Options):
    partition: str = option(
        "auto",
        "How entries are shared out: in blocks, in whole slices, or evenly whatever the rows.",
        choices=("auto", "grid", "coarse", "fine"),
    )


@dataclass(frozen=True)
class Runtime:
    group: Group
    threads: Threads
    options: RuntimeOptions
    backend: Backend = CPU
    partition: str = "auto"  # of a decomposition's entries
    speeds: np.ndarray | None = None  # of each process, where they have been measured to differ

    def collectives(self, group: Group | None = None) -> Collectives:
        """Return the chosen collectives over `group`, by default all processes. Collective."""
        if self.backend.is_gpu:
            from hpc_tensor.parallel.device_collectives import EitherSide

            return EitherSide(self.options.collectives, group or self.group)
        return collectives(self.options.collectives, group or self.group)

    def require_cpu(self, what: str) -> None:
        """Refuse on a GPU the option `what`, which has no kernels there."""
        if self.backend.is_gpu:
            raise InputError(f"{what} runs on the CPU only. Change it, or give --device cpu.")


def fair_threads(cores: set[int], neighbours: list[set[int]]) -> int:
    """Return a process's share of its `cores`, given the cores of every process on its node."""
    users = Counter(core for allowed in neighbours for core in allowed)
    return max(1, math.floor(sum(Fraction(1, users[core]) for core in cores)))


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def default_threads(group: Group) -> int:
    """Return the threads that this process should use. Collective."""
    cores = usable_cores()
    share = fair_threads(cores, group.node.allgather(cores))
    issue_notices(describe_single_core_binding(cores))
    return min(get_integer_variable("SLURM_CPUS_PER_TASK") or share, share)


def describe_single_core_binding(cpus: set[int]) -> list[str]:
    """Return the notice that is due if Open MPI has bound this process to one core, and others are left idle."""
    if (
        local_size := get_integer_variable("OMPI_COMM_WORLD_LOCAL_SIZE") or get_integer_variable("OMPI_COMM_WORLD_SIZE")
    ) is None:
        return []
    available = get_integer_variable("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
    if available // local_size < 2 * len(cpus) or len(set(map(_get_core_id, cpus))) > 1:
        return []
    return [
        f"Open MPI has bound this process to one core, though the node has {available} CPUs for {local_size} "
        "process(es). Give mpirun --bind-to none, or --map-by node:PE=N for N cores each."
    ]


def _get_core_id(cpu: int) -> str:
    """Return a value that the hardware threads of one core share."""
    with suppress(OSError):
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    return str(cpu)


def open_backend(group: Group, device: str, half: bool = False) -> Backend:
    """Return this process's backend, or refuse on every process. Collective.

    The processes of a node take its visible GPUs in turn. A lone process takes CuPy's current one.
    """
    if device == "cpu":
        if half:
            raise InputError("--dtype float16 needs --device cuda. Add that, or use --dtype float32.")
        return CPU
    from hpc_tensor.kernels.cuda.devices import open_gpu

    node = group.node
    with group.together():
        backend = open_gpu(node.process if group.n_procs > 1 else None, half)
    backend.n_sharers = node.allgather(backend.bus_id).count(backend.bus_id)
    return backend


@contextmanager
def start(group: Group, options: RuntimeOptions | None = None, backend: Backend | None = None) -> Iterator[Runtime]:
    """Start the threads and the backend, by default that of `options`. BLAS keeps to one thread. Collective."""
    from threadpoolctl import threadpool_limits

    options = options or RuntimeOptions()
    backend = backend or open_backend(group, options.device)
    with Threads(options.threads or default_threads(group)) as threads, threadpool_limits(1, "blas"), backend.running():
        yield Runtime(group, threads, options, backend)
