"""A short default fit on the CPU, whose residuals tell corrupt ratings from the ends of a tail."""

import numpy as np

from hpc_tensor.parallel.runtime import RuntimeOptions, start
from hpc_tensor.solvers.completion.options import CompleteOptions
from hpc_tensor.solvers.completion.solver import Completion
from hpc_tensor.tensor import SparseTensor

_MAX_ITERATIONS = 30


def compute_pilot_residuals(tensor: SparseTensor, threads: int | None) -> np.ndarray:
    """Return each of this process's values less the pilot model's prediction. Collective."""
    with start(tensor.group, RuntimeOptions(threads=threads)) as runtime:
        solver = Completion(tensor, CompleteOptions(), runtime, keeps_events=False)
        for iteration in range(1, _MAX_ITERATIONS + 1):
            if solver.step(iteration).done:
                break
        model = solver.model(everywhere=True)
    model.low, model.high = -np.inf, np.inf  # the range leaves out the very values that are in question
    return tensor.values - model.predict([column.astype(np.int64) for column in tensor.entries.columns])
