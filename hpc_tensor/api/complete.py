"""Predicting ratings."""

from typing import Any

from hpc_tensor.api.fitting import Job
from hpc_tensor.api.model import Model
from hpc_tensor.driver.loop import Progress
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Solver
from hpc_tensor.solvers.completion.solver import Completion
from hpc_tensor.solvers.core_completion.options import CompleteOptions
from hpc_tensor.solvers.core_completion.solver import CoreCompletion
from hpc_tensor.solvers.extremes import bound_influence
from hpc_tensor.solvers.ranks import Ranks
from hpc_tensor.tensor import SparseTensor


def _solver(tensor: SparseTensor, options: CompleteOptions, runtime: Runtime) -> Solver:
    return (Completion if options.model == "cp" else CoreCompletion)(tensor, options, runtime)


def _is_by_row(options: CompleteOptions) -> bool:
    return options.solver != "sgd" and options.partition != "modulo"


JOB = Job(CompleteOptions, _solver, on_gpu=True, by_speed=_is_by_row, screen=bound_influence)


def complete(data: Any, rank: Ranks = None, *, progress: Progress | None = None, **options: Any) -> Model:
    """Fit a mean, biases and up to `rank` components to the observed entries only. Collective.

    `data` is a `SparseTensor` or anything that `read` takes: users first, then items, then any contexts. The
    keywords are the options of `hpc-tensor complete`, such as `model`, `solver`, `reg` and `holdout`. Without
    `reg`, the penalties are learnt from the data. `progress` is called with each iteration's record.
    """
    return JOB.run(data, options | ({} if rank is None else {"rank": rank}), progress)
