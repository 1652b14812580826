"""Tucker decomposition."""

from typing import Any

from hpc_tensor.api.fitting import Job
from hpc_tensor.api.model import Model
from hpc_tensor.driver.loop import Progress
from hpc_tensor.solvers.ranks import Ranks
from hpc_tensor.solvers.tucker.options import TuckerOptions
from hpc_tensor.solvers.tucker.solver import HOOI

JOB = Job(TuckerOptions, HOOI, on_grid=True)


def tucker(data: Any, rank: Ranks = None, *, progress: Progress | None = None, **options: Any) -> Model:
    """Decompose a tensor, whose absent entries are zero, into `.core` and orthonormal `.factors`. Collective.

    `data` is a `SparseTensor` or anything that `read` takes. `rank` is one number, or one a mode. The keywords are
    the options of `hpc-tensor tucker`, such as `energy`, `core_l1` and `group_l1`. `init` is "random", "hosvd",
    "sampled", a model, or one (shape[mode], rank[mode]) array a mode.
    """
    return JOB.run(data, options | {"rank": rank}, progress)
