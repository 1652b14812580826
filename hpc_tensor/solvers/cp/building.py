"""Putting together the solver that the options ask for. What is not asked for is not imported."""

import numpy as np

from hpc_tensor.limits import require_memory
from hpc_tensor.models.cp import checked_factors
from hpc_tensor.parallel.runtime import Runtime
from hpc_tensor.solvers.base import Solver
from hpc_tensor.solvers.cp.acceleration import Run, chosen_acceleration
from hpc_tensor.solvers.cp.options import CPOptions
from hpc_tensor.solvers.cp_als import ALS
from hpc_tensor.solvers.cp_factors import Factors
from hpc_tensor.tensor import SparseTensor

_METHOD_OPTIONS = ("loss", "solver", "nonneg", "nonneg_modes", "l1", "ridge", "smooth")


def build(tensor: SparseTensor, options: CPOptions, runtime: Runtime) -> Solver:
    """Collective."""
    given = None if options.init is None else checked_factors(options.init, tensor.shape, options.rank)
    acceleration, is_plain = chosen_acceleration(options, tensor), not options.changed(*_METHOD_OPTIONS)
    if runtime.options.device != "cpu":
        acceleration = "none"
        if asked := options.changed(
            *_METHOD_OPTIONS, "starts", "staleness", *["accelerate"] * (options.accelerate != "none")
        ):
            runtime.require_cpu(asked[0])
    copies = options.starts * (1 + Run.copies(acceleration) + options.is_randomised) + (not is_plain)
    if copies > 1:
        _check_memory(tensor, options, copies)

    if options.staleness:
        from hpc_tensor.solvers.cp.stale import Stale

        stale = Stale(Factors(tensor, options, runtime), options)
        stale.begin(options.seed, given)
        return stale
    method = ALS(Factors(tensor, options, runtime), options) if is_plain else _method(tensor, options, runtime)
    method.begin(options.seed, given)
    if options.starts > 1:
        from hpc_tensor.solvers.cp.starts import Starts

        return Starts(method, acceleration)
    return method if is_plain and acceleration == "none" else Run(method, acceleration)


def _check_memory(tensor: SparseTensor, options: CPOptions, copies: int) -> None:
    group = tensor.group
    n_bytes = sum(tensor.shape) * options.rank * np.dtype(options.dtype).itemsize * group.node.n_procs / group.n_procs
    with group.together():
        require_memory(
            copies * n_bytes,
            f"{tensor.source}: {copies} copies of the factors at rank {options.rank}",
            "Lower --rank or --starts, give --accelerate none, or read the indices as ids with --modes.",
        )


def _method(tensor: SparseTensor, options: CPOptions, runtime: Runtime) -> ALS:
    if options.is_randomised:
        from hpc_tensor.solvers.cp.randomised import Randomised

        return Randomised(tensor, options, runtime)
    if options.loss == "poisson":
        from hpc_tensor.solvers.cp.poisson import Poisson

        return Poisson(tensor, options, runtime)
    if options.loss == "huber":
        from hpc_tensor.solvers.cp.huber import Huber

        return Huber(tensor, options, runtime)
    from hpc_tensor.solvers.cp.constrained import Constrained

    return Constrained(tensor, options, runtime)
